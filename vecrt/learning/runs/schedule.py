"""How far a run has come, also after it was resumed with another number of steps."""

from typing import NamedTuple

import numpy as np

from vecrt.learning.agents.agent import State

_RAMP = 0.1  # Of the steps that are left.


class Schedule(NamedTuple):
    """It ends at `total` steps, and stood at `first_progress` and `first_share` after `first_step`."""

    total: float
    first_step: float = 0.0
    first_progress: float = 0.0
    first_share: float = 1.0

    @classmethod
    def of(cls, state: State, total: int) -> "Schedule":
        """A checkpoint of format 1 or 2 has none, and goes by the run's `total`."""
        stored = {name: float(value) for name, value in state.get("schedule", {}).items()}
        return cls(**stored) if stored else cls(total)

    def to_state(self) -> State:
        return {"schedule": {name: np.asarray(value, np.float64) for name, value in self._asdict().items()}}

    def with_total(self, total: int, steps: int, steps_before: int) -> "Schedule":
        """Go on after `steps`, at the rate of the update that began at `steps_before`."""
        if total == self.total:
            return self
        return Schedule(total, steps, self.progress(steps), self.rate_share(steps_before))

    def _part_done(self, steps: int) -> float:
        return float(np.clip((steps - self.first_step) / max(1.0, self.total - self.first_step), 0, 1))

    def progress(self, steps: int) -> float:
        return self.first_progress + (1 - self.first_progress) * self._part_done(steps)

    def rate_share(self, steps: int) -> float:
        """Added steps would teach nothing at a rate of zero, so it climbs to the line of the longer run."""
        climbing = min(self.first_share + self._part_done(steps) / _RAMP, 1 - steps / self.total)
        return max(climbing, self.first_share * (1 - self._part_done(steps)))
