"""What a worker is doing, kept where the caller can read it after a crash or during a hang."""

import io
import pickle
from typing import Any

import numpy as np

from vecrt.batching import pickling
from vecrt.system.mailbox import Mailbox

# The cells: the phase, the env's place in its group, a count of steps within one order, the size of the
# journal, whether the caller wants the worker to leave, and the resident bytes that it started with.
PHASE, INDEX, TICKS, JOURNAL, LEAVE, INHERITED = range(6)
SIZE = 8 * 6

# `step_timeout` covers the phases after IDLE. In RETRY a new env is reset with arguments that have failed.
START, BUILD, CALL, POLICY, IDLE, CLOSE, STEP, RESET, RETRY, OBSERVE = range(10)
NAMES = (
    "start-up,its constructor,a call,the policy,between calls,close,step,reset,reset,its observation".split(
        ","
    )
)


class Progress:
    """The shared cells, and the journal: results of the present order that must outlive the worker.

    The journal lies in the mailbox, which is free between an order and its reply.
    """

    def __init__(self, page: np.ndarray | None = None, mailbox: Mailbox | None = None) -> None:
        self.page = np.zeros(SIZE, np.uint8) if page is None else page
        self.cells = self.page.data.cast("q")
        self.entries: list[bytes] = []
        self._mailbox = mailbox

    def mark(self, phase: int, index: int) -> None:
        self.cells[PHASE] = phase
        self.cells[INDEX] = index

    def note(self, entry: Any) -> None:
        self.entries.append(pickling.dumps_reply(entry))
        if self._mailbox:
            self.cells[JOURNAL] = self._mailbox.write(self.entries[-1:], self.cells[JOURNAL])

    def take_over(self, journal: bytes) -> None:
        """Go on with this worker's journal, or if it has none with that of the one that it replaces."""
        self.entries = self.entries or [journal]
        if self._mailbox:
            self.cells[JOURNAL] = self._mailbox.write(self.entries)

    def read(self) -> list[Any]:
        text, entries = b"".join(self.entries), []
        file = io.BytesIO(text)
        while file.tell() < len(text):
            entries.append(pickle.load(file))
        return entries
