"""The worker that runs in the caller's own process."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from vecrt.board.board import Board, Plan
from vecrt.system.mailbox import Mailbox
from vecrt.worker import progress
from vecrt.worker.requests import Assignment
from vecrt.worker.server import Server


class InlineWorker:
    """It offers what `Signals` does for the other workers, and does its work during `collect`."""

    def __init__(
        self, assignment: Assignment, open_board: Callable[[Plan], Board], mailboxes: Sequence[Mailbox]
    ) -> None:
        status = progress.Progress(np.zeros(progress.size_for(len(assignment.span)), np.uint8))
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
        group = self._server.group
        try:
            if group.executor is None:
                lane = next(iter(self._orders))
                return {lane: self._server.handle(lane, self._orders.pop(lane))}
            for lane in list(self._orders):
                self._unanswered.add(lane)
                self._server.receive(lane, self._orders.pop(lane), functools.partial(self._answer, lane))
            group.executor.wait_until(lambda: self._answers or self._is_woken, timeout)
        finally:
            group.surroundings.enter_to_step(group.surroundings.host)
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

    def close(self) -> None:
        self._server.close()
