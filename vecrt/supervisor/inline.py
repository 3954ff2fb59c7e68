"""The worker that runs in the caller's own process."""

import contextlib
import functools
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

import numpy as np

from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.system.mailbox import Mailbox
from vecrt.worker import progress
from vecrt.worker.errors import CutOff
from vecrt.worker.requests import Assignment
from vecrt.worker.server import Server

_LOOK_SECONDS = 0.25


class InlineWorker:
    """It offers what `Signals` does for the other workers, and does its work during `collect`."""

    may_use_alarm = False  # Whether the process is vecrt's own, so that a `close` that hangs can be cut off.

    def __init__(
        self, assignment: Assignment, open_board: Callable[[Plan], Board], mailboxes: Sequence[Mailbox]
    ) -> None:
        status = progress.Progress(np.zeros(progress.size_for(len(assignment.span)), np.uint8))
        self._cells, self._span = status.cells, assignment.span
        self._server = Server(assignment, open_board, status, mailboxes)
        self._orders: dict[int, int] = {}  # Their words, by lane.
        self._unanswered: set[int] = set()
        self._answers: dict[int, int] = {}
        self._is_woken = False

    @property
    def is_busy(self) -> bool:
        return bool(self._orders or self._unanswered)

    def ring(self, lane: int, word: int) -> None:
        self._orders[lane] = word

    def collect(self, timeout: float) -> dict[int, int]:
        """Carry out an order, and return the words of the replies by lane. Only async envs may give none."""
        surroundings = self._server.group.surroundings
        try:
            answers = self._work(timeout)
            surroundings.enter_to_step(surroundings.host)
        except BaseException:  # Not `finally`, since Ctrl-C may also come during the switch above.
            surroundings.enter_to_step(surroundings.host)
            raise
        return answers

    def _work(self, timeout: float) -> dict[int, int]:
        executor = self._server.group.executor
        if executor is None:
            lane = next(iter(self._orders))
            return {lane: self._server.handle(lane, self._orders.pop(lane))}
        for lane in list(self._orders):
            self._unanswered.add(lane)
            self._server.receive(lane, self._orders.pop(lane), functools.partial(self._answer, lane))
        executor.wait_until(lambda: self._answers or self._is_woken, timeout)
        answers, self._answers, self._is_woken = self._answers, {}, False
        self._unanswered -= answers.keys()
        return answers

    def _answer(self, lane: int, word: int) -> None:
        self._answers[lane] = word
        self._wake_executor()

    def wake(self) -> None:
        self._is_woken = True
        self._wake_executor()

    def _wake_executor(self) -> None:
        if self._server.group.executor is not None:
            self._server.group.executor.wake()

    def forget_orders(self) -> None:
        self._orders.clear()
        self._unanswered.clear()
        self._answers.clear()

    def close(self, grace: float) -> None:
        can_cut = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        if not (grace and self.may_use_alarm and can_cut):
            self._server.close()
            return
        with self._cutting_off_after(grace):
            self._server.close(is_watched=True)

    @contextlib.contextmanager
    def _cutting_off_after(self, grace: float) -> Iterator[None]:
        began: dict[int, float] = {}  # By the place of each env that has been seen closing.

        def look(*_: object) -> None:
            place = self._cells[progress.INDEX]
            if self._cells[progress.PHASE] != progress.CLOSE:
                return
            if monotonic() - began.setdefault(place, monotonic()) >= grace:
                began[place] = math.inf
                text = "the `close` of env %d took more than %.2g s, so it was cut off"
                logging.getLogger("vecrt").warning(text, self._span[place], grace)
                raise CutOff

        handler = signal.signal(signal.SIGALRM, look)
        timer = signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS, _LOOK_SECONDS)
        try:
            with contextlib.suppress(CutOff):
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
