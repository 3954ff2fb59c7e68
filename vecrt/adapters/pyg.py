"""A `GraphBatch` as a torch-geometric batch."""

from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch

from vecrt.batching.graphs import GraphBatch, map_features

_DataBatch: Any = type(Batch())


def to_pyg(graphs: GraphBatch) -> Any:
    """Return what `Batch.from_data_list` would, without visiting the graphs one by one."""
    node_offsets, edge_offsets = torch.from_numpy(graphs.node_offsets), torch.from_numpy(graphs.edge_offsets)
    counts = graphs.node_offsets[1:] - graphs.node_offsets[:-1]
    owners = np.arange(len(graphs)).repeat(counts)
    zeros = torch.from_numpy(np.zeros(len(graphs), np.int64))
    fields = {
        "x": map_features(torch.from_numpy, graphs.nodes),
        "edge_index": torch.from_numpy(np.ascontiguousarray(graphs.edge_links.T)),
    }
    slices = {"x": map_features(lambda _: node_offsets, graphs.nodes), "edge_index": edge_offsets}
    starts = torch.from_numpy(graphs.node_offsets[:-1])
    shifts = {"x": map_features(lambda _: zeros, graphs.nodes), "edge_index": starts}
    if graphs.edges is not None:
        fields["edge_attr"] = map_features(torch.from_numpy, graphs.edges)
        slices["edge_attr"] = map_features(lambda _: edge_offsets, graphs.edges)
        shifts["edge_attr"] = map_features(lambda _: zeros, graphs.edges)
    # PyG's metaclass defines a class and inspects a signature in each call, and each of its setters raises
    # and catches an exception. Together they cost more than all the rest.
    batch: Any = type.__call__(_DataBatch)
    batch._store._mapping.update(fields, batch=torch.from_numpy(owners), ptr=node_offsets)
    # These private fields are what `batch[i]` and `to_data_list` take a batch apart by.
    vars(batch._store).update(_num_graphs=len(graphs), _slice_dict=slices, _inc_dict=shifts)
    if not isinstance(graphs.nodes, np.ndarray):
        batch.num_nodes = len(owners)
        batch._num_nodes = counts.tolist()
    return batch
