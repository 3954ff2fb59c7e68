"""Taking a worker's orders and answering them, wherever the worker lives."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from vecrt.batching import pickling
from vecrt.board.board import Board
from vecrt.board.journal import Journal
from vecrt.board.plan import Plan
from vecrt.board.protocol import FAILED, LANES, LEAVE, MOSTLY_WAITS, SIZE_SHIFT
from vecrt.system import native
from vecrt.system.mailbox import Mailbox, PrivateMailbox
from vecrt.system.signals import Signals
from vecrt.worker import progress
from vecrt.worker.env_lanes import Answer, EnvLaneServer
from vecrt.worker.errors import Failure
from vecrt.worker.executors.base import Executor
from vecrt.worker.lane import Lane, Work
from vecrt.worker.probe import WaitProbe
from vecrt.worker.progress import INDEX, PHASE, Progress
from vecrt.worker.requests import Assignment, Requests

_HALF_BIT = 1  # The lowest bit of an order's word. The bits above it are the size of the order's message.


def _decode(word: int) -> tuple[int, bool]:
    """The size of an order's message, and whether the order is a half, which covers only its lane's envs."""
    return word >> 1, word & _HALF_BIT != 0


class Server:
    """One worker. `mailboxes` has one for each of its two lanes."""

    def __init__(
        self,
        assignment: Assignment,
        open_board: Callable[[Plan], Board],
        status: Progress,
        mailboxes: Sequence[Mailbox],
    ) -> None:
        span = self._span = assignment.span
        self._requests = Requests(assignment, open_board, status)
        self.group = self._requests.group
        self._cells = status.cells
        self._mailboxes = mailboxes
        everyone = range(len(span))
        # By lane, and by whether the order is a half.
        self._places = [
            (everyone, everyone[(number - span.start) % LANES :: LANES]) for number in range(LANES)
        ]
        self._lanes = [
            Lane(everyone, Journal(mailbox, functools.partial(status.publish_journal, number)), status)
            for number, mailbox in enumerate(mailboxes)
        ]
        # The same, for an order with no message. Making one takes a microsecond.
        self._usual_work = [self._plan_usual_work(number) for number in range(LANES)]
        self._env_lanes: dict[int, Lane] = {}
        self._env_lane_server: EnvLaneServer | None = None
        self._probe = WaitProbe() if len(span) > 1 and native.sleeps() is not None else None

    def _plan_usual_work(self, number: int) -> list[Work]:
        return [Work(self._lanes[number], places, {}, places) for places in self._places[number]]

    def serve(self, signals: Signals, worker: int, home: int) -> None:
        """Answer orders until one says to leave."""
        take, answer, group = signals.take, signals.answer, self.group
        while group.executor is None:
            lane, word = take(worker, home)
            if word == LEAVE:
                return
            answer(lane, self.handle(lane, word))
        self._serve_beside(group.executor, signals, worker)

    def _serve_beside(self, executor: Executor, signals: Signals, worker: int) -> None:
        """The main thread must be free for the executor, so another one listens for orders."""
        orders: deque[tuple[int, int]] = deque()

        def listen() -> None:
            word = 0
            while word != LEAVE:
                lane, word = signals.take(worker, -1)
                orders.append((lane, word))
                executor.wake()

        threading.Thread(target=listen, name="vecrt-orders", daemon=True).start()
        while True:
            executor.wait_until(lambda: orders)
            lane, word = orders.popleft()
            if word == LEAVE:
                return
            self.receive(lane, word, functools.partial(signals.answer, lane))

    def receive(self, number: int, word: int, answer: Answer) -> None:
        """Take any order of a worker that has an executor. The answer may come later."""
        if self._env_lane_server is None:
            assert self.group.executor is not None
            self._env_lane_server = EnvLaneServer(
                self._span, self.group.executor, self._mailboxes, self._handle_env_lane
            )
            self._probe = None
        message_size, is_half = _decode(word)
        if not is_half:
            self._env_lane_server.settle()
            answer(self.handle(number, word))
        elif number % LANES == 0:
            self._env_lane_server.take_orders(message_size, answer)
        else:
            self._env_lane_server.fetch(answer)

    def handle(self, number: int, word: int) -> int:
        """Carry out the order of a lane, and return the word of its reply.

        An order with no message says to do the tasks on the board.
        """
        number %= LANES
        lane = self._lanes[number]
        flags = 0
        has_message = word > _HALF_BIT
        try:
            if has_message or self._probe:
                message_size, is_half = _decode(word)
                flags, parts = self._handle_any(number, message_size, is_half)
            else:
                # With no message the word is just `is_half`, so the usual step saves the call to decode it.
                parts = self.group.run(self._usual_work[number][word])
        except Exception as error:
            flags, parts = FAILED, [self._report(lane, error)]
            if not has_message:
                lane.unfinished = functools.partial(self.group.run, self._usual_work[number][word])
                self._usual_work[number] = self._plan_usual_work(number)
        self._cells[PHASE] = progress.IDLE  # Not after a `SystemExit`, whose report needs the phase.
        start = lane.journal.finish() if lane.journal.size else 0
        if not parts:
            return flags
        reply_size = self._mailboxes[number].write(parts, start)
        return flags | (reply_size << SIZE_SHIFT)

    def _handle_any(self, number: int, message_size: int, is_half: bool) -> tuple[int, list[Any]]:
        """Returns the reply's flags and message."""
        lane, probe = self._lanes[number], self._probe
        lane.places = self._places[number][is_half]
        lane.is_step = message_size == 0
        if probe:
            probe.start()
        if message_size:
            message = self._mailboxes[number].read(message_size)
            parts = self._requests.carry_out(lane, message)
        else:
            parts = self.group.run(self._usual_work[number][is_half])
        lane.unfinished = None
        if not probe or not lane.is_step:
            return 0, parts
        mostly_waits = probe.stop(is_half)
        if mostly_waits is None:  # The probe cannot tell yet.
            return 0, parts
        self._probe = None
        flags = MOSTLY_WAITS if mostly_waits else 0
        return flags, parts

    def _handle_env_lane(self, index: int, message: bytes) -> tuple[int, bytes]:
        """A job of the env at `index`. Returns the reply's flags and message."""
        lane = self._env_lanes.get(index) or self._add_env_lane(index)
        try:
            reply = b"".join(self._requests.carry_out(lane, message))
        except Exception as error:
            return FAILED, self._report(lane, error)
        lane.unfinished = None
        return 0, reply

    def _add_env_lane(self, index: int) -> Lane:
        assert self.group.executor is not None
        journal = Journal(PrivateMailbox(), publish=lambda size: None)
        lane = Lane(range(index, index + 1), journal, self.group.executor.marks[index], is_single=True)
        self._env_lanes[index] = lane
        return lane

    def _report(self, lane: Lane, error: Exception) -> bytes:
        """The message of a reply that says FAILED."""
        phase = lane.progress.cells[PHASE]
        is_in_env = phase not in (progress.START, progress.IDLE, progress.POLICY)
        env = self._span[lane.progress.cells[INDEX]] if is_in_env or lane.is_single else None
        call = lane.call if phase == progress.CALL else progress.NAMES[phase]
        lane.journal.set_aside()
        return pickling.dumps_reply(Failure.capture(error, env, phase, call))

    def close(self, is_watched: bool = False) -> None:
        for lane in [*self._lanes, *self._env_lanes.values()]:
            lane.unfinished = None
        self.group.close(is_watched)
