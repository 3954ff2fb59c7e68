"""Episode statistics for a pool, whose batches Gymnasium's wrapper cannot follow."""

from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.worker.board import Plan


class EpisodeStatistics:
    """Adds `infos["episode"]`, as `RecordEpisodeStatistics` does."""

    def __init__(self, plan: Plan) -> None:
        n = plan.edges[-1]
        self._plan = plan
        self._returns = np.zeros(n)
        self._lengths, self._began, self._acting = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.bool_)

    def restart(self, rows: np.ndarray) -> None:
        """Their next result is no step."""
        self._returns[rows], self._lengths[rows], self._acting[rows] = 0, 0, False

    def add(self, rows: np.ndarray, rewards: np.ndarray, terminated: Any, truncated: Any, infos: Any) -> None:
        if self._returns.shape[1:] != rewards.shape[1:]:
            self._returns = np.zeros((len(self._lengths), *rewards.shape[1:]))
        ended, acting, now = terminated | truncated, self._acting[rows], perf_counter()
        self._began[rows[~acting]] = now
        self._returns[rows] += rewards
        self._lengths[rows] += acting
        if ended.any():
            values = {"r": self._returns[rows], "l": self._lengths[rows], "t": now - self._began[rows]}
            for column in values.values():
                column[~ended] = 0
            infos["episode"], infos["_episode"] = values, ended
            self._returns[rows[ended]], self._lengths[rows[ended]], self._began[rows[ended]] = 0, 0, now
        is_next_step = self._plan.autoreset_mode is AutoresetMode.NEXT_STEP
        self._acting[rows] = infos["alive"] if self._plan.kind == "rows" else ~(ended & is_next_step)
