"""What the supervisor does about an order that failed: read the failure, and rebuild what was lost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vecrt.batching import pickling
from vecrt.board import journal
from vecrt.board.board import Board
from vecrt.board.protocol import ABANDON, LaneMap, Order, Reply, request
from vecrt.supervisor import restarts
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.options import Options
from vecrt.worker import progress
from vecrt.worker.errors import name_envs


@dataclass
class _Worker:
    steps: float = 0
    has_results: bool = False
    journal: bytes = b""


class Diagnosis(NamedTuple):
    error: BaseException
    cause: str
    lost: range  # The envs that a restart has to rebuild.
    suspects: Sequence[int]  # The envs whose step or reset may be the cause. Only threads give several.
    requires_restart: bool  # Without a restart, nothing can go on.
    is_restartable: bool


class EpisodeKeeper(Protocol):
    """Has a say in restarts while episodes are being scored."""

    skips_failures: bool  # An env that fails in a step or a reset gives that task up, and spends no budget.

    def has_episode_running(self, envs: range) -> bool:
        """Whether replacing these envs now would cut an episode short."""

    def note_sent(self, envs: Sequence[int]) -> None:
        """The tasks of these envs have gone to their worker. It is called only if workers are recycled."""

    def report(self, envs: Sequence[int], error: BaseException) -> None:
        """One of `envs` has failed, and `error` is about to be raised."""

    def skip_failed(self, suspects: Sequence[int], error: BaseException) -> None:
        """One of these envs has failed, and they all give their tasks up."""


class Recovery:
    """Keeps what a replacement would need, and makes the orders that build one.

    `pending` is the supervisor's own dict of orders by lane. It is only read here.

    Attributes:
        board: None until the envs are built, and after they are closed.
        keeps_results: An env may be replaced, so every reply must be noted.
        restarts_after_calls: An env that raises in a call is rebuilt, as one that raises in a step is.
        replacing: The workers that take one order at a time, until a new one has answered.
    """

    def __init__(self, backend: Backend, options: Options, pending: dict[int, Order]) -> None:
        self.board: Board | None = None
        self.histories = [restarts.History(env) for env in range(backend.spans[-1].stop)]
        self.restarts_after_calls = False
        self.replacing: set[int] = set()
        self._backend = backend
        self._spans = backend.spans
        self._lanes = LaneMap(backend.spans)
        self._options = options
        self._pending = pending
        self._workers = [_Worker() for _ in self._spans]
        self._unbuilt: dict[int, set[int]] = {}  # By lane, the envs that its order is rebuilding.
        self.set_episode_keeper(None)

    def set_episode_keeper(self, keeper: EpisodeKeeper | None) -> None:
        self.keeper = keeper
        skips_failures = keeper is not None and keeper.skips_failures
        self.keeps_results = self._options.replaces or self._backend.is_remote or skips_failures
        if skips_failures:
            self.forget_results()  # Their ragged values may not have been kept.

    def forget_results(self) -> None:
        """Until its next results, a worker's envs have none to leave to their replacements."""
        for state in self._workers:
            state.has_results, state.journal = False, b""

    def note_usual_step(self) -> None:
        """Count a step that every worker has finished with no message."""
        for state in self._workers:
            state.steps += 1
            state.has_results = True

    def note_sent(self, lane: int, order: Order) -> None:
        if self.keeper is not None and self.board is not None and order.observes:
            self.keeper.note_sent(self._envs_with_tasks(self.board, lane, order))

    def note_final_failure(self, lane: int, order: Order) -> None:
        """The lane's order has failed for good."""
        state = self._workers[self._lanes.worker_of(lane)]
        state.journal = b""
        self._unbuilt.pop(lane, None)
        if order.observes:
            state.has_results = False

    def note_success(self, lane: int, order: Order, message: Any) -> None:
        worker = self._lanes.worker_of(lane)
        state = self._workers[worker]
        state.steps += order.steps
        state.journal = b""
        self._unbuilt.pop(lane, None)
        self.replacing.discard(worker)
        if order.observes:
            state.has_results = True
            if self.keeps_results and self.board is not None and self.board.codecs:
                self._keep_ragged(self.board, lane, order, message)

    def _keep_ragged(self, board: Board, lane: int, order: Order, message: Any) -> None:
        """Ragged leaves are in the reply, and not on the board, so a replacement needs a copy of that."""
        if order.rolls:
            _, message = journal.split_reply(message)
        report = bytes(message)
        edges = board.plan.edges
        row = 0
        for env in self._envs_with_tasks(board, lane, order):
            self.histories[env].ragged = report, row
            row += edges[env + 1] - edges[env]

    def read_failure(self, lane: int, reply: Reply) -> Diagnosis:
        if not reply.loss:
            return self._read_exception(lane, reply.message)
        worker = self._lanes.worker_of(lane)
        self._workers[worker].journal = reply.message or self._workers[worker].journal
        lost = self._spans[worker]
        return Diagnosis(
            reply.loss, str(reply.loss), lost, reply.suspects, requires_restart=True, is_restartable=True
        )

    def _read_exception(self, lane: int, message: Any) -> Diagnosis:
        """For an exception that a worker has reported."""
        order, worker = self._pending[lane], self._lanes.worker_of(lane)
        raised = pickling.loads(message)
        is_rebuilding = self.board is None or lane in self._unbuilt
        requires_restart = raised.phase == progress.BUILD or (
            raised.phase == progress.START and is_rebuilding
        )
        # A step is retried only if the worker has valid results. It has none before the first reset, or
        # after an order has failed for good.
        is_worth_retrying = order.observes and (self._workers[worker].has_results or not order.steps)
        is_in_env = is_worth_retrying and raised.phase in (progress.STEP, progress.RESET, progress.OBSERVE)
        if self.keeper and self.keeper.skips_failures and raised.phase == progress.RETRY:
            is_in_env = is_worth_retrying
        is_before_call = not order.observes and raised.phase == progress.RESET
        return Diagnosis(
            error=raised.exception(),
            cause=f"{raised.summary} ({raised.where})\n{raised.trace}",
            lost=self._spans[worker] if raised.env is None else range(raised.env, raised.env + 1),
            suspects=[raised.env] if is_in_env else [],
            requires_restart=requires_restart,
            is_restartable=requires_restart or is_in_env or is_before_call or self.restarts_after_calls,
        )

    def restart(self, lane: int, failure: Diagnosis, reply: Reply) -> bool:
        """Send the order again, to rebuilt envs. Returns False if the budget is spent."""
        worker = self._lanes.worker_of(lane)
        state, is_gone = self._workers[worker], reply.loss is not None
        if not state.has_results and self._backend.retry_clean(worker, failure.error):
            self._backend.send(
                {lane: self.begin_rebuild(lane, self._spans[worker], new_process=True, is_first=True)}
            )
            return True
        board = self.board
        if board is None:
            return False
        reason = failure.cause.partition("\n")[0]
        for env in failure.lost:
            self.histories[env].last_rebuild_reason = reason
        has_tasks_left = any(board.tasks[env] != ABANDON for env in failure.suspects)
        if self.keeper and self.keeper.skips_failures and has_tasks_left:
            self.keeper.skip_failed(failure.suspects, failure.error)
            board.tasks[list(failure.suspects)] = ABANDON
            self._backend.send({lane: self.begin_rebuild(lane, failure.lost, is_gone)})
            return True
        paid: Collection[int] = ()
        if reply.was_closing:  # An env that hangs while it is closed for its restart has paid already.
            paid = self.unbuilt_of(worker)
        elif reply.is_planned:
            paid = failure.lost
        charged = [self.histories[env] for env in failure.lost if env not in paid]
        delay = restarts.charge(
            charged, self._options.max_restarts, state.steps, failure.cause, failure.error
        )
        if delay is not None:
            self._backend.send({lane: self.begin_rebuild(lane, failure.lost, is_gone, delay)})
        return delay is not None

    def unbuilt_of(self, worker: int) -> set[int]:
        return {env for envs in self._unbuilt.values() for env in envs if env in self._spans[worker]}

    def begin_rebuild(
        self, lane: int, envs: range, new_process: bool, delay: float = 0, is_first: bool = False
    ) -> Order:
        """Return the order that rebuilds `envs` and then does the lane's pending one.

        With `new_process`, first end the worker and start another. Its other lanes must not be running.
        """
        worker, board = self._lanes.worker_of(lane), self.board
        order, state = self._pending[lane], self._workers[worker]
        self._unbuilt.setdefault(lane, set()).update(envs)
        if new_process:
            for other in list(self._unbuilt):
                if other != lane and self._lanes.worker_of(other) == worker:
                    del self._unbuilt[other]
            self.replacing.add(worker)
            self._backend.start(worker)
        if board is None:
            return order
        if notice := restarts.take_lost_calls_notice([self.histories[env] for env in envs]):
            restarts.logger.warning("rebuilding %s. %s", name_envs(envs), notice)
        moving = self._envs_owing_results(board, worker)
        replacements = {}
        opened: dict[bytes, list[Any]] = {}  # Envs share their replies, and each is unpacked once.
        for env in envs:
            last_slot = board.previous[env] if env in moving else board.slots[env]
            replacements[env] = self.histories[env].replacement(
                board, last_slot if state.has_results else None, opened
            )
        rebuild = request("rebuild", board.plan, replacements, delay, state.journal, order.message, is_first)
        return order._replace(message=rebuild.message)

    def _envs_owing_results(self, board: Board, worker: int) -> set[int]:
        """Those whose results a pending order has yet to deliver."""
        found: set[int] = set()
        for lane, order in self._pending.items():
            if order.observes and self._lanes.worker_of(lane) == worker:
                found.update(self._envs_with_tasks(board, lane, order))
        return found

    def _envs_with_tasks(self, board: Board, lane: int, order: Order) -> list[int]:
        """The envs that a lane's order covers, without those that it skips."""
        return [env for env in self._lanes.envs_of(lane, order.is_half) if board.tasks[env]]
