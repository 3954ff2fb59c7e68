"""Time in which the job ran."""

from time import monotonic

SLICE = 0.05  # Whoever reads the clock does so about this often while it waits.
_LONGEST_SLICE = 0.5


class RunningClock:
    """A long gap between two readings counts little: the job was suspended, or nobody was watching.

    A reader that may itself wait between its readings says for how `longest`.
    """

    def __init__(self, longest: float = 0) -> None:
        self._longest = longest + _LONGEST_SLICE
        self._seconds, self._read = 0.0, monotonic()

    def __call__(self) -> float:
        now = monotonic()
        gap, self._read = now - self._read, now
        self._seconds += gap if gap < self._longest else SLICE
        return self._seconds
