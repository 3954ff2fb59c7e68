"""Telling whether a Box is a picture or a table of unrelated numbers, and which of its axes are the sides."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import Leaf
from vecrt.learning.parameters import NetworkParameters

_KINDS = ("table", "channels_first", "channels_last")
_SHORTEST_SIDE = 5  # The smallest that two convolutions fit.
_LONG_SIDE = 36
_LARGEST_PIXEL = 65_535


class Picture(NamedTuple):
    """`sides` has the axes of the height and the width. All others are channels."""

    sides: tuple[int, int]
    scale: float


def path_of(leaf: Leaf) -> str:
    return ".".join(map(str, leaf.path))


def lies_under(leaf: Leaf, path: str) -> bool:
    """Whether `path`, such as "arm.0", names the leaf or a part of the space that holds it."""
    return "".join(f"{key}." for key in leaf.path).startswith(f"{path}.")


def find_pictures(layout: Layout, settings: NetworkParameters) -> list[Picture | None]:
    """For each leaf of the observation: its `Picture`, or None if it is not one."""
    found = [guess(leaf.space, settings.guess_by) for leaf in layout.leaves]
    for entry in settings.parts:
        path, _, kind = entry.rpartition(":")
        if kind not in _KINDS:
            raise ValueError(f"`parts` has {entry!r}, but a part is one of {', '.join(_KINDS)}")
        named = [at for at, leaf in enumerate(layout.leaves) if not path or lies_under(leaf, path)]
        boxes = [at for at in named if isinstance(layout.leaves[at].space, spaces.Box)]
        if not boxes:
            paths = [path_of(leaf) for leaf in layout.leaves if isinstance(leaf.space, spaces.Box)]
            raise ValueError(f"`parts` names {path!r}, but the observation's Boxes are {paths}")
        for position in boxes:
            found[position] = None if kind == "table" else _as_told(layout.leaves[position], kind)
    return found


def _as_told(leaf: Leaf, kind: str) -> Picture:
    shape = leaf.space.shape or ()
    has_channels_last = kind != "channels_first" and len(shape) != 2
    height_axis = len(shape) - (3 if has_channels_last else 2)
    if height_axis < 0 or min(shape[height_axis : height_axis + 2]) < _SHORTEST_SIDE:
        raise ValueError(
            f"{leaf.name} has the shape {shape}, but a picture's sides are at least {_SHORTEST_SIDE}"
        )
    return Picture((height_axis, height_axis + 1), _scale(leaf.space))


def guess(space: spaces.Space[object], by: str) -> Picture | None:
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    if by == "dtype":
        return _guess_by_dtype(space)
    sides = _sides(space.shape)
    if sides is None:
        return None
    is_large = min(space.shape[axis] for axis in sides) >= _LONG_SIDE
    # A table's columns mean different things, so its bounds vary, or it has none.
    is_uniform = all((bound == bound.max(sides, keepdims=True)).all() for bound in (space.low, space.high))
    is_bounded = _largest(space) <= _LARGEST_PIXEL
    if len(space.shape) == 2:
        is_picture = is_large and is_uniform and is_bounded and space.low.min() == 0
    else:
        is_picture = is_uniform and (is_bounded or is_large)
    return Picture(sides, _scale(space)) if is_picture else None


def _sides(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Two neighbouring axes: the sides of a square if there is one, and otherwise of the largest area."""
    pairs = [(axis, axis + 1) for axis in range(len(shape) - 1)]
    squares = [pair for pair in pairs if shape[pair[0]] == shape[pair[1]] >= _SHORTEST_SIDE]
    best = max(squares or pairs, key=lambda pair: shape[pair[0]] * shape[pair[1]])
    return best if min(shape[best[0]], shape[best[1]]) >= _SHORTEST_SIDE else None


def _largest(space: spaces.Box) -> float:
    return float(np.abs([space.low, space.high], dtype=np.float64).max())


def _scale(space: object) -> float:
    assert isinstance(space, spaces.Box)
    largest = _largest(space)
    return 1 / largest if 0 < largest <= _LARGEST_PIXEL else 1.0


def _guess_by_dtype(space: spaces.Box) -> Picture | None:
    first, second = sorted(np.argsort(space.shape, kind="stable")[-2:].tolist())
    side = min(space.shape[first], space.shape[second])
    is_bytes = space.dtype == np.uint8
    if len(space.shape) > 2:
        is_picture = side >= _SHORTEST_SIDE
    else:
        is_picture = side >= _LONG_SIDE and is_bytes
    if not is_picture:
        return None
    return Picture((first, second), 1 / 255 if is_bytes else 1.0)


def describe(layout: Layout, settings: NetworkParameters) -> list[str]:
    """A line for each Box that has several axes."""
    lines = []
    for leaf, picture in zip(layout.leaves, find_pictures(layout, settings)):
        shape = leaf.space.shape or ()
        if not isinstance(leaf.space, spaces.Box) or len(shape) < 2:
            continue
        if picture is None:
            lines.append(f"{leaf.name} {shape} is a table")
            continue
        height, width = (shape[axis] for axis in picture.sides)
        channels = int(np.prod(shape)) // (height * width)
        lines.append(
            f"{leaf.name} {shape} is a picture of {height} x {width} with {channels} channels, "
            f"divided by {1 / picture.scale:g}"
        )
    return lines
