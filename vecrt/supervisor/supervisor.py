"""The workers of one vector env or pool: it hands out orders, waits for replies and replaces what is lost."""

import os
import warnings
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, Protocol

from gymnasium.error import ClosedEnvironmentError

from vecrt.batching import pickling
from vecrt.board import journal
from vecrt.board.protocol import (
    ABANDON,
    FAILED,
    LANES,
    MOSTLY_WAITS,
    Order,
    Reply,
    covered,
    lanes_of,
    other_lane,
    request,
)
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
    journal: bytes = b""


class _Failure(NamedTuple):
    error: BaseException
    cause: str
    lost: range  # The envs that a restart has to rebuild.
    culprit: int | None  # The env whose step or reset was under way.
    is_fatal: bool  # Without a restart, nothing can go on.
    is_restartable: bool

    @property
    def suspects(self) -> range:
        return self.lost if self.culprit is None else range(self.culprit, self.culprit + 1)


class Referee(Protocol):
    """Has a say in restarts while episodes are being scored."""

    forgives: bool  # An env that fails in a step or a reset gives that task up, and spends no budget.

    def is_playing(self, envs: range) -> bool:
        """Whether replacing these envs now would cut an episode short."""

    def report(self, envs: range, error: BaseException) -> None:
        """One of `envs` has failed, and `error` is about to be raised."""

    def forgive(self, env: int, error: BaseException) -> None:
        """An env has failed, and gives its task up."""


class Supervisor:
    """`submit` orders by lane, then `wait` for some or all.

    An order is retried on rebuilt envs while the budget lasts.

    Each of the user's calls lies between `begin` and `end`. From its first change until `end` the state is in
    doubt, so an exception at any instruction, such as Ctrl-C, is noticed by the next `begin`. That takes the
    truth from the backend, and asks for a reset.

    Attributes:
        activity: What the pending orders are for, as given to `submit`, until their replies are handed over.
        is_in_doubt: Set by `submit` and `wait`, and by the dispatcher before it changes state of its own.
        usual_orders: Those that tell every worker to do all its tasks on the board.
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
        self.usual_orders = dict.fromkeys(range(0, LANES * len(self.spans), LANES), Order())
        self._options, self._name, self._owner = options, name, os.getpid()
        self._workers = [_Worker() for _ in self.spans]
        self._pending: dict[int, Order] = {}
        self._queue: deque[int] = deque()  # The lanes whose pending orders are held back.
        self._replacing: set[int] = (
            set()
        )  # Workers that take one order at a time, until a new one has answered.
        self._unbuilt: dict[int, set[int]] = {}  # By lane, the envs that its order is rebuilding.
        self._referee: Referee | None = None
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
        self.submit(dict.fromkeys(self.usual_orders, order))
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
                if self._unbuilt_of(worker):
                    first, second = lanes_of(worker)
                    self._pending[first] = _NOTHING
                    self._pending.pop(second, None)
                    self.backend.send({first: self._replace(first, self.spans[worker], whole=True)})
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

    def give_up(self, submissions: int) -> None:
        """After an exception between the two halves of a call, which began at that count of submissions.

        Nobody will wait for the call's results.
        """
        if self.activity and self.submissions != submissions:
            self.is_in_doubt = True

    def demand_reset(self, cause: str) -> None:
        self.needs_reset = cause

    @property
    def is_sound(self) -> bool:
        return not self._broken and not self.is_in_doubt

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def set_referee(self, referee: Referee | None) -> None:
        """While no order is pending. After a referee is set, the first order must reset every env."""
        self._referee = referee
        forgives = referee is not None and referee.forgives
        self._replaces = self._options.replaces or self.backend.is_remote or forgives
        if forgives:
            for state in self._workers:
                state.has_results = False  # Their ragged values may not have been kept.

    def is_due(self, worker: int) -> bool:
        """Whether the worker waits to be recycled."""
        return self._recycler is not None and self._recycler.is_due(worker)

    def submit(self, orders: dict[int, Order], activity: str | None = None, resets: bool = False) -> None:
        """Send orders to lanes that have none. `resets` says that they reset every env."""
        self.is_in_doubt, self.activity = True, activity
        self.submissions += 1
        self._pending.update(orders)
        if resets:
            self.needs_reset = None
        if self._is_plain and not self._replacing and not self._queue:
            self.backend.send(orders)
        else:
            self._queue.extend(orders)
            self._dispatch()

    def _dispatch(self) -> None:
        """Send the orders that need not be held back any longer."""
        orders = {}
        for lane in list(self._queue):
            order, worker = self._pending[lane], lane // LANES
            recycles = self._recycles_before(worker, order)
            if (recycles or worker in self._replacing) and self._is_running(other_lane(lane)):
                continue
            if self._limit and order.observes and len(self._running_workers() - {worker}) >= self._limit:
                break
            self._queue.remove(lane)
            if self._recycler and recycles:
                self._recycler.start_anew(worker, order.steps)
                order = self._replace(lane, self.spans[worker], whole=True)
            elif self._recycler:
                self._recycler.count(worker, order.steps)
            orders[lane] = order
        self.backend.send(orders)

    def _recycles_before(self, worker: int, order: Order) -> bool:
        if self._recycler is None or not order.observes:
            return False
        if self._referee is None:
            return bool(order.steps) and self._recycler.is_due(worker)
        return self._recycler.is_due(worker) and not self._referee.is_playing(self.spans[worker])

    def _is_running(self, lane: int) -> bool:
        return lane in self._pending and lane not in self._queue

    def _running_workers(self) -> set[int]:
        return {lane // LANES for lane in self._pending.keys() - self._queue}

    def step_all(self) -> dict[int, Any] | None:
        """`submit` the `usual_orders`, and `wait` for them. It may return None if no reply has a message.

        Nearly always every worker answers at once and all is well. Then no order need ever be pending, which
        saves a tenth of a cheap step.
        """
        if not self._is_plain or self._replacing:
            self.submit(self.usual_orders)
            return self.wait()
        replies = self.backend.step_all(SLICE)
        if replies is not None:
            self._pending.update(self.usual_orders)
            return self.wait(received=replies)
        if self._replaces:
            for state in self._workers:
                state.steps += 1
                state.has_results = True
        return None

    def wait(
        self, every: bool = True, timeout: float | None = None, received: dict[int, Any] | None = None
    ) -> dict[int, Any] | None:
        """Wait for `every` pending order or for one, and hand over the replies' messages by lane.

        If `timeout` seconds pass first, it returns None and keeps what has come. `received` has replies that
        were already taken from the backend.
        """
        self.is_in_doubt = True
        pending, replies = self._pending, self._replies
        clock = None if timeout is None else RunningClock()
        patience = SLICE if timeout is None else min(timeout, SLICE)
        while pending:
            fault = None
            found, received = received or self.backend.wait(every and not self._queue, patience), None
            for lane, reply in found.items():
                if type(reply) is Reply:
                    if reply.loss or reply.flags & FAILED:
                        fault = self._worse(fault, self._recover(lane, reply))
                        continue
                    if reply.flags & MOSTLY_WAITS:
                        self._advise(lane // LANES)
                    reply = reply.message
                order, replies[lane] = pending.pop(lane), reply
                if self._replaces or order.message:
                    self._note(lane, order, reply)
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

    def _note(self, lane: int, order: Order, message: Any) -> None:
        worker = lane // LANES
        state = self._workers[worker]
        state.steps += order.steps
        state.journal = b""
        self._unbuilt.pop(lane, None)
        self._replacing.discard(worker)
        if order.observes:
            state.has_results = True
            if self.board.codecs and self._replaces:
                report = bytes(journal.split_reply(message)[1] if order.rolls else message)
                row, edges = 0, self.board.plan.edges
                for env in covered(self.spans[worker], lane, order.is_half):
                    if self.board.tasks[env]:
                        self.histories[env].ragged = report, row
                        row += edges[env + 1] - edges[env]

    def _recover(self, lane: int, reply: Reply) -> _Fault | None:
        """Restart what was lost, or return its error."""
        self.check_open()
        worker = lane // LANES
        if reply.loss and self._is_running(other_lane(lane)):
            # The other lane is about to hear of the loss too. Then this order goes to the replacement.
            self._replacing.add(worker)
            self._queue.append(lane)
            return None
        order, state = self._pending[lane], self._workers[worker]
        if reply.loss:
            state.journal = reply.message or state.journal
            span = self.spans[worker]
            failure = _Failure(
                reply.loss, str(reply.loss), span, reply.culprit, is_fatal=True, is_restartable=True
            )
        else:
            failure = self._read_failure(lane, reply.message)
        if failure.is_restartable and self._restart(lane, failure, reply):
            return None
        if self._referee and order.observes:
            self._referee.report(failure.suspects, failure.error)
        del self._pending[lane]
        state.journal = b""
        self._unbuilt.pop(lane, None)
        reason = failure.cause.partition("\n")[0]
        if order.observes:
            self.needs_reset, state.has_results = reason, False
        return failure.error, reason if failure.is_fatal else None

    def _read_failure(self, lane: int, message: Any) -> _Failure:
        """For an exception that a worker has reported."""
        order, worker = self._pending[lane], lane // LANES
        raised = pickling.loads(message)
        is_rebuilding = self.board is None or lane in self._unbuilt
        is_fatal = raised.phase == progress.BUILD or (raised.phase == progress.START and is_rebuilding)
        # A step that came before any reset is the caller's fault, and one that was given up needs no retry.
        is_wanted = order.observes and (self._workers[worker].has_results or not order.steps)
        is_in_env = is_wanted and raised.phase in (progress.STEP, progress.RESET)
        return _Failure(
            error=raised.exception(),
            cause=f"{raised.summary} ({raised.where})\n{raised.trace}",
            lost=self.spans[worker] if raised.env is None else range(raised.env, raised.env + 1),
            culprit=raised.env if is_in_env else None,
            is_fatal=is_fatal,
            is_restartable=is_fatal or is_in_env,
        )

    def _restart(self, lane: int, failure: _Failure, reply: Reply) -> bool:
        """Send the order again, to rebuilt envs. Returns False if the budget is spent."""
        worker = lane // LANES
        state, is_gone = self._workers[worker], reply.loss is not None
        if not state.has_results and self.backend.retry_clean(worker, failure.error):
            self.backend.send({lane: self._replace(lane, self.spans[worker], whole=True, is_first=True)})
            return True
        if self.board is None:
            return False
        if self._forgives(failure.culprit):
            assert self._referee is not None and failure.culprit is not None
            self._referee.forgive(failure.culprit, failure.error)
            self.board.tasks[failure.culprit] = ABANDON
            self.backend.send({lane: self._replace(lane, failure.lost, is_gone)})
            return True
        paid: Collection[int] = ()
        if reply.was_closing:  # An env that hangs while it is closed for its restart has paid already.
            paid = self._unbuilt_of(worker)
        elif reply.is_planned:
            paid = failure.lost
        charged = [self.histories[env] for env in failure.lost if env not in paid]
        delay = restarts.charge(
            charged, self._options.max_restarts, state.steps, failure.cause, failure.error
        )
        if delay is not None:
            self.backend.send({lane: self._replace(lane, failure.lost, is_gone, delay)})
        return delay is not None

    def _forgives(self, culprit: int | None) -> bool:
        if self._referee is None or not self._referee.forgives or culprit is None:
            return False
        return self.board.tasks[culprit] != ABANDON

    def _unbuilt_of(self, worker: int) -> set[int]:
        return {env for lane in lanes_of(worker) for env in self._unbuilt.get(lane, ())}

    def _replace(
        self, lane: int, envs: range, whole: bool, delay: float = 0, is_first: bool = False
    ) -> Order:
        """Return the order that rebuilds `envs` and then does the lane's pending one.

        With `whole` the worker itself is replaced, so its other lane must not be running.
        """
        worker, board = lane // LANES, self.board
        order, state = self._pending[lane], self._workers[worker]
        self._unbuilt.setdefault(lane, set()).update(envs)
        if whole:
            self._unbuilt.pop(other_lane(lane), None)
            self._replacing.add(worker)
            self.backend.start(worker)
        if board is None:
            return order
        moving = self._envs_with_tasks(worker)
        replacements = {}
        for env in envs:
            last_slot = board.previous[env] if env in moving else board.slots[env]
            replacements[env] = self.histories[env].replacement(
                board, last_slot if state.has_results else None
            )
        rebuild = request("rebuild", board.plan, replacements, delay, state.journal, order.message, is_first)
        return order._replace(message=rebuild.message)

    def _envs_with_tasks(self, worker: int) -> set[int]:
        """Those whose results a pending order has yet to deliver."""
        found: set[int] = set()
        for lane in lanes_of(worker):
            order = self._pending.get(lane)
            if order is not None and order.observes:
                envs = covered(self.spans[worker], lane, order.is_half)
                found.update(env for env in envs if self.board.tasks[env])
        return found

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
