"""A space compiled into leaves. One array or list for each leaf is a batch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium import spaces

from vecrt.batching.leaves import ArrayLeaf, children, find_leaves, split


class Layout:
    """The leaves of a space: `fixed` ones, which are arrays, and `ragged` ones, which have no size of their
    own.

    `build(parts)` nests one value per leaf as the space does.
    """

    def __init__(self, space: spaces.Space[Any], root: str = "observation") -> None:
        self.space = space
        self.root = root
        self.leaves = find_leaves(space, root)
        self.fixed = [leaf for leaf in self.leaves if isinstance(leaf, ArrayLeaf)]
        self.ragged = [leaf for leaf in self.leaves if not isinstance(leaf, ArrayLeaf)]
        self.build = _builder(space, iter(range(len(self.leaves))))
        self.is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        is_flat_dict = isinstance(space, spaces.Dict) and all(len(leaf.path) == 1 for leaf in self.leaves)
        self._flat_keys = [leaf.path[0] for leaf in self.leaves] if is_flat_dict else None
        order = {leaf: index for index, leaf in enumerate([*self.fixed, *self.ragged])}
        self._order = [order[leaf] for leaf in self.leaves]

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.space, self.root)

    def split(self, value: Any) -> list[Any]:
        """The inverse of `build`."""
        if not self.is_nested:
            return [value]
        if self._flat_keys and type(value) is dict:
            try:
                return [value[key] for key in self._flat_keys]  # The usual Dict needs no recursion.
            except KeyError:
                pass  # The general way words the error.
        return split(self.space, value, self.root)

    def interleave(self, fixed: Sequence[Any], ragged: Sequence[Any]) -> list[Any]:
        """Put one value per array leaf and one per ragged leaf in the order of `leaves`."""
        parts = [*fixed, *ragged]
        return [parts[index] for index in self._order] if ragged else parts

    def write(self, targets: Sequence[Any], index: int, value: Any) -> None:
        """Store one sample in row `index` of `targets`, which has an array or a list for each leaf."""
        if not self.is_nested:
            return self.leaves[0].store(targets[0], index, value)
        for leaf, target, part in zip(self.leaves, targets, self.split(value)):
            leaf.store(target, index, part)


def _builder(space: spaces.Space[Any], positions: Iterator[int]) -> Callable[[Sequence[Any]], Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return operator.itemgetter(next(positions))
    builders = [(key, _builder(sub, positions)) for key, sub in children(space)]
    if isinstance(space, spaces.Dict):
        return lambda parts: {key: build(parts) for key, build in builders}
    return lambda parts: tuple([build(parts) for _, build in builders])
