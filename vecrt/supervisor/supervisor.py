"""The workers of one vector env or pool: it hands out orders, waits for replies and replaces what is lost."""

import os
import warnings
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from vecrt.batching import pickling
from vecrt.board.protocol import FAILED, MOSTLY_WAITS, Order, Reply, request
from vecrt.supervisor import restarts
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.clock import SLICE, RunningClock
from vecrt.supervisor.options import Options
from vecrt.supervisor.planning import make_plan
from vecrt.supervisor.process import CLOSE_SECONDS
from vecrt.supervisor.recycling import Recycler
from vecrt.worker import progress
from vecrt.worker.errors import WorkerError, name_envs
from vecrt.worker.server import Description

_NOTHING = request("set_options", [], [])
_Fault = tuple[BaseException, str | None]  # An error, and the reason why it is fatal if it is.


@dataclass
class _Worker:
    steps: float = 0
    has_results: bool = False
    unbuilt: set[int] = field(default_factory=set)  # The envs that it is rebuilding.
    journal: bytes = b""


class Supervisor:
    """`submit` orders, then `wait` for some or all.

    An order is retried on rebuilt envs while the budget lasts.

    Each of the user's calls lies between `begin` and `end`. From its first change until `end` the state is in
    doubt, so an exception at any instruction, such as Ctrl-C, is noticed by the next `begin`. That takes the
    truth from the backend, and asks for a reset.

    Attributes:
        activity: What the pending orders are for, as given to `submit`, until their replies are handed over.
        is_in_doubt: Set by `submit` and `wait`, and by a caller before it changes state of its own.
        needs_reset: Why no env can step until all are reset.
    """

    def __init__(self, backend: Backend, options: Options, name: str) -> None:
        self.backend, self.spans = backend, backend.spans
        self.board: Any = None
        self.histories = [restarts.History(env) for env in range(self.spans[-1].stop)]
        self.activity: str | None = None
        self.needs_reset: str | None = None
        self.is_closed = False
        self.submissions = 0
        self._options, self._name, self._owner = options, name, os.getpid()
        self._workers = [_Worker() for _ in self.spans]
        self._pending: dict[int, Order] = {}
        self._queue: deque[int] = deque()  # Pending, and held back by `max_concurrency`.
        self._replies: dict[int, Any] = {}
        self.is_in_doubt = False
        self._broken: str | None = None
        self._advice: str | None = None
        self._has_advised = False
        self._recycler: Recycler | None = None
        limit = options.max_concurrency
        self._limit = limit if limit and limit < len(self.spans) else None
        self._replaces = options.replaces or backend.is_remote
        self._is_plain = self._limit is None and not options.recycles

    def start(self, slots: int, any_bounds: bool) -> tuple[list[Description], dict[str, Any], str | None]:
        """Build the envs, in parallel, and lay out the board. Also returns the metadata and render mode."""
        for worker in range(len(self.spans)):
            self.backend.start(worker)
        built = self._ask_all(request("build", self._options.agents, self._options.autoreset_mode))
        shares, metadata, render_modes = zip(*map(pickling.loads, built))
        found = [description for share in shares for description in share]
        self.board = self.backend.open_board(make_plan(found, self._options, slots, any_bounds))
        self._ask_all(request("attach", self.board.plan))
        if self._options.recycles:
            self._recycler = Recycler(self.backend, self._options)
        self.started = monotonic()
        self.end()
        return found, metadata[0], render_modes[0]

    def _ask_all(self, order: Order) -> list[Any]:
        self.submit(dict.fromkeys(range(len(self.spans)), order))
        return [reply for _, reply in sorted((self.wait() or {}).items())]

    def begin(self) -> bool:
        """Returns whether the envs can step at once."""
        if self._broken:
            self.check_open()
            raise WorkerError(f"this cannot go on, because {self._broken}; close it and build a new one")
        if self.is_in_doubt:
            self.needs_reset = "a call was interrupted"
            self.activity, self._replies = None, {}
            self._queue.clear()
            self._pending = dict.fromkeys(self.backend.owing(), _NOTHING)
            for worker, state in enumerate(self._workers):
                state.has_results, state.journal = False, b""
                if state.unbuilt:
                    self._pending[worker] = _NOTHING
                    self.backend.send({worker: self._replace(worker, self.spans[worker], whole=True)})
            self.is_in_doubt = False
        return not (self.activity or self.needs_reset or self._pending)

    def end(self) -> None:
        self.is_in_doubt = False
        if self.is_closed or self._advice:
            self.check_open()
            advice, self._advice = self._advice, None
            warnings.warn(advice or "", stacklevel=4)  # Last, since a filter may turn it into an exception.

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{self._name}`, after a call to `close()`.")

    def demand_reset(self, cause: str) -> None:
        self.needs_reset = cause

    @property
    def is_sound(self) -> bool:
        return not self._broken and not self.is_in_doubt

    def is_busy(self, worker: int) -> bool:
        return worker in self._pending

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, orders: dict[int, Order], activity: str | None = None, resets: bool = False) -> None:
        """Send orders to workers that have none. `resets` says that they reset every env."""
        self.is_in_doubt, self.activity = True, activity
        self.submissions += 1
        self._pending.update(orders)
        if resets:
            self.needs_reset = None
        if self._is_plain:
            self.backend.send(orders)
        else:
            self._queue.extend(orders)
            self._dispatch()

    def _dispatch(self) -> None:
        orders = {}
        while self._queue:
            order = self._pending[worker := self._queue[0]]
            if self._limit and order.observes and len(self._pending) - len(self._queue) >= self._limit:
                break
            self._queue.popleft()
            if self._recycler and order.steps and self._recycler.due(worker, order.steps):
                order = self._replace(worker, self.spans[worker], whole=True)
            orders[worker] = order
        self.backend.send(orders)

    def wait(self, every: bool = True, timeout: float | None = None) -> dict[int, Any] | None:
        """Wait for `every` pending order or for one, and hand over the replies' messages by worker.

        If `timeout` seconds pass first, it returns None and keeps what has come.
        """
        self.is_in_doubt = True
        pending, replies = self._pending, self._replies
        clock = None if timeout is None else RunningClock()
        patience = SLICE if timeout is None else min(timeout, SLICE)
        while pending:
            fault = None
            for worker, reply in self.backend.wait(every and not self._queue, patience).items():
                if type(reply) is Reply:
                    if reply.loss or reply.flags & FAILED:
                        fault = self._worse(fault, self._recover(worker, reply))
                        continue
                    if reply.flags & MOSTLY_WAITS:
                        self._advise(worker)
                    reply = reply.message
                order, replies[worker] = pending.pop(worker), reply
                if self._replaces or order.message:
                    self._note(worker, order, reply)
            if fault:
                if not fault[1]:
                    self._dispatch()
                self._broken, self.activity, self.is_in_doubt = self._broken or fault[1], None, False
                raise fault[0]
            if self._queue:
                self._dispatch()
            if not pending or (replies and not every):
                break
            self.check_open()
            if clock and timeout is not None and (patience := min(SLICE, timeout - clock())) <= 0:
                return None
        self.activity, self._replies = None, {}
        return replies

    @staticmethod
    def _worse(first: _Fault | None, second: _Fault | None) -> _Fault | None:
        return (first[0], first[1] or second[1]) if first and second else first or second

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for orders whose results nobody wants any more, and drop those. Returns False on a timeout."""
        while self._pending or self._replies:
            try:
                if self.wait(timeout=timeout) is None:
                    self.is_in_doubt = False
                    return False
            except Exception:
                if self._broken or self.is_in_doubt:
                    raise
        self.activity, self.is_in_doubt = None, False
        return True

    def _note(self, worker: int, order: Order, message: Any) -> None:
        state = self._workers[worker]
        state.steps += order.steps
        state.journal = b""
        state.unbuilt.clear()
        if order.observes:
            state.has_results = True
            if self.board.codecs and self._replaces:
                message, row, edges = bytes(message), 0, self.board.plan.edges
                for env in self.spans[worker]:
                    if self.board.tasks[env]:
                        self.histories[env].ragged = message, row
                        row += edges[env + 1] - edges[env]

    def _recover(self, worker: int, reply: Reply) -> _Fault | None:
        """Restart what was lost, or return its error."""
        self.check_open()
        order, state, envs = self._pending[worker], self._workers[worker], self.spans[worker]
        error: BaseException
        if reply.loss:
            error, cause, fatal, restartable = reply.loss, str(reply.loss), True, True
            state.journal = reply.message or state.journal
        else:
            failure = pickling.loads(reply.message)
            error, cause = failure.exception(), f"{failure.summary} ({failure.where})\n{failure.trace}"
            envs = envs if failure.env is None else range(failure.env, failure.env + 1)
            fatal = failure.phase == progress.BUILD or (
                failure.phase == progress.START and self._is_rebuilding(worker)
            )
            # A step that came before any reset is the caller's fault, and one that was given up needs no
            # retry.
            is_wanted = order.observes and (state.has_results or not order.steps)
            restartable = fatal or (is_wanted and failure.phase in (progress.STEP, progress.RESET))
        if restartable and not state.has_results and self.backend.retry_clean(worker, error):
            self.backend.send({worker: self._replace(worker, self.spans[worker], whole=True, is_first=True)})
            return None
        if restartable and self.board is not None:
            # An env that hangs while it is closed for its restart has paid already.
            paid = state.unbuilt if reply.was_closing else envs if reply.is_planned else ()
            lost = [self.histories[env] for env in envs if env not in paid]
            delay = restarts.charge(lost, self._options.max_restarts, state.steps, cause, error)
            if delay is not None:
                self.backend.send({worker: self._replace(worker, envs, bool(reply.loss), delay)})
                return None
        del self._pending[worker]
        state.journal = b""
        state.unbuilt.clear()
        reason = cause.partition("\n")[0]
        if order.observes:
            self.needs_reset, state.has_results = reason, False
        return error, reason if fatal else None

    def _is_rebuilding(self, worker: int) -> bool:
        return self.board is None or bool(self._workers[worker].unbuilt)

    def _replace(
        self, worker: int, envs: range, whole: bool, delay: float = 0, is_first: bool = False
    ) -> Order:
        """Return the order that rebuilds `envs` and then does the pending one."""
        order, state, board = self._pending[worker], self._workers[worker], self.board
        state.unbuilt.update(envs)
        if whole:
            self.backend.start(worker)
        if board is None:
            return order
        replacements = {}
        for env in envs:
            slots = board.previous if order.observes and board.tasks[env] else board.slots
            replacements[env] = self.histories[env].replacement(
                board, slots[env] if state.has_results else None
            )
        rebuild = request("rebuild", board.plan, replacements, delay, state.journal, order.message, is_first)
        return order._replace(message=rebuild.message)

    def _advise(self, worker: int) -> None:
        if not self._has_advised and (len(self.spans) > 1 or self.backend.processes()):
            self._has_advised = True
            self._advice = (
                f"{name_envs(self.spans[worker])} share a worker and mostly wait, so they wait in turn: "
                f"raise {self.backend.scale_option}, up to one for each env"
            )

    def close(self, grace: float = CLOSE_SECONDS, finish: bool = False) -> None:
        """End the workers.

        With `finish`, pending orders get half the time first. A forked child ends nothing.
        """
        was_sound, deadline = self.is_sound, monotonic() + grace
        self.is_closed, self._broken, self.board = True, "it is closed", None
        if os.getpid() != self._owner:
            return
        try:
            owing = self._pending.keys() - self._queue if finish and was_sound else set()
            while owing and monotonic() < deadline - grace / 2:
                owing -= self.backend.wait(True, SLICE).keys()
        finally:
            self._replies = {}
            self.backend.close(max(0.0, deadline - monotonic()))
