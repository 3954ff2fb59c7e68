"""The workers of one vector env or pool: it starts them, hands out orders and replaces what is lost."""

import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from vecrt.batching import pickling, spaces
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.restarts import Ledger, Recycler
from vecrt.system import linux as system
from vecrt.vector.options import Options
from vecrt.worker import progress, protocol
from vecrt.worker.board import Board, Plan
from vecrt.worker.errors import Failure, WorkerError, name_envs
from vecrt.worker.factories import Factories, Factory, pickle_registry
from vecrt.worker.protocol import DONE, KIND_MASK, LOST, Order, Reply, request
from vecrt.worker.server import Description

CLOSE_SECONDS = 4.0
# An exception that is not ours, such as Ctrl-C, may strike between a message and its bookkeeping.
_INTERRUPTED = "it was interrupted in the middle of a call"


class Fleet:
    """Sends orders and collects replies. It retries an order on rebuilt envs while the budget lasts.

    `pending` has the orders that are not answered yet, and `replies` the answers, both by worker.
    """

    def __init__(self, env_fns: Sequence[Factory], backend: Backend, options: Options) -> None:
        self.backend = backend
        self.options = options
        self.spans = backend.spans
        self.pending: dict[int, Order] = {}
        self.replies: dict[int, Any] = {}
        self.broken: str | None = None  # Why no call can work any more.
        self.needs_reset: str | None = None  # Why no step can, until all envs are reset.
        self.ledger: Ledger | None = None
        registry = functools.cache(pickle_registry)
        self._factories = [Factories(env_fns[span.start : span.stop], registry) for span in self.spans]
        self._queue: deque[int] = deque()
        self._resumable: set[int] = set()
        self._recycler: Recycler | None = None
        self._remember = options.replaces
        limit = options.max_concurrency
        self._limit = limit if limit and limit < len(self.spans) else None
        self._direct = self._limit is None and not options.recycles
        self._warned = False

    def start(self, slots: int) -> Description:
        """Build the envs, in parallel, and lay out the board from their spaces."""
        for worker, factories in enumerate(self._factories):
            self.backend.start(worker, factories)
        found = [pickling.loads(reply) for reply in self._ask_all(request("build"))]
        observation_spaces = [space for part in found for space in part.observation_spaces]
        action_spaces = [space for part in found for space in part.action_spaces]
        plan = Plan(
            spaces.single_observation_space(observation_spaces, self.options.observation_mode),
            spaces.single_action_space(action_spaces),
            self.options.autoreset_mode,
            self.options.graphs == "packed",
            slots,
        )
        _check_memory(Board(plan, range(len(action_spaces))))
        self.board = self.backend.open_board(plan)
        self._ask_all(request("attach", plan))
        self.ledger = Ledger(self.board, self.options.max_restarts)
        if self.options.recycles:
            self._recycler = Recycler(self.backend, self.options)
        self.started = monotonic()
        return Description(observation_spaces, action_spaces, found[0].metadata, found[0].render_mode)

    def _ask_all(self, order: Order) -> list[Any]:
        self.post(dict.fromkeys(range(len(self.spans)), order))
        self.collect(None)
        return [self.replies.pop(worker) for worker in range(len(self.spans))]

    def post(self, orders: dict[int, Order]) -> None:
        """Send orders to workers that have none."""
        self.broken = _INTERRUPTED
        self.pending.update(orders)
        if self._direct:
            self.backend.send(orders)
        else:
            self._queue.extend(orders)
            self._dispatch()
        self.broken = None

    def _dispatch(self) -> None:
        orders = {}
        while self._queue:
            worker = self._queue[0]
            order = self.pending[worker]
            if self._limit and order.observes and len(self.pending) - len(self._queue) >= self._limit:
                break
            self._queue.popleft()
            is_step = order.word & KIND_MASK != protocol.CALL
            if self._recycler and is_step and self._recycler.due(worker, order):
                order = self._replace(worker, self.spans[worker], whole=True)
            orders[worker] = order
        self.backend.send(orders)

    def collect_all(self) -> None:
        """`collect(None)`, a tenth of a cheap step sooner."""
        if not self._direct:
            self.collect(None)
            return
        self.broken = _INTERRUPTED
        pending = self.pending
        orders = pending.copy() if self._remember else None
        other = self.backend.gather(pending, self.replies)
        if orders:
            for worker, order in orders.items():
                if worker not in pending:
                    self._note(worker, order)
        if pending:
            self.collect(None, found=[other] if other else [])
        self.broken = None

    def collect(self, timeout: float | None, until_one: bool = False, found: Sequence[Reply] = ()) -> bool:
        """Wait for all pending orders, or for any one. Returns False if `timeout` seconds pass first.

        `found` has replies that were taken from the backend already.
        """
        self.broken = _INTERRUPTED
        pending = self.pending
        deadline = None if timeout is None else monotonic() + timeout
        target = max(0, len(pending) - 1) if until_one else 0
        waiting = None
        errors: list[tuple[BaseException, str | None]] = []
        while len(pending) > target and not errors:
            for worker, word, message in found or self.backend.wait(timeout):
                if word & KIND_MASK != DONE:
                    errors += self._recover(worker, word, message)
                    continue
                order = pending.pop(worker)
                self.replies[worker] = message
                if self._remember:
                    self._note(worker, order)
                if word & protocol.MOSTLY_WAITS:
                    waiting = worker
            found = ()
            if self._queue:
                self._dispatch()
            if deadline is not None:
                if timeout == 0:
                    break
                timeout = max(0.0, deadline - monotonic())
        self.broken = None
        if errors:
            self.broken = next((reason for _, reason in errors if reason), None)
            raise errors[0][0]
        if waiting is not None:
            self._advise(waiting)  # Last, since a filter may turn the warning into an exception.
        return len(pending) <= target

    def _note(self, worker: int, order: Order) -> None:
        if order.observes and self.ledger:
            self._resumable.discard(worker)
            self.ledger.remember(self.spans[worker], order, self.replies[worker])

    def drain(self, timeout: float | None) -> bool:
        """Wait for orders whose results nobody wants any more, and drop those."""
        while self.pending:
            try:
                if not self.collect(timeout):
                    return False
            except Exception:
                if self.broken:
                    raise
        self.replies.clear()
        return True

    def finish(self, timeout: float) -> None:
        """Let the pending orders run for a while before closing, whatever comes of them."""
        self.ledger = None  # Nothing is restarted any more.
        if not self.broken:
            with contextlib.suppress(Exception):
                self.collect(timeout)

    def _recover(self, worker: int, word: int, message: Any) -> list[tuple[BaseException, str | None]]:
        """Restart what was lost, or return its error with the reason why it is fatal, if it is."""
        order, ledger = self.pending[worker], self.ledger
        if word & KIND_MASK == LOST:
            error, envs, cause = message, self.spans[worker], str(message)
            restartable = fatal = True
        else:
            phase, failure = pickling.loads(message)
            assert isinstance(failure, Failure)
            error, cause = failure.exception(), f"{failure.summary} ({failure.where})\n{failure.trace}"
            envs = self.spans[worker] if failure.env is None else range(failure.env, failure.env + 1)
            fatal = phase == progress.BUILD
            restartable = fatal or phase in (progress.STEP, progress.RESET)
            if not fatal and order.word & KIND_MASK != protocol.CALL and ledger:
                restartable = restartable and ledger.has_observation(envs[0])
            if restartable and not fatal:
                self._resumable.add(worker)
        if ledger and restartable and ledger.charge(envs, cause, error):
            self.backend.send({worker: self._replace(worker, envs, whole=word & KIND_MASK == LOST)})
            return []
        del self.pending[worker]
        self._resumable.discard(worker)
        reason = cause.partition("\n")[0]
        if order.observes:
            self.needs_reset = reason
        return [(error, reason if fatal else None)]

    def _replace(self, worker: int, envs: range, whole: bool) -> Order:
        """Return the order that rebuilds `envs` and then does the pending one."""
        assert self.ledger is not None
        order = self.pending[worker]
        if whole:
            self._resumable.discard(worker)
            self.backend.start(worker, self._factories[worker])
        resume = worker in self._resumable
        replacements = self.ledger.replacements(envs)
        restore = request("restore", self.board.plan, replacements, order.word, b"".join(order.parts), resume)
        word = order.word & ~KIND_MASK | protocol.CALL
        return order._replace(word=word, parts=restore.parts)

    def _advise(self, worker: int) -> None:
        if not self._warned and (len(self.spans) > 1 or self.backend.processes()):
            self._warned = True
            advice = (
                f"{name_envs(self.spans[worker])} share a worker and mostly wait, so they wait in turn: "
                f"raise {self.backend.scale_option}, up to one for each env"
            )
            warnings.warn(advice, stacklevel=2)

    def check(self) -> None:
        if self.broken:
            raise WorkerError(f"this cannot go on, because {self.broken}; close it and build a new one")

    def close(self, grace: float = CLOSE_SECONDS) -> None:
        """End the workers and drop the shared memory. It can be repeated."""
        self.broken = "it is closed"
        self.pending.clear()
        self.replies.clear()
        self.backend.close(grace)
        self.ledger = None
        vars(self).pop("board", None)


def _check_memory(board: Board) -> None:
    # Two slots and the caller's copy are the least that a run touches.
    needed, usable = board.slot_start(3), system.usable_memory()
    if needed > usable:
        raise MemoryError(
            f"a batch of {len(board.envs)} observations takes {board.slot_bytes / 2**30:.1f} GiB, three are "
            f"needed, and {usable / 2**30:.1f} GiB of memory are available: use fewer envs or smaller "
            "observations"
        )
