"""The one counter of episodes' returns and lengths."""

from typing import NamedTuple

import numpy as np

from vecrt.batching import events
from vecrt.batching.batch import RowIndex
from vecrt.batching.events import has


class Totals(NamedTuple):
    """For each of T results of n rows: the return and length of its episode up to and including that result.

    `is_complete` marks where an episode ended that was seen from its start, and was not lost in a restart.
    Only there are the figures sure to be right.
    """

    returns: np.ndarray
    lengths: np.ndarray
    is_complete: np.ndarray


class EpisodeCounter:
    """An episode's return has all its rewards, also one that an agent gets as it joins or comes back.

    Its length counts the actions that were used. `has_agents` says that rows are agents.
    """

    def __init__(self, size: int, has_agents: bool) -> None:
        self._has_agents = has_agents
        # For each row its length, and then its return or returns. The length is NaN, and so stays NaN, in an
        # episode whose start was not seen.
        self._totals = np.zeros((size, 2))

    def restart(self, rows: RowIndex) -> None:
        """The rows are being reset."""
        self._totals[rows] = 0

    def forget(self, rows: RowIndex) -> None:
        """The rows have moved unseen, so their present episodes are left out."""
        self._totals[rows, 0] = np.nan

    def take_up(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        """Go on from these figures of every row."""
        self._totals = np.column_stack([lengths, returns.reshape(len(returns), -1)]).astype(np.float64)

    def add(self, rows: RowIndex, rewards: np.ndarray, ended: np.ndarray, found: np.ndarray) -> Totals:
        """Count T results of each of `rows`. The arrays are (T, n), and `found` has their events."""
        gains = rewards.reshape(*found.shape, -1)
        if self._totals.shape[1] != 1 + gains.shape[2]:  # The first rewards show that they are vectors.
            self._totals = np.pad(self._totals[:, :1], [(0, 0), (0, gains.shape[2])])
        is_step = ~has(found, events.VOID)  # Each step adds 1 to the length.
        sums = np.concatenate([is_step[..., None], gains], axis=2, dtype=np.float64)
        ended = ended | has(found, events.OVER)
        if self._has_agents:  # An agent that has just joined is FRESH, and may have been paid.
            clears = ended | has(found, events.RESET) | (found & events.LASTING == events.LASTING)
        else:
            clears = ended | has(found, events.FRESH)
        totals = self._totals[rows]
        for step_sums, step_clears in zip(sums, clears[..., None]):
            step_sums += totals
            totals = np.where(step_clears, 0.0, step_sums)
        self._totals[rows] = totals
        lengths = sums[..., 0]
        return Totals(
            returns=sums[..., 1:].reshape(rewards.shape),
            lengths=np.fmax(lengths, 0).astype(np.int64),
            is_complete=ended & ~has(found, events.LOST) & (lengths > 0),
        )
