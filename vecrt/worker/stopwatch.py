"""The time that each env of a group takes."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

_CHEAP_SECONDS = 250e-6
_UNTIMED_STEPS = 15


class Stopwatch:
    """Adds to `seconds`, which has one place per env.

    Reading the clock for each env costs 5% of a CartPole step, and 2% of a MuJoCo one. So while the envs are
    cheap, most steps are timed as a whole, and that time is divided among the envs as the other steps' was.
    """

    def __init__(self, seconds: np.ndarray) -> None:
        self._seconds = seconds
        self._cells: Any = seconds.data
        self._cheap = _CHEAP_SECONDS * len(seconds)
        self._skips = 0
        self._started = self._lapped = self._undivided = 0.0

    def start(self, each: bool = False) -> Callable[[int], None] | None:
        """Begin a step. Returns `lap` if it is to be called after each env."""
        self._started = self._lapped = perf_counter()
        return self.lap if each or not self._skips else None

    def lap(self, index: int) -> None:
        now = perf_counter()
        self._cells[index] += now - self._lapped
        self._lapped = now

    def stop(self) -> None:
        elapsed = perf_counter() - self._started
        if self._skips:
            self._undivided += elapsed
            self._skips = self._skips - 1 if elapsed < self._cheap else 0
            return
        if self._undivided:
            self._seconds *= 1 + self._undivided / (self._seconds.sum() or self._undivided)
            self._undivided = 0.0
        self._skips = _UNTIMED_STEPS if elapsed < self._cheap else 0
