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
    owners = np.arange(len(graphs)).repeat(graphs.node_offsets[1:] - graphs.node_offsets[:-1])
    # PyG's metaclass defines a class and inspects a signature in each call, which costs more than the rest.
    batch: Any = type.__call__(
        _DataBatch,
        x=map_features(torch.from_numpy, graphs.nodes),
        edge_index=torch.from_numpy(np.ascontiguousarray(graphs.edge_links.T)),
        edge_attr=map_features(torch.from_numpy, graphs.edges),
        batch=torch.from_numpy(owners),
        ptr=node_offsets,
    )
    if not isinstance(graphs.nodes, np.ndarray):
        batch.num_nodes = len(owners)
        batch._num_nodes = np.diff(graphs.node_offsets).tolist()
    # These private fields are what `batch[i]` and `to_data_list` take a batch apart by.
    zeros = torch.zeros(len(graphs), dtype=torch.int64)
    slices = {"x": map_features(lambda _: node_offsets, graphs.nodes), "edge_index": edge_offsets}
    shifts = {"x": map_features(lambda _: zeros, graphs.nodes), "edge_index": node_offsets[:-1]}
    if graphs.edges is not None:
        slices["edge_attr"] = map_features(lambda _: edge_offsets, graphs.edges)
        shifts["edge_attr"] = map_features(lambda _: zeros, graphs.edges)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = len(graphs), slices, shifts
    return batch
