"""What vecrt itself knows about each row of a result, as the bits of one byte.

They travel in a column of their own, so no info of an env can be mistaken for them. The usual step, in
mid-episode, has none of them.
"""

import numpy as np

FRESH = 1  # The next action that this row takes is the first of an episode.
IDLE = 2  # The row's next action is dropped: it waits for a reset, or its agent is absent.
VOID = 4  # This result is no transition: it is a reset, a pause, a loss or an absent agent's.
RESET = 8  # The env has just been reset.
OVER = 16  # The env's episode has just ended, for all of its rows.
LOST = 32  # The episode was lost with its env.
RESTARTED = 128  # The env was rebuilt since its last result.

# What is still true of a row when its observation is handed out a second time.
LASTING = FRESH | IDLE


def has(events: np.ndarray, bits: int) -> np.ndarray:
    """For each row, whether it has any of `bits`."""
    return (events & bits).astype(np.bool_)


def starts(events: np.ndarray) -> np.ndarray:
    """For each row, whether its observation is the first of an episode."""
    return events & LASTING == FRESH


def active(events: np.ndarray) -> np.ndarray:
    """For each row, whether its next action will be used."""
    return events & IDLE == 0


def any_restarted(events: np.ndarray) -> bool:
    # RESTARTED is the one bit that ASCII lacks. This is ten times as fast as NumPy's way, in every step.
    return not events.tobytes().isascii()


def after_step(before: np.ndarray, ended: np.ndarray, idle: np.ndarray) -> np.ndarray:
    """The events of a step of rows that begin and end their episodes each by itself.

    `before` has the events of their last result.
    """
    was_idle = has(before, IDLE)
    fresh = ended | (was_idle & has(before, FRESH))
    # Multiplying a mask by a bit sets that bit in the marked rows, in one NumPy operation.
    return fresh * np.uint8(FRESH) | idle * np.uint8(IDLE) | was_idle * np.uint8(VOID)
