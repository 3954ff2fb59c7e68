"""Takes orders and carries them out on a group of envs, wherever the group lives."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching import pickling
from vecrt.batching.leaves import find_leaves
from vecrt.batching.spaces import share_equal
from vecrt.board.board import Board, Plan
from vecrt.board.journal import Journal
from vecrt.board.protocol import FAILED, LANES, LEAVE, MOSTLY_WAITS, SIZE_SHIFT, Replacement, request
from vecrt.system import native
from vecrt.system.mailbox import Mailbox
from vecrt.system.signals import Signals
from vecrt.worker import progress, snapshots
from vecrt.worker.errors import Failure
from vecrt.worker.factories import Factories, Factory
from vecrt.worker.group import Group, Work
from vecrt.worker.progress import INDEX, PHASE, Progress
from vecrt.worker.record import Record, record_for
from vecrt.worker.rolling import Roller, RollOrder
from vecrt.worker.surroundings import Surroundings

_STEP = request("advance", {}, True).message  # What an order with no message means.


class Description(NamedTuple):
    """What a worker reports about each env that it has built."""

    kind: str
    size: int
    observation_space: Any
    action_space: Any
    reward_space: Any
    agents: tuple[Any, ...]
    signature: str


@dataclass(slots=True)
class _Lane:
    number: int  # 0 or 1.
    mailbox: Mailbox
    journal: Journal
    usual_work: Sequence[
        Work
    ] = ()  # For an order with no message, by its word. Making it takes a microsecond.
    is_half: bool = False  # Of its present order.
    unfinished: Callable[[], list[Any]] | None = None  # Goes on with an order that failed.


class Server:
    """One worker. The methods from `build` to `rebuild` are what `protocol.request` can name."""

    def __init__(
        self,
        span: range,
        factories: Factories,
        surroundings: Surroundings,
        open_board: Callable[[Plan], Board],
        status: Progress,
        mailboxes: Sequence[Mailbox],
    ) -> None:
        self._span, self._source, self._open_board, self._progress = span, factories, open_board, status
        self.surroundings = surroundings
        self._factories: Sequence[Factory] = ()
        self._group = Group(span, self._build, surroundings, status)
        self._board: Any = None
        self._lanes = [
            _Lane(number, mailbox, Journal(mailbox, functools.partial(status.publish_journal, number)))
            for number, mailbox in enumerate(mailboxes)
        ]
        for lane in self._lanes:
            self._plan_usual_work(lane)
        self._cells = status.cells
        self._lane = self._lanes[0]  # That of the present order.
        self._generation = 0  # It is higher in each worker than in the one that it replaces.
        self._call = ""
        self._probe = _WaitProbe() if len(span) > 1 and native.sleeps() is not None else None

    def serve(self, signals: Signals, worker: int, home: int) -> None:
        """Answer orders until one says to leave."""
        take, answer = signals.take, signals.answer
        while True:
            lane, word = take(worker, home)
            if word == LEAVE:
                return
            answer(lane, self.handle(lane, word))

    def handle(self, number: int, word: int) -> int:
        """Carry out the order of a lane, and return the word of its reply."""
        lane = self._lanes[number % LANES]
        flags = 0
        try:
            if word > 1 or self._probe:
                flags, parts = self._handle_any(lane, word)
            else:
                parts = self._group.run(lane.usual_work[word])
        except Exception as error:
            flags, parts = FAILED, [pickling.dumps_reply(self._failure(error))]
            lane.journal.set_aside()
            if word <= 1:
                lane.unfinished = functools.partial(self._group.run, lane.usual_work[word])
                self._plan_usual_work(lane)
        self._cells[PHASE] = progress.IDLE  # Not after a `SystemExit`, whose report needs the phase.
        start = lane.journal.finish() if lane.journal.size else 0
        return flags | lane.mailbox.write(parts, start) << SIZE_SHIFT if parts else flags

    def _handle_any(self, lane: _Lane, word: int) -> tuple[int, list[Any]]:
        """Returns the reply's flags and message."""
        self._lane, lane.is_half, probe = lane, bool(word & 1), self._probe
        self._is_step = word <= 1
        if probe:
            probe.start()
        if word > 1:
            parts = self._carry_out(lane.mailbox.read(word >> 1))
        else:
            parts = self._group.run(lane.usual_work[word])
        lane.unfinished = None
        if probe and self._is_step and (waits := probe.stop(lane.is_half)) is not None:
            self._probe = None
            return MOSTLY_WAITS * waits, parts
        return 0, parts

    def _plan_usual_work(self, lane: _Lane) -> None:
        lane.usual_work = [
            self._group.plan_work(lane.number, is_half, {}, lane.journal) for is_half in (False, True)
        ]

    def _failure(self, error: Exception) -> Failure:
        phase = self._progress.cells[PHASE]
        is_in_env = phase not in (progress.START, progress.IDLE, progress.POLICY)
        env = self._span[self._progress.cells[INDEX]] if is_in_env else None
        call = self._call if phase == progress.CALL else progress.NAMES[phase]
        return Failure.capture(error, env, phase, call)

    def _carry_out(self, message: Any, is_new: bool = True) -> list[Any]:
        self._progress.mark(progress.START, 0)  # Unpickling may import, which is not a hang.
        method, args = pickling.loads(message)
        if is_new and method != "rebuild":  # The caller has given up on the orders that failed.
            self._lane.unfinished = None
            self._lane.journal.clear()
        return getattr(self, method)(*args)

    def _build(self, index: int, generation: int = 0) -> Record:
        self._progress.mark(progress.BUILD, index)
        self.surroundings.begin_env(index, generation)
        try:
            env = self._factories[index]()
        finally:
            self.surroundings.note_built(index)
        record = record_for(index, env, self._agents, self._mode)
        self._group.snapshots.note_built(record, self._factories[index])
        find_leaves(record.kind.observation_space, "observation")  # These refuse a space that is too deep.
        find_leaves(record.kind.action_space, "action")
        return record

    def _prepare(self, agents: str, mode: AutoresetMode) -> None:
        self.surroundings.start(self._generation, self._source.load_prologue)
        self._agents, self._mode, self._factories = agents, mode, self._source.load()

    def build(self, agents: str, mode: AutoresetMode) -> list[Any]:
        self._prepare(agents, mode)
        records, owners = self._group.records, dict[int, int]()
        for index, env in enumerate(self._span):
            records[index] = self._build(index)
            built = records[index].kind.env
            if (first := owners.setdefault(id(getattr(built, "unwrapped", built)), env)) != env:
                records[index] = None
                raise ValueError(
                    f"the factories of env {first} and env {env} returned the same object, and they share a "
                    "process: make the env inside the factory, or pass num_workers=len(env_fns)"
                )
        kinds = [record.kind for record in records]
        spaces = [
            share_equal([getattr(x, name) for x in kinds]) for name in ("observation_space", "action_space")
        ]
        found = [
            Description(
                kind.name, kind.size, seen, done, kind.reward_space, kind.agents, snapshots.signature(kind)
            )
            for kind, seen, done in zip(kinds, *spaces)
        ]
        first_env = kinds[0].env
        traits = dict(getattr(first_env, "metadata", {})), getattr(first_env, "render_mode", None)
        return [pickling.dumps((found, *traits))]

    def attach(self, plan: Plan) -> list[Any]:
        self._board = self._open_board(plan)
        self._group.attach(self._board)
        return []

    def advance(self, payloads: dict[int, bytes], is_step: bool) -> list[Any]:
        lane = self._lane
        self._is_step, self._call = is_step, "restore"
        work = self._group.plan_work(lane.number, lane.is_half, payloads, lane.journal)
        try:
            return self._group.run(work)
        except Exception:
            lane.unfinished = functools.partial(self._group.run, work)
            raise

    def roll(self, order: RollOrder) -> list[Any]:
        lane = self._lane
        roller = Roller(self._group, self._board, self._progress, lane.journal, order, self._generation)
        lane.unfinished = roller.run
        return roller.run()

    def call(self, envs: list[int], name: str, arguments: bytes) -> list[Any]:
        def run(record: Record) -> Any:
            attribute = record.kind.get(name)
            if not callable(attribute):
                return attribute
            args, kwargs = pickling.loads(arguments)
            return attribute(*args, **kwargs)

        return self._answer(map(run, self._visit(envs, name)))

    def apply(self, envs: list[int], pickled: bytes) -> list[Any]:
        function = pickling.loads(pickled)
        return self._answer(function(record.kind.env) for record in self._visit(envs, "a call"))

    def snapshot(self, envs: list[int]) -> list[Any]:
        return self._answer(
            self._group.snapshots.take(each, self._group.save(each)) for each in self._visit(envs, "snapshot")
        )

    def set(self, envs: list[int], name: str, values: list[bytes]) -> list[Any]:
        for record, value in zip(self._visit(envs, f"set_attr({name!r})"), values):
            record.kind.set(name, pickling.loads(value))
        return self._answer([None] * len(envs))

    def set_options(self, envs: list[int], values: list[bytes | None]) -> list[Any]:
        for env, value in zip(envs, values):
            record = self._group.records[env - self._span.start]
            record.options, record.direct_reset = value, None
        return self._answer([None] * len(envs))

    def rebuild(
        self,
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
        lane = self._lane
        lane.journal.take_over(journal)
        self._generation = max(self._generation, sum(each.generation for each in replacements.values()))
        time.sleep(delay)
        if self._board is None:
            self._prepare(plan.kind, plan.autoreset_mode)
            self.attach(plan)
        by_index = {env - self._span.start: value for env, value in replacements.items()}
        self._group.rebuild(by_index, lane.journal)
        if is_first:
            for record in self._group.records:
                record.restarted = record.seed = None
        if lane.unfinished:
            return lane.unfinished()
        return self._carry_out(message or _STEP, is_new=False)

    def _visit(self, envs: list[int], call: str) -> Iterator[Record]:
        self._call = call
        for env in envs:  # All first: if one fails, the order is repeated, and no env may be called twice.
            self._group.reset_if_blank(env - self._span.start)
        return (self._group.for_call(env - self._span.start) for env in envs)

    @staticmethod
    def _answer(results: Any) -> list[Any]:
        """Each is pickled at once, so that an error names its env."""
        return [pickling.dumps_reply([pickling.dumps_reply(result) for result in results])]

    def close(self, is_watched: bool = False) -> None:
        for lane in self._lanes:
            lane.unfinished = None
        self._group.close(is_watched)


class _WaitProbe:
    """Finds out, over the first steps, whether the envs mostly wait."""

    def __init__(self) -> None:
        self._totals = self._before = np.zeros(3)
        self._steps = 0.0

    def start(self) -> None:
        self._before = self._clocks()

    def stop(self, is_half: bool) -> bool | None:
        """None until there is a verdict."""
        self._totals = self._totals + self._clocks() - self._before
        self._steps += 0.5 if is_half else 1
        wall, cpu, sleeps = self._totals
        if self._steps < 3 or (wall < 0.01 and self._steps < 20):
            return None
        # A worker that is short of cores also uses little of its time, but it does not sleep.
        return bool(cpu < wall / 2 and sleeps >= 1.5 * self._steps)

    @staticmethod
    def _clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.thread_time(), native.sleeps()])
