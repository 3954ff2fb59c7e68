"""Several envs, which do their tasks one after another."""

import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching import events, pickling
from vecrt.batching.columns import Encoder
from vecrt.batching.compiled import core
from vecrt.batching.records import InfoWriter
from vecrt.board import protocol
from vecrt.board.board import ACTION_DTYPES, Board, Rows
from vecrt.board.journal import Journal
from vecrt.board.protocol import LANES, Replacement
from vecrt.sensing import in_place
from vecrt.system import offspring
from vecrt.worker import progress
from vecrt.worker.errors import CutOff
from vecrt.worker.kinds import Batched, Result, Slot, with_observations
from vecrt.worker.progress import INDEX, PHASE, Progress
from vecrt.worker.record import EnvState, Record
from vecrt.worker.snapshots import Snapshots
from vecrt.worker.surroundings import Surroundings

_FLAGS = ("terminated", "truncated", "ended", "events")  # In the order in which the core takes them.
_AFTER_RESET = events.RESET | events.FRESH | events.VOID
_AFTER_END = events.OVER | events.FRESH
_AFTER_LOSS = _AFTER_END | events.LOST | events.VOID


@dataclass(slots=True)
class Work:
    """The tasks of one order. It is kept if an env raises, since the other lane may go first."""

    envs: range  # By their places in the group.
    payloads: dict[int, bytes]  # By env: what its task needs beside the board.
    journal: Journal
    next: int  # The place of the first env whose task is not done.
    infos: list[Any]  # Those of the envs that were done before the exception.


class Group:
    """The envs of one worker. `build(index, generation)` makes the record of one.

    An env's exception stops the work at that env; after `rebuild`, `run` takes it up from there.
    """

    def __init__(
        self, span: range, build: Callable[[int, int], Record], surroundings: Surroundings, status: Progress
    ) -> None:
        self.surroundings = surroundings
        self.snapshots = Snapshots(surroundings)
        self.span = span
        self.records: list[Any] = [None] * len(span)
        self._build = build
        self._progress = status
        self._cells = status.cells
        self._infos = InfoWriter()
        self._unbuilt: dict[int, Replacement] = {}
        self._places = range(len(span))
        self._lane_places = [self._places[(lane - span.start) % LANES :: LANES] for lane in range(LANES)]

    def attach(self, board: Board) -> None:
        self._board = board
        self._resetting_tasks = {protocol.STEP_AND_RESET}  # After which an env that ends is reset at once.
        if board.plan.autoreset_mode is AutoresetMode.SAME_STEP:
            self._resetting_tasks.add(protocol.STEP)
        self._rows = rows = board.rows(self.span)
        envs = slice(self.span.start, self.span.stop)
        self._tasks, self._slots = board.tasks[envs].data, board.slots[envs].data
        self._previous = board.previous[envs].data
        self._seconds: Any = board.seconds[envs].data
        self._ragged: list[dict[int, Any]] = [{} for _ in board.codecs]  # The latest values, by row.
        self._targets = [Slot(board, slot, self._ragged, self._infos) for slot in range(board.plan.slots)]
        self._actions: list[Any] = []
        # What the core leaves to Python.
        self._general = self._advance, self._finish, self._finish_reset, self.surroundings.enter_to_step
        self._stepper = None
        if core and board.is_plain:
            action_leaves = [
                [cells[rows], codes[rows], np.array(getattr(leaf, "shape", ()), np.intp)]
                for cells, codes, leaf in zip(
                    board.action_cells, board.action_codes, board.action_layout.leaves
                )
            ]
            leaves = board.layout.interleave(
                [x[:, rows] for x in board.leaves], [[x, rows.start] for x in self._ragged]
            )
            self._stepper = core.Stepper(
                board.layout.build(leaves),
                board.action_layout.build(action_leaves),
                ACTION_DTYPES,
                board.columns["rewards"][:, rows],
                tuple(board.columns[name][:, rows] for name in _FLAGS),
                board.infos[:, rows],
                board.tasks[envs],
                board.slots[envs],
                board.seconds[envs],
                self._progress.page,
                EnvState.RUNNING,
                EnvState.ENDED,
                protocol.STEP in self._resetting_tasks,
                self.surroundings.switch,
            )
        self._info_sizes = board.info_sizes.data if core and board.info_sizes is not None else None
        for record in filter(None, self.records):
            record.row = board.plan.edges[self.span[record.index]]

    def plan_work(self, lane: int, is_half: bool, payloads: dict[int, bytes], journal: Journal) -> Work:
        places = self._lane_places[lane] if is_half else self._places
        return Work(places, payloads, journal, places.start, [])

    def run(self, work: Work) -> list[Any]:
        """Do the tasks on the board. Returns the message for what does not fit there, if there is any."""
        self._work = work
        infos = self._infos
        if work.infos:
            infos.records, work.infos = work.infos, []
        try:
            if self._stepper:
                self._stepper.run(self.records, work.next, work.envs.step, self._general)
            else:
                self._advance_all(work)
            return self.report(work) if infos.records or self._ragged else []
        except BaseException:
            work.next = self._cells[INDEX]
            infos.discard(self.records[work.next].row)
            work.infos, infos.records = infos.records, []
            raise

    def _advance_all(self, work: Work) -> None:
        tasks, cells, seconds, before = self._tasks, self._cells, self._seconds, perf_counter()
        self._actions = self._board.get_like_actions(self._rows)
        for index in range(work.next, work.envs.stop, work.envs.step):
            if tasks[index]:
                cells[INDEX] = index
                self.surroundings.enter_to_step(index)
                self._advance(self.records[index])
                seconds[index] += (now := perf_counter()) - before
                self.surroundings.note_step(now - before)
                before = now

    def _advance(self, record: Record) -> None:
        self._cells[PHASE] = progress.STEP
        if (task := self._tasks[record.index]) not in protocol.STEPS:
            self._do_other(record, task)
        elif record.state is EnvState.ENDED:
            early, record.finished = record.finished, None
            self._finish_reset(record, (early[0], early[4]) if early else self._autoreset(record))
        elif record.state is EnvState.FINISHED:
            assert record.finished is not None
            self._finish(record, record.finished, _AFTER_END)
        elif record.state is EnvState.LOST:
            self._report_loss(record)
        else:
            actions, at = self._actions, record.row - self._rows.start
            if not actions:
                actions, at = (
                    self._board.get_actions(record.rows, self._work.payloads.get(self.span[record.index])),
                    0,
                )
            if record.in_place:
                result = self._drawing(record, record.kind.step, self._board.action_layout, actions, at)
            else:
                result = record.kind.step(self._board.action_layout, actions, at)
            self._finish(record, result)

    def _report_loss(self, record: Record) -> None:
        assert record.last is not None
        last, kind, layout = record.last, record.kind, self._board.layout
        had_ended = last.columns["ended"]
        if not isinstance(kind, Batched) or not had_ended.any():
            self._finish(record, kind.lost(layout, last), _AFTER_LOSS)
            return
        # Some rows are due for their reset, and a batched env can only reset all. So those rows show the
        # reset now, and again in the next step, when the others join them.
        first = kind.first(*self._autoreset(record))
        self._finish(
            record, kind.lost(layout, with_observations(layout, last, had_ended, first[0])), _AFTER_LOSS
        )
        record.restarted, record.finished = had_ended, first

    def _finish(self, record: Record, result: Result, shared: int = 0) -> None:
        """Store the result of a step, after a reset if the mode asks for one.

        `shared` has the events that the result itself does not show.
        """
        if not shared and record.kind.is_over(result):
            shared |= _AFTER_END
        if self._tasks[record.index] in self._resetting_tasks:
            over = bool(shared & events.OVER)
            record.kind.store_final(self._targets[self._slots[record.index]], record.row, result, over)
            if over:
                plan = self._board.plan
                if plan.replaces and not record.last:
                    self._work.journal.note(("finished", record.index, result))
                reward = copy.copy(result[1])
                observation, info = self._autoreset(record)
                if plan.replaces and plan.autoreset_mode is AutoresetMode.DISABLED:
                    self._work.journal.note(("passed",))  # A rollout then loses what `step` would.
                result = observation, reward, result[2], result[3], info
                shared |= events.RESET
        self._store(record, result, shared)

    def _finish_reset(self, record: Record, result: tuple[Any, Any]) -> None:
        self._store(record, record.kind.first(*result), _AFTER_RESET)

    def _store(self, record: Record, result: Result, shared: int) -> None:
        """`shared` has the events of the env as a whole."""
        slot, infos = self._slots[record.index], self._infos.records
        target, earlier_infos = self._targets[slot], len(infos)
        over = bool(shared & events.OVER)
        waits = over and not shared & events.RESET
        record.kind.store(target, record.row, result, over, waits)
        record.kind.store_events(target, record.row, shared, waits)
        record.state = EnvState.ENDED if waits else EnvState.RUNNING
        record.infos = infos[earlier_infos:]
        if record.restarted is not None:
            target.columns["events"][record.rows][record.restarted] |= events.RESTARTED
            record.restarted = record.finished = record.last = None
        if self._info_sizes is not None:  # The core's.
            self._info_sizes[slot, record.row] = 0
            record.direct = record.direct or self._direct(record)
            needs_more = record.in_place or record.is_blank or record.options or record.seed is not None
            record.direct_reset = None if needs_more else record.kind.reset

    def _direct(self, record: Record) -> Callable[[Any], Any] | None:
        step = record.kind.known_step or record.kind.find_step()
        return functools.partial(self._drawing, record, step) if step and record.in_place else step

    def _drawing(self, record: Record, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` while the env's observation buffer is its own row."""
        assert record.in_place is not None
        board, slot = self._board, self._slots[record.index]
        in_place.aim(
            record.in_place, in_place.blank(board.layout, [x[slot, record.row, ...] for x in board.leaves])
        )
        try:
            return function(*args, **kwargs)
        finally:
            in_place.aim(record.in_place, None)

    def _autoreset(self, record: Record) -> tuple[Any, Any]:
        return self._reset(
            record, {} if record.options is None else {"options": pickling.loads(record.options)}
        )

    def _reset(self, record: Record, arguments: dict[str, Any]) -> tuple[Any, Any]:
        reset = (
            functools.partial(self._drawing, record, record.kind.reset)
            if record.in_place
            else record.kind.reset
        )
        self._cells[PHASE] = progress.RESET
        is_rebuilt = record.restarted is not None and record.restarted.all()
        has_failed = is_rebuilt and any(value is not None for value in arguments.values())
        if record.seed is not None and arguments.get("seed") is None:
            arguments["seed"] = record.seed
        try:
            result = reset(**arguments)
        except Exception:
            if not has_failed:
                raise
            reset()  # If a new env fails only with the caller's arguments, more restarts would not help.
            self._cells[PHASE] = progress.RETRY
            result = reset(**arguments)
        record.seed, record.is_blank = None, False
        return result

    def _do_other(self, record: Record, task: int) -> None:
        payload = self._work.payloads.get(self.span[record.index], b"")
        if task in (protocol.RESET, protocol.RESTORE):
            self.surroundings.enter(record.index)
        if task == protocol.RESET:
            result = record.kind.first(*self._reset(record, pickling.loads(payload)))
            record.finished = record.last = None
            return self._store(record, result, _AFTER_RESET)
        if task == protocol.ABANDON:
            record.finished = record.last = None
            return self._store(record, record.kind.blank(), _AFTER_LOSS)
        if task == protocol.RESTORE:
            self._cells[PHASE] = progress.CALL
            rows = self.snapshots.restore(record, payload)
        else:
            rows = record.last or self._board.save(self._previous[record.index], record.rows, [])
        self._load(record, rows, clear=task != protocol.KEEP)
        if task == protocol.RECALL:
            self._infos.records += record.infos

    def _load(self, record: Record, rows: Rows, clear: bool) -> None:
        """Write saved rows to the env's slot. `clear` leaves out the reward and the flags."""
        slot = self._slots[record.index]
        for name, column in self._board.columns.items():
            is_result = isinstance(name, str) and name not in ("ended", "alive")
            column[slot, record.rows] = 0 if clear and is_result else rows.columns[name]
        record.kind.last_events = rows.columns["events"] & events.LASTING | events.VOID
        self._board.columns["events"][slot, record.rows] = record.kind.last_events
        for cells, values in zip(self._ragged, rows.ragged):
            cells.update(enumerate(values, record.row))
        if self._info_sizes is not None:
            self._info_sizes[slot, record.row] = 0

    def save(self, record: Record) -> Rows:
        """The env's latest results."""
        return record.last or self._board.save(
            self._slots[record.index], record.rows, self.ragged_values(record.rows)
        )

    def ragged_values(self, rows: slice) -> list[list[Any]]:
        """The latest of each ragged leaf."""
        return [[cells[row] for row in range(rows.start, rows.stop)] for cells in self._ragged]

    def report(self, work: Work) -> list[Any]:
        """The message with the ragged values of the envs that had a task, and the infos that are not sent."""
        encoder, columns = Encoder(), []
        if self._ragged:
            done = [self.records[index] for index in work.envs if self._tasks[index]]
            is_whole = len(done) == len(self.records)
            rows = (
                range(self._rows.start, self._rows.stop) if is_whole else [row for _, row in _rows_of(done)]
            )
        for codec, cells in zip(self._board.codecs, self._ragged):
            try:
                columns.append(codec.encode([cells[row] for row in rows], encoder))
            except Exception:
                for index, row in _rows_of(done):  # Find the env that is at fault.
                    self._progress.mark(progress.OBSERVE, index)
                    codec.encode([cells[row]], Encoder())
                raise
        return encoder.finish((columns, self._infos.finish()))

    def rebuild(self, replacements: dict[int, Replacement], journal: Journal) -> None:
        """Replace envs. The next step of each reports the loss, and its next reset takes the new seed."""
        self._unbuilt.update(replacements)
        finished: dict[int, Result] = {}
        for name, *entry in journal.read().notes:
            finished = {**finished, entry[0]: entry[1]} if name == "finished" else {}
        for index, replacement in list(self._unbuilt.items()):
            self._retire(index)
            record = self._build(index, replacement.generation)
            for name, value in replacement.attributes.items():
                record.kind.set(name, pickling.loads(value))
            record.row = self._board.plan.edges[self.span[index]]
            record.seed, record.options = replacement.seed, replacement.options
            record.restarted = np.ones(record.kind.size, np.bool_)
            record.finished = finished.get(index)
            if replacement.rows is not None:
                self.inherit(record, replacement.rows)
            self.records[index] = record
            del self._unbuilt[index]

    def _retire(self, index: int) -> None:
        """Close an env that is to be rebuilt. End what it has started, also in a constructor that failed."""
        old, self.records[index] = self.records[index], None
        self._progress.mark(progress.CLOSE, index)
        if old is not None:
            self.surroundings.enter(index)
            with contextlib.suppress(Exception):  # It has failed already, and that error was reported.
                old.kind.close()
            with offspring.pipes_closed():
                del old
        self._progress.mark(progress.BUILD, index)
        self.surroundings.end_processes_of(index, progress.CLOSE_SECONDS)

    @staticmethod
    def inherit(record: Record, rows: Rows) -> None:
        """Let a rebuilt env go on from the last results of the one that it replaces."""
        record.last, record.is_blank = rows, True
        record.kind.last_events = rows.columns["events"]
        if record.finished:
            record.state = EnvState.FINISHED
        else:
            record.state = EnvState.ENDED if rows.columns["ended"].all() else EnvState.LOST

    def reset_if_blank(self, index: int) -> None:
        """A rebuilt env is reset before a call, since `render` and the like need an episode."""
        record = self.records[index]
        if record.is_blank:
            self._progress.mark(progress.RESET, index)
            self.surroundings.enter(index)
            options = {} if record.options is None else {"options": pickling.loads(record.options)}
            record.kind.reset(seed=record.seed, **options)  # Its autoreset repeats this one.
            record.is_blank = False

    def for_call(self, index: int) -> Record:
        record = self.records[index]
        self._progress.mark(progress.CALL, index)
        self.surroundings.enter(index)
        record.direct = record.kind.known_step = None  # The call may replace `step`.
        return record

    def close(self, is_watched: bool) -> None:
        """With `is_watched` the caller sees which env is closing. A crash's report needs the old phase."""
        for record in filter(None, self.records):
            if is_watched:
                self._progress.mark(progress.CLOSE, record.index)
            try:
                self.surroundings.enter(record.index)
                record.kind.close()
            except CutOff:
                pass  # The caller names it.
            except Exception:
                traceback.print_exc()  # The other envs must still be closed.
        self.surroundings.close()
        self.records = []
        self._stepper = None


def _rows_of(records: list[Record]) -> Iterator[tuple[int, int]]:
    return ((record.index, row) for record in records for row in range(record.row, record.rows.stop))
