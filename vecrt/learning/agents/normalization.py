"""Running statistics, which can be merged across actors, and the observations that they scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import Leaf
from vecrt.learning.parameters import NetworkParameters
from vecrt.learning.pictures import find_pictures, lies_under
from vecrt.learning.storage import Storage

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
        share = other.rows / (self.rows + other.rows)
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(self.rows + other.rows, self.mean + share * gap, variance)

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.variance + 1e-8)


def moments_to_state(prefix: str, named: dict[str, Moments]) -> dict[str, dict[str, np.ndarray]]:
    """Sections for a checkpoint, whose names start with `prefix`."""
    state = {}
    for name, moments in named.items():
        state[prefix + name] = {field: np.asarray(value) for field, value in moments._asdict().items()}
    return state


def moments_from_state(prefix: str, state: dict[str, dict[str, np.ndarray]]) -> dict[str, Moments]:
    return {name.removeprefix(prefix): Moments(**state[name]) for name in state if name.startswith(prefix)}


class Scale(NamedTuple):
    position: int
    mean: np.ndarray
    factor: np.ndarray


class Normalizer:
    """Has the moments of each Box leaf that is not a picture, by its position, and of the "returns"."""

    def __init__(self, layout: Layout, enabled: bool, settings: NetworkParameters) -> None:
        self._layout = layout
        self._ignore = settings.ignore
        self._dtypes: dict[int, Any] = {}  # By position: the dtype in which the mean is subtracted.
        for position, (leaf, picture) in enumerate(zip(layout.leaves, find_pictures(layout, settings))):
            if enabled and isinstance(leaf.space, spaces.Box) and not picture and self.is_used(leaf):
                is_wide = not np.can_cast(leaf.space.dtype, np.float32) and settings.guess_by != "dtype"
                self._dtypes[position] = np.float64 if is_wide else np.float32
        self.load({})

    def is_used(self, leaf: Leaf) -> bool:
        return not any(lies_under(leaf, path) for path in self._ignore)

    @property
    def is_blank(self) -> bool:
        """Whether it has leaves to scale, and has seen none."""
        return any(str(position) not in self.moments for position in self._dtypes)

    def load(self, moments: dict[str, Moments]) -> None:
        self.moments = moments
        self.scales = self.scales_for(moments)

    def scales_for(self, moments: dict[str, Moments]) -> list[Scale]:
        scales = []
        for position, dtype in self._dtypes.items():
            own = moments.get(str(position), Moments())
            scales.append(Scale(position, np.array(own.mean, dtype), np.array(1 / own.deviation, dtype)))
        return scales

    def measure(self, batch: Any, rows: np.ndarray) -> dict[str, Moments]:
        parts = self._layout.split(batch)
        return {str(position): Moments.of(parts[position][rows]) for position in self._dtypes if len(rows)}

    def merge(self, more: dict[str, Moments]) -> None:
        merged = {name: self.moments.get(name, Moments()).merge(each) for name, each in more.items()}
        self.load({**self.moments, **merged})

    def __call__(self, batch: Any, scales: list[Scale] | None = None) -> Any:
        """Scale a batch of NumPy's arrays."""
        if not self.scales:
            return batch
        parts = self._layout.split(batch)
        for position, mean, factor in scales or self.scales:
            scaled = ((parts[position] - mean) * factor).astype(np.float32, copy=False)
            parts[position] = np.minimum(np.maximum(scaled, -CLIP), CLIP)
        return self._layout.build(parts)

    def in_storage(self, storage: Storage, scales: list[Scale] | None = None) -> Callable[[Any], Any]:
        """Return a function that scales batches of `storage`'s arrays."""
        stored = [(at, storage.put(mean), storage.put(factor)) for at, mean, factor in scales or self.scales]

        def normalize(batch: Any) -> Any:
            parts = self._layout.split(batch)
            for position, mean, factor in stored:
                scaled = (storage.cast(parts[position], self._dtypes[position]) - mean) * factor
                parts[position] = storage.cast(scaled, np.float32).clip(-CLIP, CLIP)
            return self._layout.build(parts)

        return normalize
