"""Finding out, over a worker's first steps, whether its envs mostly wait."""

import time

import numpy as np

from vecrt.system import native


class WaitProbe:
    def __init__(self) -> None:
        self._totals = np.zeros(3)
        self._before = np.zeros(3)
        self._steps = 0.0

    def start(self) -> None:
        self._before = _clocks()

    def stop(self, is_half: bool) -> bool | None:
        """After a step. Returns None until there is a verdict."""
        self._totals += _clocks() - self._before
        self._steps += 0.5 if is_half else 1
        wall, cpu, sleeps = self._totals
        if self._steps < 3 or (wall < 0.01 and self._steps < 20):
            return None
        # A worker that is short of cores also uses little of its time, but it does not sleep.
        return bool(cpu < wall / 2 and sleeps >= 1.5 * self._steps)


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.thread_time(), native.sleeps()])
