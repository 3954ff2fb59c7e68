"""The envs of one worker: running their tasks and calls, replacing them and closing them."""

import contextlib
import functools
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from vecrt.batching import pickling
from vecrt.batching.columns import Encoder
from vecrt.batching.padding import Padding
from vecrt.batching.records import InfoWriter
from vecrt.board.board import Board, Rows
from vecrt.board.protocol import Replacement
from vecrt.system import offspring
from vecrt.worker import progress
from vecrt.worker.building import Builder
from vecrt.worker.errors import CutOff
from vecrt.worker.executors.base import Executor, Job
from vecrt.worker.kinds import Result, layers
from vecrt.worker.lane import Lane, Work
from vecrt.worker.progress import INDEX, Progress
from vecrt.worker.record import EnvState, Record
from vecrt.worker.snapshots import Snapshots
from vecrt.worker.surroundings import Surroundings
from vecrt.worker.tasks import BoardPart, TaskRunner

_UNWATCHED_CLOSE_SECONDS = 1.0  # After a crash the caller is waiting for its error.


class Group:
    """The envs take their turns one after another, unless there is an `executor`.

    An env's exception stops the work at that env. After `rebuild`, `run` takes it up from there.
    """

    def __init__(self, span: range, builder: Builder, surroundings: Surroundings, status: Progress) -> None:
        self.span = span
        self.surroundings = surroundings
        self.snapshots = Snapshots(surroundings)
        self.records: list[Any] = [None] * len(span)
        self.executor: Executor | None = None
        self._builder = builder
        self._progress = status
        self._marks = [status] * len(span)  # Where each env shows what it is doing.
        self._unbuilt: dict[int, Replacement] = {}
        self._runners: list[TaskRunner] = []
        self._paddings: dict[tuple[int, int | None], Padding] = {}  # By task and label.
        # For each env, a range with only its place. The core takes a start and a stride, and no stop.
        self._only = [range(index, len(span), len(span)) for index in range(len(span))]

    def use(self, executor: Executor) -> None:
        """Let the envs wait at the same time. Call this before `attach`."""
        self.executor = executor
        self._marks = executor.marks

    def attach(self, board: Board) -> None:
        self._board = board
        self._part = BoardPart(board, self.span)
        marks = self._marks if self.executor else [self._progress]
        self._runners = [TaskRunner(self._part, mark, self.surroundings, self.snapshots) for mark in marks]
        for record in filter(None, self.records):
            self._place(record)

    def _place(self, record: Record) -> None:
        """Give an env its rows."""
        plan = self._board.plan
        record.row = plan.edges[self.span[record.index]]
        if plan.padding is None:
            return
        paddings = []
        for row in range(record.row, record.rows.stop):
            task = plan.padding.task_of_row[row]
            label = plan.padding.label_of_row[row] if plan.padding.label_of_row else None
            key = (task, label)
            if key not in self._paddings:
                self._paddings[key] = Padding(plan.padding, task, label)
            paddings.append(self._paddings[key])
        record.kind.pad(paddings, plan.observation_space)
        record.in_place = None

    def _run_each(self, lane: Lane, places: Sequence[int], job: Job) -> None:
        if self.executor is None or lane.is_single:
            for index in places:
                job(index)
        elif failures := self.executor.run_all(places, job):
            failures[0].raise_in(lane.progress)

    def run(self, work: Work) -> list[Any]:
        """Do the tasks on the board. Returns the message for what does not fit there, if there is any."""
        if self.executor is not None:
            return self._run_single(work) if work.lane.is_single else self._run_together(work, self.executor)
        runner = self._runners[0]
        infos = runner.infos
        if work.infos:
            infos.records, work.infos = work.infos, []
        try:
            runner.run(self.records, work, work.left)
            return self.report(work, infos) if infos.records or self._part.ragged else []
        except BaseException:
            self._note_failure(work, infos)
            raise

    def _note_failure(self, work: Work, infos: InfoWriter) -> None:
        index = self._progress.cells[INDEX]
        if self._progress.cells[progress.PHASE] == progress.OBSERVE:  # The envs after it are done.
            work.left = self._only[index]
        else:
            work.left = range(index, work.left.stop, work.left.step)
        infos.discard(self.records[index].rows)
        work.infos, infos.records = infos.records, []

    def _run_task(self, work: Work, index: int) -> None:
        """Do one env's task, as a job of the executor."""
        assert self.executor is not None
        runner = self._runners[index]
        runner.infos.records = []
        if self.executor.gate is None:
            runner.run(self.records, work, self._only[index])
        else:
            with self.executor.gate:
                runner.run(self.records, work, self._only[index])
        self.surroundings.check_draws(index)

    def _run_single(self, work: Work) -> list[Any]:
        index = work.places.start
        self._run_task(work, index)
        infos = self._runners[index].infos
        return self.report(work, infos) if infos.records or self._part.ragged else []

    def _run_together(self, work: Work, executor: Executor) -> list[Any]:
        """Several envs may fail at once. Each failure is raised by a call of its own."""
        places = [index for index in work.places if self._part.tasks[index]]
        if not work.failures:
            work.failures = executor.run_all(work.again or places, functools.partial(self._run_task, work))
            work.again = []
        if work.failures:
            failure = work.failures.pop(0)
            work.again.append(failure.place)
            failure.raise_in(self._progress)
        infos = InfoWriter()
        for index in places:
            infos.records += self._runners[index].infos.records
        try:
            return self.report(work, infos) if infos.records or self._part.ragged else []
        except Exception:
            work.again = [self._progress.cells[INDEX]]
            raise

    def report(self, work: Work, infos: InfoWriter) -> list[Any]:
        """The message with the ragged values of the envs that had a task, and the infos that are not sent."""
        encoder, columns = Encoder(), []
        if self._part.ragged:
            done = [self.records[index] for index in work.places if self._part.tasks[index]]
            rows: Sequence[int] = range(self._part.rows.start, self._part.rows.stop)
            if len(done) < len(self.records):
                rows = [row for _, row in _rows_of(done)]
        for codec, values in zip(self._board.codecs, self._part.ragged):
            try:
                columns.append(codec.encode([values[row] for row in rows], encoder))
            except Exception:
                for index, row in _rows_of(done):  # Find the env that is at fault.
                    work.lane.progress.mark(progress.OBSERVE, index)
                    codec.encode([values[row]], Encoder())
                raise
        return encoder.finish((columns, infos.finish()))

    def save(self, record: Record) -> Rows:
        """The env's latest results."""
        slot = self._part.slots[record.index]
        return record.last or self._board.save(slot, record.rows, self.ragged_values(record.rows))

    def ragged_values(self, rows: slice) -> list[list[Any]]:
        """The latest of each ragged leaf."""
        return [[values[row] for row in range(rows.start, rows.stop)] for values in self._part.ragged]

    def build_all(self, lane: Lane) -> None:
        def build(index: int) -> None:
            self.records[index] = self._build(index, generation=0)

        self._build_each(lane, range(len(self.span)), build)

    def _build_each(self, lane: Lane, places: Sequence[int], build: Callable[[int], None]) -> None:
        """The first is built alone, since threads that import one package can get in each other's way."""
        self._run_each(lane, places[:1], build)
        self._run_each(lane, places[1:], build)

    def _build(self, index: int, generation: int) -> Record:
        self._marks[index].mark(progress.BUILD, index)
        self.surroundings.begin_env(index, generation)
        factory = self._builder.factories[index]
        try:
            env = self.executor.construct(factory) if self.executor else factory()
        finally:
            self.surroundings.note_built(index)
        record = self._builder.record_for(index, env)
        self.snapshots.note_built(record, factory)
        return record

    def rebuild(self, lane: Lane, replacements: dict[int, Replacement]) -> None:
        """Replace envs. The next step of each reports the loss, and its next reset takes the new seed."""
        self._unbuilt.update(replacements)
        owed = _owed_steps(lane.journal.read().notes)
        places = list(replacements if lane.is_single else self._unbuilt)
        self._build_each(lane, places, lambda index: self._rebuild(index, owed.get(index)))

    def _rebuild(self, index: int, owed_result: Result | None) -> None:
        replacement = self._unbuilt[index]
        self._retire(index)
        record = self._build(index, replacement.generation)
        for name, value in replacement.attributes.items():
            record.kind.set(name, pickling.loads(value))
        self._place(record)
        if replacement.mask_key:
            record.kind.report_masks(replacement.mask_key)
        record.seed = replacement.seed
        record.options = replacement.options
        record.restarted = np.ones(record.kind.size, np.bool_)
        record.owed_result = owed_result
        if replacement.rows is not None:
            self.inherit(record, replacement.rows)
        self.records[index] = record
        del self._unbuilt[index]

    def _retire(self, index: int) -> None:
        """Close an env that is to be rebuilt. End what it has started, also in a constructor that failed."""
        old, self.records[index] = self.records[index], None
        self._marks[index].mark(progress.CLOSE, index)
        if old is not None:
            self.surroundings.enter(index)
            with contextlib.suppress(Exception):  # It has failed already, and that error was reported.
                old.kind.close()
            if self.executor:
                self.executor.stop_tasks_of(layers(old.kind.env))
            with offspring.pipes_closed():
                del old
        self._marks[index].mark(progress.BUILD, index)
        sleep = self.executor.sleep if self.executor else time.sleep
        self.surroundings.end_processes_of(index, progress.CLOSE_SECONDS, sleep)

    @staticmethod
    def inherit(record: Record, rows: Rows) -> None:
        """Let a rebuilt env go on from the last results of the one that it replaces."""
        record.last, record.is_blank = rows, True
        record.kind.last_events = rows.columns["events"]
        if record.owed_result:
            record.state = EnvState.OWES_LAST_STEP
        else:
            record.state = EnvState.ENDED if rows.columns["ended"].all() else EnvState.LOST

    def call_each(self, lane: Lane, calls: Sequence[tuple[int, Callable[[Record], Any]]]) -> list[Any]:
        """Run pairs of an env's place and a function of its record, and return their results."""
        # All resets come first: if one fails, the order is repeated, and no env may be called twice.
        places = [index for index, _ in calls]
        blank = [index for index in dict.fromkeys(places) if self.records[index].is_blank]
        self._run_each(lane, blank, self._reset_blank)

        results: list[Any] = [None] * len(calls)
        positions: dict[int, deque[int]] = defaultdict(deque)  # By place, since an env may be named twice.
        for position, index in enumerate(places):
            positions[index].append(position)

        def call(index: int) -> None:
            position = positions[index].popleft()
            results[position] = self._call(index, calls[position][1])

        self._run_each(lane, places, call)
        return results

    def _reset_blank(self, index: int) -> None:
        """A rebuilt env is reset before a call, since `render` and the like need an episode."""
        record = self.records[index]
        self._marks[index].mark(progress.RESET, index)
        self.surroundings.enter(index)
        options = {} if record.options is None else {"options": pickling.loads(record.options)}
        record.kind.reset(seed=record.seed, **options)  # Its autoreset repeats this one.
        record.is_blank = False

    def _call(self, index: int, function: Callable[[Record], Any]) -> Any:
        record = self.records[index]
        self._marks[index].mark(progress.CALL, index)
        self.surroundings.enter(index)
        record.direct = record.kind.known_step = None  # The call may replace `step`.
        return function(record)

    def close(self, is_watched: bool) -> None:
        """With `is_watched` the caller sees which env is closing. A crash's report needs the old phase."""
        if self.executor is not None:
            self._close_together(self.executor, is_watched)
        else:
            for index in range(len(self.records)):
                if is_watched and self.records[index]:
                    self._progress.mark(progress.CLOSE, index)
                self._close_env(index)
        self.surroundings.close()
        self.records = []
        self._runners = []

    def _close_env(self, index: int) -> None:
        if self.records[index] is None:
            return
        try:
            self.surroundings.enter(index)
            self.records[index].kind.close()
        except CutOff:
            pass  # The caller names it.
        except Exception:
            traceback.print_exc()  # The other envs must still be closed.

    def _close_together(self, executor: Executor, is_watched: bool) -> None:
        """All start to close at once. The caller times the first that has not finished."""
        begun: set[int] = set()
        left = dict.fromkeys(range(len(self.records)))

        def close(index: int) -> None:
            begun.add(index)
            self._close_env(index)
            left.pop(index, None)
            executor.wake()

        executor.start_closing(close)
        if not is_watched:
            executor.wait_until(lambda: not left, _UNWATCHED_CLOSE_SECONDS)
            executor.close()
            return
        for index in list(left):
            self._progress.mark(progress.CLOSE, index)
            try:
                executor.wait_until(functools.partial(_lacks, left, index))
            except CutOff:
                for late in list(begun):
                    left.pop(late, None)
        executor.close()


def _lacks(places: dict[int, None], index: int) -> bool:
    return index not in places


def _owed_steps(notes: list[Any]) -> dict[int, Result]:
    """From a journal: by place, the last steps of episodes whose results have not been delivered."""
    owed: dict[int, Result] = {}
    for name, *entry in notes:
        if name == "finished":
            index, result = entry
            owed[index] = result
        elif name == "passed":
            (index,) = entry
            owed.pop(index, None)
        else:
            owed.clear()
    return owed


def _rows_of(records: list[Record]) -> Iterator[tuple[int, int]]:
    return ((record.index, row) for record in records for row in range(record.row, record.rows.stop))
