"""Time in which the job ran."""

from time import monotonic

SLICE = 0.05  # Whoever reads the clock does so about this often while it waits.
_LONGEST_SLICE = 0.5


class RunningClock:
    """A long gap between two readings counts little: the job was suspended, or nobody was watching.

    `longest` is how many seconds the reader itself may wait between two readings. Such a gap counts in full.
    """

    def __init__(self, longest: float = 0) -> None:
        self._longest = longest + _LONGEST_SLICE
        self._seconds = 0.0
        self._last_reading = monotonic()

    def __call__(self) -> float:
        now = monotonic()
        gap = now - self._last_reading
        self._last_reading = now
        self._seconds += gap if gap < self._longest else SLICE
        return self._seconds
