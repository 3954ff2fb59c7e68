"""Many graphs in one set of arrays."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from gymnasium.spaces import GraphInstance

from vecrt.batching.arrays import map_tree

# A graph's "form" is one integer that says what packing evened out, so that `batch[i]` can restore it.
# NO_*: the field was None. FLAT_*: it was empty, with the shape (0,). The high byte is the character code
# of the links' dtype.
NO_EDGES, NO_LINKS, FLAT_NODES, FLAT_EDGES, FLAT_LINKS = 1, 2, 4, 8, 16


def offsets_of(counts: Any) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=offsets[1:])
    return offsets


class PaddedGraphs(NamedTuple):
    """A `GraphBatch` at fixed sizes. The masks are true for real nodes and edges.

    Padding has zero features, links from the last node to itself, and the graph number `len(batch)`.
    """

    nodes: Any
    edges: Any
    edge_links: np.ndarray
    node_mask: np.ndarray
    edge_mask: np.ndarray
    node_graph: np.ndarray
    edge_graph: np.ndarray


class GraphBatch:
    """Graphs packed into one disconnected graph.

    Attributes:
        nodes: (N, ...) features in the node space's dtype; a dict or tuple of them for such a space.
        edges: (E, ...) features, or None if the space has no edge features.
        edge_links: (E, 2) int64 batch-wide node numbers; column 0 is the source.
        node_offsets: (B + 1,) graph i has the nodes from `node_offsets[i]` to `node_offsets[i + 1]`.
        edge_offsets: (B + 1,) the same for edges.
    """

    __slots__ = ("nodes", "edges", "edge_links", "node_offsets", "edge_offsets", "_forms")

    def __init__(
        self,
        nodes: Any,
        edges: Any,
        edge_links: np.ndarray,
        node_offsets: np.ndarray,
        edge_offsets: np.ndarray,
        _forms: np.ndarray | None = None,
    ) -> None:
        self.nodes = nodes
        self.edges = edges
        self.edge_links = edge_links
        self.node_offsets = node_offsets
        self.edge_offsets = edge_offsets
        if _forms is None:
            _forms = np.full(len(self), ord(edge_links.dtype.char) << 8)
        self._forms = _forms

    def __len__(self) -> int:
        return len(self.node_offsets) - 1

    def __iter__(self) -> Iterator[GraphInstance]:
        return map(self._instance, range(len(self)))

    def __repr__(self) -> str:
        return f"GraphBatch({len(self)} graphs, {self.node_offsets[-1]} nodes, {self.edge_offsets[-1]} edges)"

    @overload
    def __getitem__(self, key: int) -> GraphInstance: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> "GraphBatch": ...
    def __getitem__(self, key: Any) -> "GraphInstance | GraphBatch":
        """An integer gives that graph as its env sent it; a slice, indices or a mask give a new batch."""
        if isinstance(key, int | np.integer):
            return self._instance(range(len(self))[operator.index(key)])
        chosen = np.arange(len(self))[key]
        nodes, node_offsets = _ranges(self.node_offsets, chosen)
        edges, edge_offsets = _ranges(self.edge_offsets, chosen)
        links = self.edge_links.take(edges, axis=0)
        shift = node_offsets[:-1] - self.node_offsets[chosen]
        links += np.repeat(shift, 2 * np.diff(edge_offsets)).reshape(-1, 2)
        return GraphBatch(
            map_tree(lambda array: array.take(nodes, axis=0), self.nodes),
            map_tree(lambda array: array.take(edges, axis=0), self.edges),
            links,
            node_offsets,
            edge_offsets,
            self._forms[chosen],
        )

    def _instance(self, index: int) -> GraphInstance:
        form = int(self._forms[index])
        first = self.node_offsets[index]
        node_span = slice(first, self.node_offsets[index + 1])
        edge_span = slice(self.edge_offsets[index], self.edge_offsets[index + 1])

        def cut(features: Any, span: slice, flat: int) -> Any:
            return map_tree(lambda array: array[span].ravel() if flat else array[span], features)

        edges = None if form & NO_EDGES else cut(self.edges, edge_span, form & FLAT_EDGES)
        links = None
        if not form & NO_LINKS:
            link_dtype = chr(form >> 8)
            batch_wide_links = cut(self.edge_links, edge_span, form & FLAT_LINKS)
            links = (batch_wide_links - first).astype(link_dtype)
        return GraphInstance(cut(self.nodes, node_span, form & FLAT_NODES), edges, links)

    @staticmethod
    def concatenate(batches: Sequence["GraphBatch"]) -> "GraphBatch":
        """Join batches, in order, into new arrays."""
        if not batches:
            raise ValueError("need at least one GraphBatch to concatenate")
        links = np.empty((sum([len(batch.edge_links) for batch in batches]), 2), np.int64)
        node_offsets, edge_offsets = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        nodes = edges = 0
        for batch in batches:
            np.add(batch.edge_links, nodes, out=links[edges : edges + len(batch.edge_links)])
            node_offsets.append(batch.node_offsets[1:] + nodes)
            edge_offsets.append(batch.edge_offsets[1:] + edges)
            nodes += int(batch.node_offsets[-1])
            edges += len(batch.edge_links)
        return GraphBatch(
            map_tree(lambda *arrays: np.concatenate(arrays), *[batch.nodes for batch in batches]),
            map_tree(lambda *arrays: np.concatenate(arrays), *[batch.edges for batch in batches]),
            links,
            np.concatenate(node_offsets),
            np.concatenate(edge_offsets),
            np.concatenate([batch._forms for batch in batches]),
        )

    def pad(self, num_nodes: int, num_edges: int) -> PaddedGraphs:
        """Pad the whole batch to `num_nodes` and `num_edges`, so that JAX compiles for one shape.

        Returns:
            The padded arrays, with masks that are true for the real nodes and edges.

        Raises:
            ValueError: The batch has more nodes or edges than that.
        """
        nodes, edges = int(self.node_offsets[-1]), int(self.edge_offsets[-1])
        if nodes > num_nodes or edges > num_edges:
            raise ValueError(f"cannot pad {self!r} to {num_nodes} nodes and {num_edges} edges")

        def grow(array: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
            widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array, widths, constant_values=fill)

        graphs = np.arange(len(self))
        node_graph = np.repeat(graphs, np.diff(self.node_offsets))
        edge_graph = np.repeat(graphs, np.diff(self.edge_offsets))
        return PaddedGraphs(
            nodes=map_tree(lambda array: grow(array, num_nodes), self.nodes),
            edges=map_tree(lambda array: grow(array, num_edges), self.edges),
            edge_links=grow(self.edge_links, num_edges, fill=num_nodes - 1),
            node_mask=np.arange(num_nodes) < nodes,
            edge_mask=np.arange(num_edges) < edges,
            node_graph=grow(node_graph, num_nodes, fill=len(self)),
            edge_graph=grow(edge_graph, num_edges, fill=len(self)),
        )

    def to_pyg(self) -> Any:
        """Return a `torch_geometric.data.Batch` that shares this batch's feature arrays."""
        from vecrt.batching.pyg import to_pyg

        return to_pyg(self.nodes, self.edges, self.edge_links, self.node_offsets, self.edge_offsets)


def _ranges(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the chosen graphs' items, and the offsets that they get."""
    counts = offsets[chosen + 1] - offsets[chosen]
    moved = offsets_of(counts)
    return np.arange(moved[-1]) + np.repeat(offsets[chosen] - moved[:-1], counts), moved
