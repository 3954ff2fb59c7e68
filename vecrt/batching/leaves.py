"""The leaves of a space, and the rules for putting a value into one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces


class AnyValue(spaces.Space[Any]):
    """Stands in for a space that an env does not declare. Its values pass as they are."""

    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError("the env declares no space, so there is nothing to sample from")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyValue)

    def __repr__(self) -> str:
        return "AnyValue()"


ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
RAGGED_SPACES = (spaces.Graph, spaces.Sequence, spaces.Text, spaces.OneOf, AnyValue)

MAX_DEPTH = 100  # Python's default recursion limit lets a space that is nested this deep be pickled.

Path = tuple[Any, ...]


def describe(root: str, path: Path) -> str:
    """Spell a path as the user would index it: `observation['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A part of a space that is neither a Dict nor a Tuple."""

    path: Path
    name: str
    space: spaces.Space[Any]

    def store(self, target: Any, index: int, value: Any) -> None:
        target[index] = value


@dataclass(frozen=True, eq=False)
class ArrayLeaf(Leaf):
    """A leaf whose values all have one shape and dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def store(self, target: Any, index: int, value: Any) -> None:
        """Write one value, which is never broadcast, cut or wrapped around."""
        fits = type(value) is np.ndarray and value.dtype is self.dtype and value.shape == self.shape
        target[index] = value if fits else self.cast(value, self.shape)

    def cast(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Return `value` as an array of this leaf's dtype, or raise if that would change it."""
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{self.name}: expected shape {shape}, got a ragged sequence") from error
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{self.name}: expected {self.dtype} values of shape {shape}, got {value!r:.80}")
        if array.shape != shape:
            raise ValueError(f"{self.name}: expected shape {shape}, got shape {array.shape}")
        if np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype, copy=False)
        if self.dtype.kind == "f":
            return self._rounded(array)
        with np.errstate(invalid="ignore"):
            result = array.astype(self.dtype)
        self._refuse(array, changed=result != array)
        return result

    def _rounded(self, array: np.ndarray) -> np.ndarray:
        """A float may lose digits, but a finite one must not become infinite."""
        try:
            with np.errstate(over="raise"):
                return array.astype(self.dtype)
        except FloatingPointError:
            with np.errstate(over="ignore"):
                result = array.astype(self.dtype)
        self._refuse(array, changed=np.isinf(result) & np.isfinite(array))
        return result

    def _refuse(self, array: np.ndarray, changed: np.ndarray) -> None:
        if changed.any():
            raise ValueError(
                f"{self.name}: expected {self.dtype} values, got {array[changed].flat[0]} ({array.dtype})"
            )


def find_leaves(space: spaces.Space[Any], root: str, path: Path = ()) -> list[Leaf]:
    """List the leaves of `space`, depth first."""
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{describe(root, path)}: expected a gymnasium Space, got {space!r}")
    if len(path) > MAX_DEPTH:
        raise ValueError(f"the {root} space is nested deeper than vecrt's limit of {MAX_DEPTH} levels")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [leaf for key, sub in children(space) for leaf in find_leaves(sub, root, (*path, key))]
    if isinstance(space, ARRAY_SPACES):
        shape = tuple(int(size) for size in space.shape or ())
        return [ArrayLeaf(path, describe(root, path), space, shape, np.dtype(np.dtype(space.dtype).str))]
    return [Leaf(path, describe(root, path), space)]


def children(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space[Any]]]:
    """The (key or index, space) pairs of a container."""
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def split(space: spaces.Space[Any], value: Any, root: str, path: Path = ()) -> list[Any]:
    """Take a sample or a batch apart into its leaves, saying where it departs from the space."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [value]
    if isinstance(space, spaces.Tuple) and hasattr(value, "__len__") and len(value) != len(space):
        raise ValueError(f"{describe(root, path)}: expected {len(space)} items, got {len(value)}")
    parts = []
    for key, sub in children(space):
        try:
            part = value[key]
        except KeyError:
            raise KeyError(
                f"{describe(root, (*path, key))} is missing: "
                f"expected the keys {[key for key, _ in children(space)]}, got {list(value)}"
            ) from None
        except (TypeError, IndexError):
            wanted = "dict" if isinstance(space, spaces.Dict) else "tuple"
            raise TypeError(f"{describe(root, path)}: expected a {wanted}, got {value!r:.80}") from None
        parts += split(sub, part, root, (*path, key))
    return parts
