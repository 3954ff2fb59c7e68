"""The arrays of a `GraphBatch` as a torch-geometric batch. It is imported only when that is asked for."""

from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch

from vecrt.batching.arrays import map_tree

_DataBatch: Any = type(Batch())


def to_pyg(
    nodes: Any, edges: Any, edge_links: np.ndarray, node_offsets: np.ndarray, edge_offsets: np.ndarray
) -> Any:
    """Return what `Batch.from_data_list` would, without visiting the graphs one by one."""
    node_slices, edge_slices = torch.from_numpy(node_offsets), torch.from_numpy(edge_offsets)
    counts = node_offsets[1:] - node_offsets[:-1]
    owners = np.arange(len(counts)).repeat(counts)
    zeros = torch.from_numpy(np.zeros(len(counts), np.int64))
    fields = {
        "x": map_tree(torch.from_numpy, nodes),
        "edge_index": torch.from_numpy(np.ascontiguousarray(edge_links.T)),
    }
    slices = {"x": map_tree(lambda _: node_slices, nodes), "edge_index": edge_slices}
    starts = torch.from_numpy(node_offsets[:-1])
    shifts = {"x": map_tree(lambda _: zeros, nodes), "edge_index": starts}
    if edges is not None:
        fields["edge_attr"] = map_tree(torch.from_numpy, edges)
        slices["edge_attr"] = map_tree(lambda _: edge_slices, edges)
        shifts["edge_attr"] = map_tree(lambda _: zeros, edges)
    # PyG's metaclass defines a class and inspects a signature in each call, and each of its setters raises
    # and catches an exception. Together they cost more than all the rest.
    batch: Any = type.__call__(_DataBatch)
    batch._store._mapping.update(fields, batch=torch.from_numpy(owners), ptr=node_slices)
    # These private fields are what `batch[i]` and `to_data_list` take a batch apart by.
    vars(batch._store).update(_num_graphs=len(counts), _slice_dict=slices, _inc_dict=shifts)
    if not isinstance(nodes, np.ndarray):
        batch.num_nodes = len(owners)
        batch._num_nodes = counts.tolist()
    return batch
