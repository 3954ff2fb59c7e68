"""Observations that stand for nothing, such as an absent agent's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf


def empty_sample(space: spaces.Space[Any]) -> Any:
    """Zeros, empty text and graphs with no nodes."""
    layout = Layout(space)
    parts = [
        np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, ArrayLeaf) else _empty(leaf.space)
        for leaf in layout.leaves
    ]
    return layout.build(parts)


def _empty(space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Graph):
        if space.edge_space is None:
            return spaces.GraphInstance(_no_rows(space.node_space), None, None)
        links = np.zeros((0, 2), np.int32)
        return spaces.GraphInstance(_no_rows(space.node_space), _no_rows(space.edge_space), links)
    if isinstance(space, spaces.Sequence):
        return _no_rows(space.feature_space) if space.stack else ()
    if isinstance(space, spaces.OneOf):
        return np.int64(0), empty_sample(space.spaces[0])
    return "" if isinstance(space, spaces.Text) else None


def _no_rows(space: spaces.Space[Any]) -> Any:
    layout = Layout(space)
    parts = [
        np.zeros((0, *leaf.shape), leaf.dtype) if isinstance(leaf, ArrayLeaf) else ()
        for leaf in layout.leaves
    ]
    return layout.build(parts)
