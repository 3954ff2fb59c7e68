"""A recurrent network's state for each row of a batch."""

from typing import Any

import numpy as np

from vecrt.learning.agents.actions import Outputs
from vecrt.learning.architecture import Architecture, Inputs


class Memory:
    """Carries the states from one batch to the next, and starts them anew with each episode."""

    def __init__(self, initial: np.ndarray) -> None:
        self.initial = initial
        self._states = np.zeros((0, *initial.shape), initial.dtype)

    def predict(self, network: Architecture, observations: Any, starts: Any) -> tuple[np.ndarray, Outputs]:
        """Returns the states that the rows began with, and the outputs."""
        if starts is None:
            raise ValueError(
                "this agent has memory, so it needs `starts`: true for each row that begins an episode"
            )
        starts = np.asarray(starts, np.bool_)
        states = np.tile(self.initial, (len(starts), 1))
        if not starts.all():
            if len(self._states) != len(starts):
                raise ValueError("`starts` must be all true for the first batch, and when its size changes")
            states[~starts] = self._states[~starts]
        outputs = network.predict(Inputs(observations, states))
        self._states = outputs["states"]
        return states, outputs
