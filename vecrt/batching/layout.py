"""A space compiled into leaves with offsets. A layout over any bytes is a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching import codegen
from vecrt.batching.adapter import WriteAdapter
from vecrt.batching.leaves import ArrayLeaf, find_leaves, split

CACHE_LINE = 64

Row = tuple[Any, ...]


def align(size: int, unit: int = CACHE_LINE) -> int:
    return -(-size // unit) * unit


class Layout:
    """The leaves of a space. Array leaves lie one after another, each holding all rows of the batch.

    The other leaves are `ragged`: they have no size of their own and travel as columns.
    `build(parts)` nests one value per leaf, and `write(row, value)` stores one sample in a row.
    """

    def __init__(self, space: spaces.Space[Any], root: str = "observation") -> None:
        self.space = space
        self.root = root
        self.leaves = find_leaves(space, root)
        self.fixed = [leaf for leaf in self.leaves if isinstance(leaf, ArrayLeaf)]
        self.ragged = [leaf for leaf in self.leaves if not isinstance(leaf, ArrayLeaf)]
        self.build = codegen.make_build(space)
        self.write = codegen.make_write(space, self.leaves, root)
        order = {leaf: index for index, leaf in enumerate([*self.fixed, *self.ragged])}
        self._order = [order[leaf] for leaf in self.leaves]

    def split(self, value: Any) -> list[Any]:
        """The inverse of `build`."""
        return split(self.space, value, self.root)

    def offsets(self, n: int) -> list[int]:
        """Where each array leaf of a batch of `n` starts, followed by the total size in bytes."""
        offsets = [0]
        for leaf in self.fixed:
            offsets.append(offsets[-1] + align(leaf.nbytes * n))
        return offsets

    def arrays(self, buffer: Any, n: int, start: int = 0) -> list[np.ndarray]:
        """View `buffer`, from byte `start`, as the array leaves of a batch of `n`."""
        return [
            np.ndarray((n, *leaf.shape), leaf.dtype, buffer, start + offset)
            for leaf, offset in zip(self.fixed, self.offsets(n))
        ]

    def interleave(self, fixed: Sequence[Any], ragged: Sequence[Any]) -> list[Any]:
        """Put one value per array leaf and one per ragged leaf in the order of `leaves`."""
        parts = [*fixed, *ragged]
        return [parts[index] for index in self._order]

    def row(self, arrays: Sequence[np.ndarray], index: int, cells: Sequence[list[Any]]) -> Row:
        """Address row `index` of a batch for `write`. Ragged values land in the one-item lists `cells`.

        A row has a target for each leaf, and then a memory view of each that is a vector.
        """
        writer = WriteAdapter()
        targets = []
        for array in arrays:
            writer.set_target(array, batch_index=index)
            targets.append(writer.array)
        views = [target.data for target, leaf in zip(targets, self.fixed) if leaf.is_vector]
        return (*self.interleave(targets, cells), *views)
