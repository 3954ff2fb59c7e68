"""PPO's samples, and their division into minibatches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecrt.batching.concatenation import join_leaf, take_leaf
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.learning.agents.normalization import Moments, Normalizer, Scale
from vecrt.learning.architecture import Architecture, Inputs, Losses, PPOTargets, Step
from vecrt.learning.storage import Storage


class Samples(NamedTuple):
    """The targets belong to the `rows` of `observations`, which are still to be normalized by `scales`.

    With memory the rows form sequences, each with its first state and its length.
    """

    observations: Any
    rows: np.ndarray
    scales: list[Scale]
    targets: PPOTargets
    states: np.ndarray | None = None
    lengths: np.ndarray | None = None


class Summary(NamedTuple):
    advantages: Moments = Moments()
    returns: Moments = Moments()

    def merge(self, other: "Summary") -> "Summary":
        return Summary(self.advantages.merge(other.advantages), self.returns.merge(other.returns))

    @property
    def explained_variance(self) -> float:
        """Of the returns, by the values that were predicted while acting."""
        return float(1 - self.advantages.variance / self.returns.variance) if self.returns.variance else 0.0


class Batches(Protocol):
    """The samples of one update, wherever they are."""

    summary: Summary

    def shuffle(self, advantages: Moments, share: float) -> None:
        """Scale the advantages by these moments, and from now on draw this share of the rows at a time."""

    def train(self, network: Architecture, step: Step) -> Losses | None:
        """Take one gradient step on the next minibatch, unless that is empty."""


class Minibatches:
    """`Batches` in this process. They are put into `storage` once, and are gathered there."""

    def __init__(
        self,
        layout: Layout,
        parts: Sequence[Samples],
        normalizer: Normalizer,
        storage: Storage,
        rng: np.random.Generator,
    ) -> None:
        self._layout = layout
        self._storage = storage
        self._rng = rng
        batches = []
        rows = []
        first_row = 0
        for part in parts:
            stored = storage.put_batch(layout, part.observations)
            batches.append(layout.split(normalizer.in_storage(storage, part.scales)(stored)))
            rows.append(part.rows + first_row)
            first_row += len(batches[-1][0])
        self._leaves = [self._join(leaf, own) for leaf, own in zip(layout.leaves, zip(*batches))]
        self._rows = np.concatenate(rows)
        self._targets = PPOTargets(*_joined(zip(*[part.targets for part in parts])))
        self._states, self._lengths = _joined(zip(*[(part.states, part.lengths) for part in parts]))
        self.summary = Summary(Moments.of(self._targets.advantages), Moments.of(self._targets.returns))

    def _join(self, leaf: Any, parts: Sequence[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        return self._storage.module.concatenate(parts) if isinstance(leaf, ArrayLeaf) else join_leaf(parts)

    def shuffle(self, advantages: Moments, share: float) -> None:
        scaled = (self._targets.advantages - advantages.mean) / advantages.deviation
        targets = self._targets._replace(advantages=scaled.astype(np.float32))
        self._stored_targets = [None if each is None else self._storage.put(each) for each in targets]
        self._draws = self._single_rows(share) if self._lengths is None else self._sequences(share)

    def _single_rows(self, share: float) -> Iterator[tuple[Any, PPOTargets] | None]:
        """Yield minibatches of one size. One that reaches the end of an epoch goes on into the next."""
        count = len(self._rows)
        left = np.zeros(0, np.int64)
        size = max(1, round(count * share))
        while not count:
            yield None
        while True:
            order = np.concatenate([left, self._rng.permutation(count)])
            order, left = np.split(order, [len(order) // size * size])
            rows = self._rows[order].reshape(-1, size)
            columns = [self._in_parts(column, len(rows)) for column in self._targets_at(order)]
            for own, stored, *targets in zip(rows, self._storage.put(rows), *columns):
                yield self._observations_at(own, stored), PPOTargets(*targets)

    @staticmethod
    def _in_parts(column: Any, count: int) -> Any:
        return [None] * count if column is None else column.reshape(count, -1, *column.shape[1:])

    def _sequences(self, share: float) -> Iterator[tuple[Any, PPOTargets] | None]:
        firsts = self._lengths.cumsum() - self._lengths
        marks = np.linspace(0, self._lengths.sum(), round(1 / share) + 1)[1:-1]
        states = self._storage.put(self._states)
        while True:
            order = self._rng.permutation(len(firsts))
            for chosen in np.split(order, self._lengths[order].cumsum().searchsorted(marks, "right")):
                if not len(chosen):
                    yield None
                    continue
                lengths = self._lengths[chosen]
                shifts = firsts[chosen] - (lengths.cumsum() - lengths)
                places = np.arange(lengths.sum()) + shifts.repeat(lengths)
                observations = self._observations_at(
                    self._rows[places], self._storage.put(self._rows[places])
                )
                inputs = Inputs(observations, states[self._storage.put(chosen)], lengths)
                yield inputs, PPOTargets(*self._targets_at(places))

    def _targets_at(self, places: np.ndarray) -> list[Any]:
        index = self._storage.put(places)
        return [None if column is None else column[index] for column in self._stored_targets]

    def _observations_at(self, rows: np.ndarray, stored_rows: Any) -> Any:
        pairs = zip(self._layout.leaves, self._leaves)
        return self._layout.build(
            [
                part[stored_rows] if isinstance(leaf, ArrayLeaf) else take_leaf(part, rows)
                for leaf, part in pairs
            ]
        )

    def draw(self) -> tuple[Any, PPOTargets] | None:
        return next(self._draws)

    def train(self, network: Architecture, step: Step) -> Losses | None:
        batch = self.draw()
        return None if batch is None else step(*batch)


def _joined(columns: Any) -> list[Any]:
    return [None if parts[0] is None else np.concatenate(parts) for parts in columns]
