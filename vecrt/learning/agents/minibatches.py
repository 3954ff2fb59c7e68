"""PPO's samples, and their division into minibatches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecrt.batching.concatenation import join_leaf, take_leaf
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, Leaf
from vecrt.learning.agents.normalization import Moments, Normalizer, Scale
from vecrt.learning.architecture import Architecture, Inputs, Losses, PPOTargets, Step
from vecrt.learning.storage import Storage

Minibatch = tuple[Any, PPOTargets]  # A network's inputs and their targets, in the storage's arrays.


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
    """`Batches` in this process. They are put into `storage` once, and are gathered there.

    A sample's *place* indexes the targets, and its *row* the observations, of which there may be more.
    """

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
        leaves_by_part = []
        rows = []
        first_row = 0
        for part in parts:
            stored = storage.put_batch(layout, part.observations)
            normalize = normalizer.in_storage(storage, part.scales)
            leaves = layout.split(normalize(stored))
            leaves_by_part.append(leaves)
            rows.append(part.rows + first_row)
            first_row += len(leaves[0])
        parts_by_leaf = zip(*leaves_by_part)
        self._leaves = [self._join(leaf, own) for leaf, own in zip(layout.leaves, parts_by_leaf)]
        self._rows = np.concatenate(rows)
        parts_by_field = zip(*[part.targets for part in parts])
        self._targets = PPOTargets(*[_concatenate(field) for field in parts_by_field])
        self._states = _concatenate([part.states for part in parts])
        self._lengths = _concatenate([part.lengths for part in parts])
        self.summary = Summary(Moments.of(self._targets.advantages), Moments.of(self._targets.returns))

    def _join(self, leaf: Leaf, parts: Sequence[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        if isinstance(leaf, ArrayLeaf):
            return self._storage.module.concatenate(parts)
        return join_leaf(parts)

    def shuffle(self, advantages: Moments, share: float) -> None:
        scaled = (self._targets.advantages - advantages.mean) / advantages.deviation
        targets = self._targets._replace(advantages=scaled.astype(np.float32))
        self._stored_targets = [None if field is None else self._storage.put(field) for field in targets]
        if self._lengths is None:
            self._draws = self._single_rows(share)
        else:
            self._draws = self._sequences(share)

    def _single_rows(self, share: float) -> Iterator[Minibatch | None]:
        """Yield minibatches of one size. One that reaches the end of an epoch goes on into the next."""
        count = len(self._rows)
        if count == 0:
            yield from itertools.repeat(None)
        size = max(1, round(count * share))
        left_over = np.zeros(0, np.int64)
        while True:
            order = np.concatenate([left_over, self._rng.permutation(count)])
            num_minibatches = len(order) // size
            places, left_over = np.split(order, [num_minibatches * size])
            # Indices go to the device, and targets are gathered, once an epoch and not once a minibatch.
            all_rows = self._rows[places].reshape(-1, size)
            fields = [_divide(field, num_minibatches) for field in self._targets_at(places)]
            all_stored_rows = self._storage.put(all_rows)
            for rows, stored_rows, *targets in zip(all_rows, all_stored_rows, *fields):
                yield self._observations_at(rows, stored_rows), PPOTargets(*targets)

    def _sequences(self, share: float) -> Iterator[Minibatch | None]:
        """Yield minibatches of whole sequences, each with about `share` of the samples."""
        first_places = self._lengths.cumsum() - self._lengths
        num_minibatches = round(1 / share)
        even_cuts = np.linspace(0, self._lengths.sum(), num_minibatches + 1)[1:-1]
        states = self._storage.put(self._states)
        while True:
            order = self._rng.permutation(len(first_places))
            ends = self._lengths[order].cumsum()
            cuts = ends.searchsorted(even_cuts, "right")
            for chosen in np.split(order, cuts):
                if not len(chosen):
                    yield None
                    continue
                lengths = self._lengths[chosen]
                places = _ranges(first_places[chosen], lengths)
                rows = self._rows[places]
                observations = self._observations_at(rows, self._storage.put(rows))
                first_states = states[self._storage.put(chosen)]
                inputs = Inputs(observations, first_states, lengths)
                yield inputs, PPOTargets(*self._targets_at(places))

    def _targets_at(self, places: np.ndarray) -> list[Any]:
        index = self._storage.put(places)
        return [None if field is None else field[index] for field in self._stored_targets]

    def _observations_at(self, rows: np.ndarray, stored_rows: Any) -> Any:
        """The rows are given twice, since arrays lie in the storage and ragged leaves on the host."""
        taken = []
        for leaf, part in zip(self._layout.leaves, self._leaves):
            if isinstance(leaf, ArrayLeaf):
                taken.append(part[stored_rows])
            else:
                taken.append(take_leaf(part, rows))
        return self._layout.build(taken)

    def draw(self) -> Minibatch | None:
        return next(self._draws)

    def train(self, network: Architecture, step: Step) -> Losses | None:
        batch = self.draw()
        return None if batch is None else step(*batch)


def _concatenate(parts: Sequence[Any]) -> Any:
    """Join the parts of a field. One that is optional is None in all parts, or in none."""
    return None if parts[0] is None else np.concatenate(parts)


def _divide(field: Any, count: int) -> Any:
    """Divide a field of the targets, which may be None, into `count` equal parts."""
    if field is None:
        return [None] * count
    return field.reshape(count, -1, *field.shape[1:])


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges, one after another: the starts [7, 2] with the lengths [2, 3] give [7, 8, 2, 3, 4]."""
    starts_in_result = lengths.cumsum() - lengths
    shifts = starts - starts_in_result
    return np.arange(lengths.sum()) + shifts.repeat(lengths)
