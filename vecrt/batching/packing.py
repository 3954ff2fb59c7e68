"""From the graphs that envs return to a `GraphBatch`, and the space that contains one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.graphs import (
    FLAT_EDGES,
    FLAT_LINKS,
    FLAT_NODES,
    NO_EDGES,
    NO_LINKS,
    GraphBatch,
    offsets_of,
)
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, children

_LINK_DTYPE = np.dtype(np.int64)


class GraphPacker:
    """Checks the samples of one Graph space, casts them to it and packs them."""

    def __init__(self, space: spaces.Graph, name: str = "observation") -> None:
        self._name = name
        self._nodes = Layout(space.node_space, f"{name}.nodes")
        self._edges = None if space.edge_space is None else Layout(space.edge_space, f"{name}.edges")
        self._links = ArrayLeaf((), f"{name}.edge_links", space, (2,), _LINK_DTYPE)
        ragged = self._nodes.ragged + (self._edges.ragged if self._edges else [])
        if ragged:
            leaf = ragged[0]
            raise TypeError(
                f"{leaf.name}: packed graphs need features of a fixed size, got {leaf.space}; "
                'use graphs="instances"'
            )

    def __call__(self, graphs: Sequence[Any]) -> GraphBatch:
        for graph in graphs:
            if not isinstance(graph, tuple) or len(graph) != 3:
                raise TypeError(f"{self._name}: expected a GraphInstance, got {graph!r:.80}")
        node_lists, edge_lists, link_lists = zip(*graphs) if graphs else ((), (), ())
        forms = [
            NO_LINKS if links is None else ord(np.asarray(links).dtype.char) << 8 for links in link_lists
        ]
        nodes, node_counts = _join_features(self._nodes, node_lists, forms, absent=0, flat=FLAT_NODES)
        links, edge_counts = _join(self._links, link_lists, forms, absent=NO_LINKS, flat=FLAT_LINKS)
        links = np.ascontiguousarray(links)  # Joining keeps the column order of `argwhere` or a transpose.
        edges = None
        if self._edges is not None:
            edges, counts = _join_features(self._edges, edge_lists, forms, absent=NO_EDGES, flat=FLAT_EDGES)
            if counts != edge_counts:
                raise ValueError(f"{self._name}: got {counts} edge features for {edge_counts} links")
        elif any(features is not None and len(features) for features in edge_lists):
            raise ValueError(f"{self._name}: expected no edge features, as edge_space is None, got some")
        node_offsets, edge_offsets = offsets_of(node_counts), offsets_of(edge_counts)
        self._shift(links, node_counts, node_offsets, edge_offsets)
        return GraphBatch(nodes, edges, links, node_offsets, edge_offsets, np.array(forms, np.int64))

    def _shift(
        self, links: np.ndarray, node_counts: list[int], node_offsets: np.ndarray, edge_offsets: np.ndarray
    ) -> None:
        """Check the links, and turn their node numbers into batch-wide ones, in place."""
        # A link that is out of range would silently join two graphs. Read as unsigned, a negative one
        # is huge, so one maximum per graph finds both faults.
        ends = links.reshape(-1)
        sizes = 2 * (edge_offsets[1:] - edge_offsets[:-1])
        linked = sizes.nonzero()[0]
        if not len(linked):
            return
        highest = np.maximum.reduceat(ends.view(np.uint64), 2 * edge_offsets[linked])
        out_of_range = (highest >= np.array(node_counts, np.uint64)[linked]).nonzero()[0]
        if out_of_range.size:
            bad = out_of_range[0]
            raise ValueError(
                f"{self._links.name}: expected node numbers below {node_counts[linked[bad]]}, "
                f"got {highest.view(np.int64)[bad]}"
            )
        ends += node_offsets[:-1].repeat(sizes)


def _join_features(
    layout: Layout, values: Sequence[Any], forms: list[int], absent: int, flat: int
) -> tuple[Any, list[int]]:
    if isinstance(layout.space, spaces.Dict | spaces.Tuple):
        rows = [[None] * len(layout.fixed) if value is None else layout.split(value) for value in values]
        columns: list[Sequence[Any]] = [[row[index] for row in rows] for index in range(len(layout.fixed))]
    else:
        columns = [values]
    arrays, counts = zip(*(_join(*pair, forms, absent, flat) for pair in zip(layout.fixed, columns)))
    if counts.count(counts[0]) != len(counts):
        raise ValueError(f"{layout.root}: expected features of one length, got lengths {counts}")
    return layout.build(arrays), counts[0]


def _join(
    leaf: ArrayLeaf, values: Sequence[Any], forms: list[int], absent: int, flat: int
) -> tuple[np.ndarray, list[int]]:
    """Concatenate one array per graph, and note in `forms` how the empty ones were spelled.

    `absent` is the bit for a value of None, or 0 if None is an error. `flat` is the bit for the shape (0,).
    """
    try:
        joined = np.concatenate(values, dtype=leaf.dtype, casting="safe")
        if joined.shape[1:] == leaf.shape:
            return joined, list(map(len, values))
    except (ValueError, TypeError):
        pass  # The loop below accepts the value or says what is wrong with it.
    empty = np.empty((0, *leaf.shape), leaf.dtype)
    arrays = []
    for index, value in enumerate(values):
        if value is None and absent:
            forms[index] |= absent
            arrays.append(empty)
        elif not hasattr(value, "__len__"):
            raise TypeError(f"{leaf.name}: expected an array, got {value!r:.80}")
        elif len(value):
            arrays.append(leaf.cast(value, (len(value), *leaf.shape)))
        else:
            if np.ndim(value) == 1:
                forms[index] |= flat
            arrays.append(empty)
    return np.concatenate([empty, *arrays]), list(map(len, arrays))


class GraphBatchSpace(spaces.Tuple):
    """The batched form of a Graph space whose samples are `GraphBatch` objects."""

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        graph = self.spaces[0]
        assert isinstance(graph, spaces.Graph)
        return GraphPacker(graph)(super().sample(*args, **kwargs))

    def contains(self, x: Any) -> bool:
        return isinstance(x, GraphBatch) and len(x) == len(self) and all(map(_holds, self.spaces, x))

    def __repr__(self) -> str:
        return f"GraphBatchSpace({self.spaces[0]}, {len(self)})"


def _holds(space: Any, graph: spaces.GraphInstance) -> bool:
    # Gymnasium's `contains` refuses two forms that envs do return: bare links, and empty ones of shape (0,).
    nodes, _, links = graph
    if links is None or not len(links) or space.edge_space is None:
        graph = spaces.GraphInstance(nodes, None, None)
    return space.contains(graph)


def packed_space(single: spaces.Space[Any], batched: Any) -> spaces.Space[Any]:
    """Return the batched space with each batch of graphs replaced by a `GraphBatchSpace`."""
    if isinstance(single, spaces.Graph):
        return GraphBatchSpace(batched.spaces)
    if isinstance(single, spaces.Dict):
        return spaces.Dict([(key, packed_space(sub, batched[key])) for key, sub in children(single)])
    if isinstance(single, spaces.Tuple):
        return spaces.Tuple([packed_space(sub, batched[key]) for key, sub in children(single)])
    return batched
