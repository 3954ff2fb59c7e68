"""PPO's samples, and their division into minibatches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecrt.batching.concatenation import join, take
from vecrt.batching.layout import Layout
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.architecture import Architecture, Inputs, Losses, PPOTargets


class Samples(NamedTuple):
    """With memory the rows form sequences, each with its first state and its length."""

    observations: Any
    targets: PPOTargets
    states: np.ndarray | None = None
    lengths: np.ndarray | None = None


class Batches(Protocol):
    """The samples of one update, wherever they are."""

    advantages: Moments

    def shuffle(self, advantages: Moments, count: int) -> None:
        """Scale the advantages by these moments, and from now on divide each epoch into `count` parts."""

    def train(self, network: Architecture) -> Losses | None:
        """Take one gradient step on the next minibatch, unless that is empty."""


class Minibatches:
    """`Batches` in this process."""

    def __init__(self, layout: Layout, parts: Sequence[Samples], rng: np.random.Generator) -> None:
        observations, targets, *rest = zip(*parts)
        self._layout, self._rng = layout, rng
        self._observations, self._targets = join(layout, observations), PPOTargets(*_joined(zip(*targets)))
        self._states, self._lengths = _joined(rest)
        self.advantages = Moments.of(self._targets.advantages)

    def shuffle(self, advantages: Moments, count: int) -> None:
        scaled = (self._targets.advantages - advantages.mean) / advantages.deviation
        self._targets = self._targets._replace(advantages=scaled.astype(np.float32))
        self._draws = self._rows(count) if self._lengths is None else self._sequences(count)

    def _rows(self, count: int) -> Iterator[tuple[np.ndarray, Any]]:
        while True:
            for rows in np.array_split(self._rng.permutation(len(self._targets.actions)), count):
                yield rows, None

    def _sequences(self, count: int) -> Iterator[tuple[np.ndarray, Any]]:
        firsts = self._lengths.cumsum() - self._lengths
        marks = np.linspace(0, self._lengths.sum(), count + 1)[1:-1]
        while True:
            order = self._rng.permutation(len(firsts))
            for chosen in np.split(order, self._lengths[order].cumsum().searchsorted(marks, "right")):
                lengths = self._lengths[chosen]
                shifts = firsts[chosen] - (lengths.cumsum() - lengths)
                yield np.arange(lengths.sum()) + shifts.repeat(lengths), chosen

    def draw(self) -> tuple[Any, PPOTargets] | None:
        rows, chosen = next(self._draws)
        if not len(rows):
            return None
        inputs = take(self._layout, self._observations, rows)
        if chosen is not None:
            inputs = Inputs(inputs, self._states[chosen], self._lengths[chosen])
        return inputs, PPOTargets._make([None if each is None else each[rows] for each in self._targets])

    def train(self, network: Architecture) -> Losses | None:
        batch = self.draw()
        return None if batch is None else network.train_on_batch(*batch)


def _joined(columns: Any) -> list[Any]:
    return [None if parts[0] is None else np.concatenate(parts) for parts in columns]
