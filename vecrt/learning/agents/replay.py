"""A replay buffer on the layout, so that it holds any space and keeps graphs packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching.concatenation import join, take
from vecrt.batching.layout import Layout
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.targets import multi_step

_CHUNKS = 16  # A full buffer drops its oldest chunk, which is at most this fraction of it.


class Transitions(NamedTuple):
    """Each leads from `rows` to `next_rows` of `observations`, whose value counts `discounts` times."""

    observations: Any
    masks: Any
    rows: np.ndarray
    next_rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray

    @classmethod
    def of(cls, rollout: Rollout, gamma: float, return_steps: int) -> "Transitions":
        """Sum up to `return_steps` rewards: fewer at the end of an episode, of a rollout or of an env."""
        valid = rollout.valid
        goes_on = ~(rollout.terminated | rollout.truncated)[:-1] & valid[1:]
        next_rows, rewards, discounts = multi_step(
            rollout.next_rows, rollout.rewards, gamma * ~rollout.terminated, goes_on, return_steps
        )
        columns = next_rows[valid], rollout.actions[valid], rewards[valid], discounts[valid]
        return cls(rollout.observations, rollout.masks, np.flatnonzero(valid), *columns)


class Replay:
    """The latest transitions, up to `capacity`. Small chunks are merged, so that few are searched."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self._layout = layout
        self._capacity = capacity
        self._chunks: list[Transitions] = []

    def __len__(self) -> int:
        return sum(len(chunk.rows) for chunk in self._chunks)

    def add(self, transitions: Transitions) -> None:
        chunks = self._chunks
        chunks.append(transitions)
        while len(chunks) > 1:
            older, newer = len(chunks[-2].rows), len(chunks[-1].rows)
            if older > 2 * newer or older + newer > self._capacity // _CHUNKS:
                break
            chunks[-2:] = [self._join(chunks[-2:])]
        while len(self) > self._capacity and len(chunks) > 1:
            del chunks[0]

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Draw uniformly, with replacement and in random order."""
        sizes = np.array([len(chunk.rows) for chunk in self._chunks])
        parts = []
        for chunk, share in zip(self._chunks, rng.multinomial(count, sizes / sizes.sum())):
            if share:
                chosen = rng.integers(len(chunk.rows), size=share)
                rows = np.concatenate([chunk.rows[chosen], chunk.next_rows[chosen]])
                masks = None if chunk.masks is None else chunk.masks[rows]
                columns = *np.arange(2 * share).reshape(2, share), *[column[chosen] for column in chunk[4:]]
                parts.append(Transitions(take(self._layout, chunk.observations, rows), masks, *columns))
        drawn, order = self._join(parts), rng.permutation(count)
        return Transitions(drawn.observations, drawn.masks, *[column[order] for column in drawn[2:]])

    def _join(self, parts: Sequence[Transitions]) -> Transitions:
        observations, masks, rows, next_rows, *rest = zip(*parts)
        starts = np.cumsum([0] + [len(self._layout.split(batch)[0]) for batch in observations])
        shifted = [[own + start for own, start in zip(column, starts)] for column in (rows, next_rows)]
        return Transitions(
            join(self._layout, observations),
            None if masks[0] is None else np.concatenate(masks),
            *[np.concatenate(column) for column in (*shifted, *rest)],
        )
