"""The workers of one vector env or pool: it hands out orders, waits for replies and replaces what is lost."""

import os
import warnings
import weakref
from collections import Counter
from time import monotonic
from typing import Any, NamedTuple

from gymnasium.error import ClosedEnvironmentError

from vecrt.batching import pickling
from vecrt.board.board import Board
from vecrt.board.protocol import (
    FAILED,
    LANES,
    MOSTLY_WAITS,
    NOTHING,
    LaneMap,
    Order,
    Reply,
    is_env_lane,
    lanes_of,
    request,
)
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.options import Options
from vecrt.supervisor.planning import make_plan
from vecrt.supervisor.recovery import EpisodeKeeper, Recovery
from vecrt.supervisor.recycling import Recycler
from vecrt.system.clock import SLICE, RunningClock
from vecrt.worker.building import Description
from vecrt.worker.errors import WorkerError, name_envs
from vecrt.worker.progress import CLOSE_SECONDS

# For a worker that is replaced while its env lanes have orders. It is a copy of NOTHING that `is` tells
# apart, since nobody gets its reply.
_ONLY_REBUILD = NOTHING._replace()

_supervisors: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


class Fault(NamedTuple):
    error: BaseException
    fatal_reason: str | None  # None if the envs can go on after a reset.


def _merge_faults(first: Fault | None, second: Fault | None) -> Fault | None:
    """The first error is the one to raise, and it is fatal if either is."""
    if first is None or second is None:
        return first or second
    return Fault(first.error, first.fatal_reason or second.fatal_reason)


class Supervisor:
    """`submit` orders by lane, then `wait` for some or all.

    An order is retried on rebuilt envs while the budget lasts.

    Each of the user's calls lies between `begin` and `end`, and sets `is_mid_call` before it changes
    anything. If `begin` finds that still set, the last call was interrupted, as by Ctrl-C. It then asks the
    backend which lanes owe a reply, and requires a reset.

    Attributes:
        activity: What the pending orders are for, as given to `submit`, until their replies are handed over.
        is_mid_call: Set by `submit` and `wait`, and by the dispatcher before it changes state of its own.
        usual_orders: Those that tell every worker to do all its tasks on the board.
        needs_reset: Why no env can step until all are reset.
    """

    def __init__(self, backend: Backend, options: Options, name: str) -> None:
        self.backend = backend
        self.spans = backend.spans
        self.activity: str | None = None
        self.needs_reset: str | None = None
        self.is_closed = False
        self.is_forked = False
        _supervisors.add(self)
        self.submissions = 0
        self.usual_orders = dict.fromkeys(range(0, LANES * len(self.spans), LANES), Order())
        self._options = options
        self._name = name
        self._owner = os.getpid()
        self._pending: dict[int, Order] = {}
        self._queue: dict[int, None] = {}  # The lanes whose pending orders are held back, oldest first.
        self._lanes = LaneMap(self.spans)
        self._recovery = Recovery(backend, options, self._pending)
        self.histories = self._recovery.histories
        self._replies: dict[int, Any] = {}
        self.is_mid_call = False
        self._broken: str | None = None
        self._advice: str | None = None
        self._has_advised = False
        self._recycler: Recycler | None = None
        limit = options.max_concurrency
        self._limit = limit if limit and limit < len(self.spans) else None
        self._is_plain = self._limit is None and not options.recycles

    @property
    def board(self) -> Board:
        """From `start` until `close`."""
        assert self._recovery.board is not None
        return self._recovery.board

    def start(self, slots: int, any_bounds: bool) -> tuple[list[Description], dict[str, Any], str | None]:
        """Build the envs, in parallel, and lay out the board. Also returns the metadata and render mode."""
        options = self._options
        self.backend.start_all()
        built = self._ask_all(request("build", options.agents, options.autoreset_mode, options.pad))
        shares, metadata, render_modes = zip(*map(pickling.loads, built))
        found = [description for share in shares for description in share]
        plan = make_plan(found, self._options, len(self.spans), slots, any_bounds)
        self._recovery.board = self.backend.open_board(plan)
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
        """Start a user's call: raise if closed or broken, and clean up after an interrupted call.

        Returns `is_ready_to_step`.
        """
        if self._broken:
            self._raise_broken()
        if self.is_mid_call:
            self._start_over()
        return not (self.activity or self.needs_reset or self._pending)

    def _start_over(self) -> None:
        """An interrupt may have left `_pending` wrong, so ask the backend which lanes owe a reply."""
        self.needs_reset = "a call was interrupted"
        self.activity = None
        self._replies = {}
        self._queue.clear()
        self._pending.clear()
        self._pending.update(dict.fromkeys(self.backend.owing(), NOTHING))
        self._recovery.forget_results()
        for worker, span in enumerate(self.spans):
            if self._recovery.unbuilt_of(worker):  # Nobody knows how far that rebuild got.
                first, second = lanes_of(worker)
                self._pending[first] = NOTHING
                self._pending.pop(second, None)
                rebuild = self._recovery.begin_rebuild(first, span, new_process=True)
                self.backend.send({first: rebuild})
        self.is_mid_call = False

    def end(self) -> None:
        self.is_mid_call = False
        if self.is_closed or self._advice:
            self.check_open()
            advice, self._advice = self._advice, None
            warnings.warn(advice or "", stacklevel=4)  # Last, since a filter may turn it into an exception.

    def check_owner(self) -> None:
        """Raise in a forked child. Call this before taking a lock, which a thread of the parent may hold."""
        if self.is_forked:
            self._raise_broken()

    def _raise_broken(self) -> None:
        self.check_open()
        raise WorkerError(f"this cannot go on, because {self._broken}; close it and build a new one")

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{self._name}`, after a call to `close()`.")

    def give_up(self, submissions: int) -> None:
        """After an exception between an `_async` call and its `_wait`. `submissions` is the count before.

        Nobody will wait for the call's results.
        """
        if self.activity and self.submissions != submissions:
            self.is_mid_call = True

    def demand_reset(self, cause: str) -> None:
        self.needs_reset = cause

    @property
    def is_sound(self) -> bool:
        return not self._broken and not self.is_mid_call

    @property
    def is_ready_to_step(self) -> bool:
        return not (self.activity or self.needs_reset or self._pending)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def set_episode_keeper(self, keeper: EpisodeKeeper | None) -> None:
        """While no order is pending. After a keeper is set, the first order must reset every env."""
        self._recovery.set_episode_keeper(keeper)

    def is_due(self, worker: int) -> bool:
        """Whether the worker waits to be recycled."""
        return self._recycler is not None and self._recycler.is_due(worker)

    def submit(self, orders: dict[int, Order], activity: str | None = None, resets: bool = False) -> None:
        """Send orders to lanes that have none. `resets` says that they reset every env."""
        self.is_mid_call, self.activity = True, activity
        self.submissions += 1
        self._pending.update(orders)
        if resets:
            self.needs_reset = None
        if self._is_plain and not self._recovery.replacing and not self._queue:
            self.backend.send(orders)
        else:
            self._queue.update(dict.fromkeys(orders))
            self._dispatch()

    def _dispatch(self) -> None:
        """Send the orders that need not be held back any longer."""
        orders: dict[int, Order] = {}
        running = Counter(map(self._lanes.worker_of, self._pending.keys() - self._queue))  # Lanes by worker.
        for lane in list(self._queue):
            order, worker = self._pending[lane], self._lanes.worker_of(lane)
            recycles = self._recycles_before(worker, order)
            if (recycles or worker in self._recovery.replacing) and running[worker]:
                continue
            if self._limit and order.observes and len(running.keys() - {worker}) >= self._limit:
                break
            running[worker] += 1
            if recycles:
                orders |= self._recycle(lane, worker)
                continue
            del self._queue[lane]
            if self._recycler:
                self._recycler.count(worker, order.steps)
                self._recovery.note_sent(lane, order)
            orders[lane] = order
        self.backend.send(orders)

    def _recycle(self, lane: int, worker: int) -> dict[int, Order]:
        """Replace the worker of a lane in the queue, and return the new worker's first order."""
        assert self._recycler is not None
        if is_env_lane(lane):
            lane = LANES * worker
            self._pending[lane] = _ONLY_REBUILD
        else:
            del self._queue[lane]
            self._recovery.note_sent(lane, self._pending[lane])
        self._recycler.start_anew(worker, self._pending[lane].steps)
        return {lane: self._recovery.begin_rebuild(lane, self.spans[worker], new_process=True)}

    def _recycles_before(self, worker: int, order: Order) -> bool:
        if self._recycler is None or not order.observes:
            return False
        keeper = self._recovery.keeper
        if keeper is None:
            return bool(order.steps) and self._recycler.is_due(worker)
        return self._recycler.is_due(worker) and not keeper.has_episode_running(self.spans[worker])

    def _has_other_running(self, lane: int) -> bool:
        """Whether another lane of the same worker has an order that was sent."""
        worker = self._lanes.worker_of(lane)
        return any(
            other != lane and other not in self._queue and self._lanes.worker_of(other) == worker
            for other in reversed(self._pending)
        )

    def cancel(self, lane: int) -> None:
        """Have an env lane's step or reset fail now, if it is a coroutine."""
        if is_env_lane(lane) and lane in self._pending and lane not in self._queue:
            self.backend.send({lane: Order(cancels=True)})

    def step_all(self) -> dict[int, Any] | None:
        """`submit` the `usual_orders`, and `wait` for them. It may return None if no reply has a message.

        Nearly always every worker answers at once and all is well. Then no order need ever be pending, which
        saves a tenth of a cheap step.
        """
        if not self._is_plain or self._recovery.replacing:
            self.submit(self.usual_orders)
            return self.wait()
        replies = self.backend.step_all(SLICE)
        if replies is not None:
            self._pending.update(self.usual_orders)
            return self.wait(received=replies)
        if self._recovery.keeps_results:
            self._recovery.note_usual_step()
        return None

    def wait(
        self,
        every: bool = True,
        timeout: float | None = None,
        received: dict[int, Any] | None = None,
        once: bool = False,
    ) -> dict[int, Any] | None:
        """Wait for `every` pending order or for one, and hand over the replies' messages by lane.

        If `timeout` seconds pass first, it returns None and keeps what has come. `received` has replies that
        were already taken from the backend. With `once` it also returns None when the backend is woken.

        If a call on an env lane fails, the exception takes the place of its message.
        """
        self.is_mid_call = True
        pending, replies = self._pending, self._replies
        clock = None if timeout is None or once else RunningClock()
        patience = SLICE if timeout is None else min(timeout, SLICE)
        while pending:
            fault = None
            found = received or self.backend.wait(every and not self._queue, patience)
            received = None
            for lane, reply in found.items():
                if type(reply) is Reply:
                    if reply.loss or reply.flags & FAILED:
                        fault = _merge_faults(fault, self._recover(lane, reply))
                        continue
                    if reply.flags & MOSTLY_WAITS:
                        self._advise(lane // LANES)
                    reply = reply.message
                order = pending.pop(lane)
                replies[lane] = reply
                if self._recovery.keeps_results or order.message:
                    self._recovery.note_success(lane, order, reply)
                    if order is _ONLY_REBUILD:
                        del replies[lane]
            if fault:
                if not fault.fatal_reason:
                    self._dispatch()
                self._broken = self._broken or fault.fatal_reason
                self.activity = None
                self.is_mid_call = False
                raise fault.error
            if self._queue:
                self._dispatch()
            if not pending or (replies and not every):
                break
            self.check_open()
            if clock and timeout is not None:
                patience = min(SLICE, timeout - clock())
            if once or patience <= 0:
                return None
        self.activity, self._replies = None, {}
        return replies

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for orders whose results nobody wants any more, and drop those. Returns False on a timeout."""
        while self._pending or self._replies:
            try:
                if self.wait(timeout=timeout) is None:
                    self.is_mid_call = False
                    return False
            except Exception:
                if self._broken or self.is_mid_call:
                    raise
        self.activity, self.is_mid_call = None, False
        return True

    def _recover(self, lane: int, reply: Reply) -> Fault | None:
        """Restart what was lost, or return the fault to raise.

        There is none either if the order waits for the worker's other lanes, or if an env lane's error
        becomes its reply.
        """
        self.check_open()
        worker = self._lanes.worker_of(lane)
        if reply.loss and self._has_other_running(lane):
            # The other lanes are about to hear of the loss too. Then this order goes to the replacement.
            self._recovery.replacing.add(worker)
            self._queue[lane] = None
            return None
        if reply.loss and is_env_lane(lane):
            self._queue[lane] = None
            lane = LANES * worker
            self._pending[lane] = _ONLY_REBUILD
        recovery = self._recovery
        failure = recovery.read_failure(lane, reply)
        if failure.is_restartable and recovery.restart(lane, failure, reply):
            return None
        order = self._pending.pop(lane)
        recovery.note_final_failure(lane, order)
        reason = failure.cause.partition("\n")[0]
        if order.observes or order is _ONLY_REBUILD:
            self.needs_reset = reason
            if recovery.keeper:
                recovery.keeper.report(failure.suspects or failure.lost, failure.error)
        elif is_env_lane(lane) and not failure.requires_restart:
            self._replies[lane] = failure.error
            return None
        return Fault(failure.error, reason if failure.requires_restart else None)

    def _advise(self, worker: int) -> None:
        if not self._has_advised and (len(self.spans) > 1 or self.backend.processes()):
            self._has_advised = True
            self._advice = (
                f"{name_envs(self.spans[worker])} share a worker and mostly wait, so they wait in turn: "
                f"pass threads_per_worker={max(map(len, self.spans))}. If they are not safe on threads, "
                f"raise {self.backend.scale_option}, up to one for each env"
            )

    def close(self, grace: float = CLOSE_SECONDS, finish: bool = False) -> None:
        """End the workers.

        With `finish`, pending orders get half the time first. A forked child ends nothing.
        """
        was_sound, deadline = self.is_sound, monotonic() + grace
        self.is_closed = True
        self._broken = "it is closed"
        self._recovery.board = None
        if os.getpid() != self._owner:
            return
        try:
            owing = self._pending.keys() - self._queue if finish and was_sound else set()
            while owing and monotonic() < deadline - grace / 2:
                owing -= self.backend.wait(True, SLICE).keys()
        finally:
            self._replies = {}
            self.backend.close(max(0.0, deadline - monotonic()))


def _disown_all() -> None:
    """A forked child shares the boards, so its steps would move its parent's envs."""
    for supervisor in _supervisors:
        supervisor.is_forked = True
        supervisor._broken = "only the process that built it may use it, and this is a fork of that"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
