"""Making, taking apart and joining batches in the caller's own memory."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils

from vecrt.batching.arrays import concatenated, converted_like, is_tensor
from vecrt.batching.graphs import GraphBatch
from vecrt.batching.layout import Layout
from vecrt.batching.ragged import codec_for


def create_empty_array(space: spaces.Space[Any], n: int | None = 1, fn: Callable[..., Any] = np.zeros) -> Any:
    """Return a batch of placeholders for `space`, such as `concatenate` takes for `out`.

    Args:
        space: The space of one sample.
        n: The size of the batch, or None for one unbatched sample.
        fn: Makes each array leaf, as `fn(shape, dtype=dtype)`. Other leaves get Gymnasium's placeholders.
    """
    if n is not None and n < 0:
        raise ValueError(f"n must be None or at least 0, got {n}")
    layout = Layout(space, "space")
    rows = () if n is None else (n,)
    fixed = [fn((*rows, *leaf.shape), dtype=leaf.dtype) for leaf in layout.fixed]
    ragged: list[Any] = [
        utils.create_empty_array(leaf.space, 1 if n is None else n, fn) for leaf in layout.ragged
    ]
    if n is None:
        ragged = [None if batch is None else batch[0] for batch in ragged]
    return layout.build(layout.interleave(fixed, ragged))


def concatenate(space: spaces.Space[Any], items: Iterable[Any], out: Any = None) -> Any:
    """Join samples of `space` into one batch.

    Values are cast to the space. A value that does not fit raises an error that names its item and path.

    Args:
        space: The space of one sample.
        items: The samples.
        out: A batch whose arrays are filled in place of new ones. Their shapes and dtypes must match.

    Returns:
        The batch, nested as `space` is.
    """
    return stack(Layout(space, "item"), list(items), out)


def stack(layout: Layout, items: Sequence[Any], out: Any = None, packed: bool = False) -> Any:
    """`concatenate` on a layout that is already compiled."""
    if out is None:
        arrays = [np.empty((len(items), *leaf.shape), leaf.dtype) for leaf in layout.fixed]
    else:
        given = dict(zip(layout.leaves, layout.split(out)))
        arrays = [given[leaf] for leaf in layout.fixed]
        for leaf, array in zip(layout.fixed, arrays):
            shape = (len(items), *leaf.shape)
            if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != leaf.dtype:
                raise ValueError(f"out for {leaf.name}: expected a {leaf.dtype} array of shape {shape}")
    cells: list[list[Any]] = [[None] * len(items) for _ in layout.ragged]
    targets = layout.interleave(arrays, cells)
    for index, item in enumerate(items):
        try:
            layout.write(targets, index, item)
        except (KeyError, TypeError, ValueError) as error:
            raise type(error)(f"{error.args[0]} (item {index})") from None
    ragged = [codec_for(leaf, packed).batch(values) for leaf, values in zip(layout.ragged, cells)]
    return layout.build(layout.interleave(arrays, ragged))


def take(layout: Layout, batch: Any, index: np.ndarray) -> Any:
    """Return the rows `index` of a batch, as a new batch."""
    return layout.build([take_leaf(part, index) for part in layout.split(batch)])


def take_leaf(part: Any, index: np.ndarray) -> Any:
    if isinstance(part, np.ndarray | GraphBatch) or is_tensor(part):
        return part[index]
    return tuple([part[row] for row in index])


def join(layout: Layout, batches: Sequence[Any]) -> Any:
    """Return the rows of several batches as one."""
    return layout.build([join_leaf(parts) for parts in zip(*map(layout.split, batches))])


def join_leaf(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray) or is_tensor(parts[0]):
        return concatenated(*[converted_like(part, parts[0]) for part in parts])
    if isinstance(parts[0], GraphBatch):
        return GraphBatch.concatenate(parts)
    return tuple(chain.from_iterable(parts))
