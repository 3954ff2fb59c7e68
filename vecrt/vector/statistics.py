"""Episode statistics for a pool, whose batches Gymnasium's wrapper cannot follow."""

from time import perf_counter

import numpy as np

from vecrt.batching.batch import StepResult
from vecrt.board.board import Plan


class EpisodeStatistics:
    """Adds `infos["episode"]`, as `RecordEpisodeStatistics` does."""

    def __init__(self, plan: Plan) -> None:
        n = plan.edges[-1]
        self._plan = plan
        self._returns, self._whole = np.zeros(n), np.zeros(n, np.bool_)
        self._lengths, self._began, self._acting = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.bool_)

    def restart(self, rows: np.ndarray, is_whole: bool) -> None:
        """Their next result is no step. An episode that is not whole, as after a restore, is left out."""
        self._whole[rows] = is_whole
        self._returns[rows], self._lengths[rows], self._acting[rows] = 0, 0, False

    def add(self, rows: np.ndarray, result: StepResult, waits: np.ndarray) -> None:
        """`waits` is true for the rows that wait for a reset."""
        _, rewards, terminated, truncated, infos = result
        if self._returns.shape[1:] != rewards.shape[1:]:
            self._returns = np.zeros((len(self._lengths), *rewards.shape[1:]))
        ended, acting, now = terminated | truncated, self._acting[rows], perf_counter()
        self._began[rows[~acting]] = now
        self._returns[rows] += rewards
        self._lengths[rows] += acting
        if (counted := ended & self._whole[rows]).any():
            values = {"r": self._returns[rows], "l": self._lengths[rows], "t": now - self._began[rows]}
            for column in values.values():
                column[~counted] = 0
            infos["episode"], infos["_episode"] = values, counted
        self._returns[rows[ended]], self._lengths[rows[ended]], self._began[rows[ended]] = 0, 0, now
        self._whole[rows] |= ended | waits
        self._acting[rows] = infos["alive"] if self._plan.kind == "rows" else ~waits
