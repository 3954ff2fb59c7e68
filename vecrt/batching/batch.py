"""The results of some rows, on their way from the envs to the user or to a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# A slice has a start and a stop, and may have a step. An array has one row number for each row.
RowIndex = slice | np.ndarray
StepResult = tuple[Any, Any, Any, Any, Any]


@dataclass(slots=True)
class Batch:
    """One result for each of `rows`.

    Attributes:
        events: See `vecrt.batching.events`.
        infos: The envs' own, with nothing of vecrt's in them.
        agent_flags: For multi-agent envs: who is alive, and with agents="dict" each one's terminated and
            truncated.
        reset_infos: Those of a reset that followed the step as a call of its own.
    """

    rows: RowIndex
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    events: np.ndarray
    infos: Any
    agent_flags: Sequence[np.ndarray] = ()
    reset_infos: Any = None


def row_numbers(rows: RowIndex) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else rows
