"""What a worker is doing, kept where the caller can read it after a crash or during a hang."""

import numpy as np

# The cells: the phase, the env's place in its group, a count of steps within one order, the size of the
# journal and the lane that has it, whether the caller wants the worker to leave, the resident bytes that it
# started with, and one more than the place of an env whose `close` the caller wants cut off.
PHASE, INDEX, TICKS, JOURNAL, LANE, LEAVE, INHERITED, CUT = range(8)
SIZE = 8 * 8

CLOSE_SECONDS = 4.0  # For each env's `close`, and for each of the phases after those.

# `step_timeout` covers the phases after IDLE. In RETRY a new env is reset with arguments that have failed.
# In THREADS the envs are closed, and the worker waits for the threads that they left.
# In EXIT it runs their exit handlers.
START, BUILD, CALL, POLICY, IDLE, CLOSE, STEP, RESET, RETRY, OBSERVE, THREADS, EXIT = range(12)
CLOSING = (CLOSE, THREADS, EXIT)
NAMES = {
    START: "start-up",
    BUILD: "its constructor",
    CALL: "a call",
    POLICY: "the policy",
    IDLE: "between calls",
    CLOSE: "close",
    STEP: "step",
    RESET: "reset",
    RETRY: "reset",
    OBSERVE: "its observation",
    THREADS: "close",
    EXIT: "close",
}


class Progress:
    """The shared cells."""

    def __init__(self, page: np.ndarray | None = None) -> None:
        self.page = np.zeros(SIZE, np.uint8) if page is None else page
        self.cells = self.page.data.cast("q")

    def mark(self, phase: int, index: int) -> None:
        self.cells[PHASE] = phase
        self.cells[INDEX] = index

    def publish_journal(self, lane: int, size: int) -> None:
        self.cells[LANE] = lane
        self.cells[JOURNAL] = size
