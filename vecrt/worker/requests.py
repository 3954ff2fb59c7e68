"""The orders that have a message, which names a method of `Requests`."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from vecrt.batching import pickling
from vecrt.batching.records import InfoWriter
from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.board.protocol import Replacement
from vecrt.system.offspring import Family
from vecrt.worker import progress
from vecrt.worker.building import Builder, find_twice_built
from vecrt.worker.executors.sharing import ThreadSurroundings
from vecrt.worker.executors.threads import ThreadExecutor
from vecrt.worker.factories import Factories
from vecrt.worker.group import Group
from vecrt.worker.lane import Lane, Work
from vecrt.worker.progress import Progress
from vecrt.worker.randomness import Streams
from vecrt.worker.record import EnvState, Record
from vecrt.worker.rolling import Roller, RollOrder
from vecrt.worker.snapshots import Snapshot
from vecrt.worker.surroundings import Surroundings


class Assignment(NamedTuple):
    """The envs of one worker, and how it is to run them."""

    span: range
    factories: Factories
    streams: Streams
    family: Family | None  # None if the worker is in the user's own process.
    threads: int | None
    step_timeout: float | None


class Requests:
    """Each method gets the order's lane, and returns the parts of the reply's message."""

    def __init__(self, assignment: Assignment, open_board: Callable[[Plan], Board], status: Progress) -> None:
        self._assignment = assignment
        self._span = assignment.span
        self._open_board = open_board
        self._progress = status
        surroundings_class = ThreadSurroundings if assignment.threads else Surroundings
        self._surroundings = surroundings_class(assignment.span, assignment.streams, assignment.family)
        self._builder = Builder(has_threads=bool(assignment.threads))
        self.group = Group(assignment.span, self._builder, self._surroundings, status)
        self._board: Board | None = None
        self._generation = 0  # It is higher in each worker than in the one that it replaces.

    def carry_out(self, lane: Lane, message: Any, is_new: bool = True) -> list[Any]:
        lane.progress.mark(progress.START, lane.places.start)  # Unpickling may import, which is not a hang.
        if message:
            method, args = pickling.loads(message)
        else:  # The usual step, which has no payloads.
            method, args = "advance", ({}, True)
        if is_new and method != "rebuild":  # The caller has given up on the orders that failed.
            lane.unfinished = None
            lane.journal.clear()
        return getattr(self, method)(lane, *args)

    def do_nothing(self, lane: Lane) -> list[Any]:
        return []

    def _prepare(self, agents: str, mode: AutoresetMode, pads: bool) -> None:
        factories, threads = self._assignment.factories, self._assignment.threads
        self._surroundings.start(self._generation, factories.load_prologue)
        self._builder.factories = factories.load()
        self._builder.agents = agents
        self._builder.mode = mode
        self._builder.pads = pads
        if threads and isinstance(self._surroundings, ThreadSurroundings):
            self.group.use(ThreadExecutor(len(self._span), self._progress, self._surroundings, threads))

    def _use_event_loop(self) -> None:
        if self.group.executor is not None:
            return
        from vecrt.worker.executors.coroutines import LoopExecutor  # Only async envs need asyncio.

        executor = LoopExecutor(
            len(self._span),
            self._progress,
            self._surroundings,
            step_timeout=self._assignment.step_timeout,
            is_in_caller=self._assignment.family is None,
        )
        self.group.use(executor)

    def build(self, lane: Lane, agents: str, mode: AutoresetMode, pads: bool) -> list[Any]:
        self._prepare(agents, mode, pads)
        try:
            self.group.build_all(lane)
        finally:
            if self._builder.async_places:  # Their `close` needs it, even if a later constructor has failed.
                self._use_event_loop()
        self._refuse_shared_envs(lane)
        first_env = self.group.records[0].kind.env
        metadata = dict(getattr(first_env, "metadata", {}))
        render_mode = getattr(first_env, "render_mode", None)
        return [pickling.dumps((self._builder.describe(self.group.records), metadata, render_mode))]

    def _refuse_shared_envs(self, lane: Lane) -> None:
        pairs = find_twice_built(self.group.records)
        if not pairs:
            return
        for _, later in pairs:
            self.group.records[later] = None
        first, second = pairs[0]
        lane.progress.mark(progress.BUILD, second)
        raise ValueError(
            f"the factories of env {self._span[first]} and env {self._span[second]} returned the same "
            "object, and they share a process: make the env inside the factory, or pass "
            "num_workers=len(env_fns)"
        )

    def attach(self, lane: Lane, plan: Plan) -> list[Any]:
        if plan.executor == "loop":
            self._use_event_loop()
        if self.group.executor and plan.most_at_once:
            self.group.executor.limit(plan.most_at_once)
        self._board = self._open_board(plan)
        self.group.attach(self._board)
        return []

    def advance(self, lane: Lane, payloads: dict[int, bytes], is_step: bool) -> list[Any]:
        lane.is_step, lane.call = is_step, "restore"
        work = Work.of(lane, payloads)
        try:
            return self.group.run(work)
        except Exception:
            lane.unfinished = functools.partial(self.group.run, work)
            raise

    def roll(self, lane: Lane, order: RollOrder) -> list[Any]:
        assert self._board is not None
        roller = Roller(self.group, self._board, lane, order, self._generation)
        lane.unfinished = roller.run
        return roller.run()

    def call(self, lane: Lane, envs: list[int], name: str, arguments: bytes) -> list[Any]:
        def call_one(record: Record) -> Any:
            attribute = record.kind.get(name)
            if not callable(attribute):
                return attribute
            args, kwargs = pickling.loads(arguments)
            return _awaited(attribute(*args, **kwargs))

        return self._answer(lane, name, envs, [call_one] * len(envs))

    def apply(self, lane: Lane, envs: list[int], pickled: bytes) -> list[Any]:
        function = pickling.loads(pickled)

        def apply_to(record: Record) -> Any:
            return _awaited(function(record.kind.env))

        return self._answer(lane, "a call", envs, [apply_to] * len(envs))

    def snapshot(self, lane: Lane, envs: list[int]) -> list[Any]:
        def take(record: Record) -> Snapshot:
            return self.group.snapshots.take(record, self.group.save(record))

        return self._answer(lane, "snapshot", envs, [take] * len(envs))

    def set(self, lane: Lane, envs: list[int], name: str, values: list[bytes]) -> list[Any]:
        def set_one(value: bytes, record: Record) -> None:
            record.kind.set(name, pickling.loads(value))

        functions = [functools.partial(set_one, value) for value in values]
        return self._answer(lane, f"set_attr({name!r})", envs, functions)

    def set_options(self, lane: Lane, envs: list[int], values: list[bytes | None]) -> list[Any]:
        for env, value in zip(envs, values):
            record = self.group.records[env - self._span.start]
            record.options, record.direct_reset = value, None
        return [pickling.dumps_reply([pickling.dumps_reply(None)] * len(envs))]

    def report_masks(self, lane: Lane, envs: list[int], key: str, was_reset: bool) -> list[Any]:
        """From now on, each info has what the env's `action_masks()` returns, under `key`."""

        def begin(record: Record) -> None:
            record.kind.report_masks(key)
            mover = record.kind.mover
            if was_reset and record.state is not EnvState.ENDED and mover is not None:
                infos = InfoWriter()
                infos.add(record.row + mover, {key: record.kind.present_mask(mover)})
                record.infos = infos.records

        return self._answer(lane, "action_masks", envs, [begin] * len(envs))

    def _answer(
        self, lane: Lane, call: str, envs: list[int], functions: Sequence[Callable[[Record], Any]]
    ) -> list[Any]:
        """Each env has a function of its record. The result is pickled at once, so an error names its env."""

        def pickled_result(function: Callable[[Record], Any], record: Record) -> bytes:
            return pickling.dumps_reply(function(record))

        lane.call = call
        calls = [
            (env - self._span.start, functools.partial(pickled_result, function))
            for env, function in zip(envs, functions)
        ]
        return [pickling.dumps_reply(self.group.call_each(lane, calls))]

    def rebuild(
        self,
        lane: Lane,
        plan: Plan,
        replacements: dict[int, Replacement],
        delay: float,
        journal: bytes,
        message: bytes,
        is_first: bool,
    ) -> list[Any]:
        """Rebuild envs, then finish the order `message`.

        `is_first` says that the envs never ran: replacing those is a first start, not a restart.
        """
        lane.journal.take_over(journal)
        self._generation = max(self._generation, sum(each.generation for each in replacements.values()))
        if self.group.executor:
            self.group.executor.sleep(delay)
        else:
            time.sleep(delay)
        if self._board is None:
            self._prepare(plan.kind, plan.autoreset_mode, pads=plan.padding is not None)
            self.attach(lane, plan)
        self.group.rebuild(lane, {env - self._span.start: each for env, each in replacements.items()})
        if is_first:
            for record in self.group.records:
                record.restarted = record.seed = None
        if lane.unfinished:
            return lane.unfinished()
        return self.carry_out(lane, message, is_new=False)


def _awaited(result: Any) -> Any:
    if not inspect.isawaitable(result):
        return result
    from vecrt.worker.executors.coroutines import result_of

    return result_of(result)
