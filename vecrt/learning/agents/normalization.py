"""Running statistics, which can be merged across actors, and the observations that they scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import Leaf

CLIP = 10.0


class Moments(NamedTuple):
    """The number of rows seen, with their mean and variance."""

    rows: Any = 0.0
    mean: Any = 0.0
    variance: Any = 1.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls()
        return cls(float(len(values)), values.mean(0, np.float64), values.var(0, np.float64))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together."""
        if not other.rows:
            return self
        share, gap = other.rows / (self.rows + other.rows), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(self.rows + other.rows, self.mean + share * gap, variance)

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.variance + 1e-8)


def is_image(space: spaces.Space[Any]) -> bool:
    """Whether a Box is a picture, or a stack of them, rather than a table of unrelated numbers."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    side = sorted(space.shape)[-2]
    return side >= 5 if len(space.shape) > 2 else side >= 36 and space.dtype == np.uint8


def lies_under(leaf: Leaf, path: str) -> bool:
    """Whether `path`, such as "arm.0", names the leaf or a part of the space that holds it."""
    return "".join(f"{key}." for key in leaf.path).startswith(f"{path}.")


class Normalizer:
    """Has the moments of each Box leaf that is not an image, by its position, and of the "returns"."""

    def __init__(self, layout: Layout, enabled: bool, ignore: Sequence[str] = ()) -> None:
        self._layout, self._ignore = layout, ignore
        self._positions = [
            position
            for position, leaf in enumerate(layout.leaves)
            if enabled and isinstance(leaf.space, spaces.Box) and not is_image(leaf.space)
            if self.is_used(leaf)
        ]
        self.load({})

    def is_used(self, leaf: Leaf) -> bool:
        return not any(lies_under(leaf, path) for path in self._ignore)

    def load(self, moments: dict[str, Moments]) -> None:
        found = [(position, moments.get(str(position), Moments())) for position in self._positions]
        self.scales = [(at, np.float32(each.mean), np.float32(1 / each.deviation)) for at, each in found]
        self.moments = moments

    def measure(self, batch: Any) -> dict[str, Moments]:
        parts = self._layout.split(batch)
        return {str(position): Moments.of(parts[position]) for position in self._positions}

    def merge(self, more: dict[str, Moments]) -> None:
        merged = {name: self.moments.get(name, Moments()).merge(each) for name, each in more.items()}
        self.load({**self.moments, **merged})

    def __call__(self, batch: Any) -> Any:
        if not self.scales:
            return batch
        parts = self._layout.split(batch)
        for position, mean, scale in self.scales:
            scaled = ((parts[position] - mean) * scale).astype(np.float32, copy=False)
            parts[position] = np.minimum(np.maximum(scaled, -CLIP), CLIP)
        return self._layout.build(parts)
