"""How far a run has come, also after it was resumed with another number of steps."""

from typing import NamedTuple

import numpy as np

from vecrt.learning.agents.agent import State

_RAMP = 0.1  # Of the steps that are left.


class Schedule(NamedTuple):
    """The run ends at `total` steps. At `first_step` it had `first_progress` and the rate `first_share`."""

    total: float
    first_step: float = 0.0
    first_progress: float = 0.0
    first_share: float = 1.0

    @classmethod
    def of(cls, state: State, total: int) -> "Schedule":
        """Read a checkpoint's schedule. Formats 1 and 2 stored none, and go by the run's `total`."""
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
        """The share of the first learning rate to use after `steps`.

        It falls in a line to zero. Steps that a resume adds would teach nothing at a rate of zero, so there
        the share first climbs to the line of the longer run.
        """
        climbing = min(self.first_share + self._part_done(steps) / _RAMP, 1 - steps / self.total)
        return max(climbing, self.first_share * (1 - self._part_done(steps)))
