"""What a worker is doing, kept where the caller can read it after a crash or during a hang."""

import numpy as np

# The cells of a worker.
PHASE = 0
INDEX = 1  # The place of the env in its group.
TICKS = 2  # Counts the steps within one order.
JOURNAL = 3  # The size of the journal.
LANE = 4  # The lane that has the journal.
LEAVE = 5  # The caller wants the worker to leave.
INHERITED = 6  # The resident bytes that it started with.
CUT = 7  # One more than the place of an env whose `close` the caller wants cut off.
EXECUTOR = 8  # 0, ON_THREADS or ON_LOOP.
ACTIVE = 9  # One more than the place of the env that has the event loop, or 0.
_WORKER_CELLS = 16

ON_THREADS, ON_LOOP = 1, 2

# With an executor, each env has cells of its own after those: PHASE, INDEX, TICKS and the id of its thread.
THREAD = 3
_ENV_CELLS = 4

CLOSE_SECONDS = 4.0  # For each env's `close`, and for each of the phases after those.

# `step_timeout` covers the phases after IDLE. In RETRY a new env is reset with arguments that have failed.
# In THREADS the envs are closed, and the worker waits for the threads that they left.
# In EXIT it runs their exit handlers.
START, BUILD, CALL, POLICY, IDLE, CLOSE, STEP, RESET, RETRY, OBSERVE, THREADS, EXIT = range(12)
IN_EPISODE = (STEP, RESET, RETRY)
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


def size_for(envs: int) -> int:
    """The bytes of a worker's `Progress`."""
    return 8 * (_WORKER_CELLS + _ENV_CELLS * envs)


class Progress:
    """The cells in `page`, which is an array of bytes."""

    def __init__(self, page: np.ndarray) -> None:
        self.page = page
        self.cells = page.data.cast("q")

    def of_env(self, index: int) -> "Progress":
        return Progress(self.page[size_for(index) : size_for(index + 1)])

    def env_table(self) -> np.ndarray:
        """A view with one row of cells for each env."""
        return self.page[size_for(0) :].view(np.int64).reshape(-1, _ENV_CELLS)

    def mark(self, phase: int, index: int) -> None:
        self.cells[PHASE] = phase
        self.cells[INDEX] = index

    def publish_journal(self, lane: int, size: int) -> None:
        self.cells[LANE] = lane
        self.cells[JOURNAL] = size
