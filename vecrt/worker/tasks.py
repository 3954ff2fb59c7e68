"""Doing an env's task, and putting its result on the board."""

import copy
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching import events, pickling
from vecrt.batching.compiled import core
from vecrt.batching.records import InfoWriter
from vecrt.board import protocol
from vecrt.board.actions import DTYPES
from vecrt.board.board import Board, Rows
from vecrt.sensing import in_place
from vecrt.worker import progress
from vecrt.worker.kinds import Batched, Result, Slot, with_observations
from vecrt.worker.lane import Work
from vecrt.worker.progress import INDEX, PHASE, Progress
from vecrt.worker.record import EnvState, Record
from vecrt.worker.snapshots import Snapshots
from vecrt.worker.surroundings import Surroundings

_FLAGS = ("terminated", "truncated", "ended", "events")  # In the order in which the core takes them.
_AFTER_RESET = events.RESET | events.FRESH | events.VOID
_AFTER_END = events.OVER | events.FRESH
_AFTER_LOSS = _AFTER_END | events.LOST | events.VOID


class BoardPart:
    """The part of the board that belongs to the envs in `span`. Their cells are indexed by their places.

    Attributes:
        ragged: For each ragged leaf, its latest values by row.
        resetting_tasks: Those after which an env that ends is reset at once.
    """

    def __init__(self, board: Board, span: range) -> None:
        envs = protocol.as_slice(span)
        self.board = board
        self.span = span
        self.rows = board.rows(span)
        self.tasks = board.tasks[envs].data
        self.slots = board.slots[envs].data
        self.previous = board.previous[envs].data
        self.seconds: Any = board.seconds[envs].data
        self.ragged: list[dict[int, Any]] = [{} for _ in board.codecs]
        self.targets = [Slot(board, slot, self.ragged, InfoWriter()) for slot in range(board.plan.slots)]
        self.resetting_tasks = {protocol.STEP_AND_RESET}
        if board.plan.autoreset_mode is AutoresetMode.SAME_STEP:
            self.resetting_tasks.add(protocol.STEP)

    @functools.cached_property
    def _observation_cells(self) -> Any:
        """Nested like the space: an array for each fixed leaf, and a list for each ragged one."""
        layout = self.board.layout
        fixed = [leaf[:, self.rows] for leaf in self.board.leaves]
        ragged = [[values, self.rows.start] for values in self.ragged]
        return layout.build(layout.interleave(fixed, ragged))

    @functools.cached_property
    def _action_cells(self) -> Any:
        """Nested like the space: for each leaf its cells, its codes and its shape."""
        layout, area = self.board.action_layout, self.board.actions
        leaves = [
            [cells[self.rows], codes[self.rows], np.array(getattr(leaf, "shape", ()), np.intp)]
            for cells, codes, leaf in zip(area.cells, area.codes, layout.leaves)
        ]
        return layout.build(leaves)

    def make_stepper(self, status: Progress, surroundings: Surroundings) -> "core.Stepper | None":
        """The compiled core's loop over these envs, or None if it cannot step them."""
        board, rows, envs = self.board, self.rows, protocol.as_slice(self.span)
        if not core or not board.is_plain:
            return None
        return core.Stepper(  # It takes no keywords. `_core.pyi` names these.
            self._observation_cells,
            self._action_cells,
            DTYPES,
            board.columns["rewards"][:, rows],
            tuple(board.columns[name][:, rows] for name in _FLAGS),
            board.infos[:, rows],
            board.tasks[envs],
            board.slots[envs],
            board.seconds[envs],
            status.page,
            EnvState.RUNNING,
            EnvState.ENDED,
            protocol.STEP in self.resetting_tasks,
            surroundings.switch,
        )


class TaskRunner:
    """Does the tasks of envs, one after another. A worker has one, or with an executor one for each env.

    Attributes:
        infos: Those that do not fit on the board.
    """

    def __init__(
        self, part: BoardPart, status: Progress, surroundings: Surroundings, snapshots: Snapshots
    ) -> None:
        self.infos = InfoWriter()
        self._part = part
        self._board = board = part.board
        self._span = part.span
        self._tasks = part.tasks
        self._slots = part.slots
        self._cells = status.cells
        self._surroundings = surroundings
        self._snapshots = snapshots
        self._targets = [slot.with_infos(self.infos) for slot in part.targets]
        self._actions: list[Any] = []
        self._info_sizes = board.info_sizes.data if core and board.info_sizes is not None else None
        self._stepper = part.make_stepper(status, surroundings)
        # What the core leaves to Python.
        self._general = self._advance, self._finish, self._finish_reset, surroundings.enter_to_step

    def run(self, records: list[Record], work: Work, places: range) -> None:
        """Do the tasks of the envs at `places`, which is a range that runs to the end of the group."""
        self._work = work
        if self._stepper:
            self._stepper.run(records, places.start, places.step, self._general)
            return
        tasks, cells, seconds = self._tasks, self._cells, self._part.seconds
        before = perf_counter()
        self._actions = self._board.actions.get_if_alike(self._part.rows) if len(places) > 1 else []
        for index in places:
            if tasks[index]:
                cells[INDEX] = index
                self._surroundings.enter_to_step(index)
                self._advance(records[index])
                now = perf_counter()
                seconds[index] += now - before
                self._surroundings.note_step(now - before)
                before = now

    def _advance(self, record: Record) -> None:
        self._cells[PHASE] = progress.STEP
        task = self._tasks[record.index]
        if task not in protocol.STEPS:
            self._do_other(record, task)
        elif record.state is EnvState.ENDED:
            if record.owed_result is None:
                self._finish_reset(record, self._autoreset(record))
            else:  # It was reset early, in `_report_loss`.
                observation, _, _, _, info = record.owed_result
                record.owed_result = None
                self._finish_reset(record, (observation, info))
        elif record.state is EnvState.OWES_LAST_STEP:
            assert record.owed_result is not None
            self._finish(record, record.owed_result, _AFTER_END)
        elif record.state is EnvState.LOST:
            self._report_loss(record)
        else:
            self._finish(record, self._step(record))

    def _step(self, record: Record) -> Result:
        if self._actions:
            actions, at = self._actions, record.row - self._part.rows.start
        else:
            payload = self._work.payloads.get(self._span[record.index])
            actions, at = self._board.actions.get(record.rows, payload), 0
        if record.in_place:
            return self._call_with_board_buffer(
                record, record.kind.step, self._board.action_layout, actions, at
            )
        return record.kind.step(self._board.action_layout, actions, at)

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
        shown = with_observations(layout, last, had_ended, first[0])
        self._finish(record, kind.lost(layout, shown), _AFTER_LOSS)
        record.restarted = had_ended
        record.owed_result = first

    def _finish(self, record: Record, result: Result, env_events: int = 0) -> None:
        """Store the result of a step, after a reset if the mode asks for one.

        `env_events` has the events that the result itself does not show.
        """
        if not env_events and record.kind.is_over(result):
            env_events |= _AFTER_END
        if self._tasks[record.index] in self._part.resetting_tasks:
            over = bool(env_events & events.OVER)
            record.kind.store_final(self._targets[self._slots[record.index]], record.row, result, over)
            if over:
                plan = self._board.plan
                if plan.replaces and not record.last:
                    self._work.lane.journal.note(("finished", record.index, result))
                reward = copy.copy(result[1])
                observation, info = self._autoreset(record)
                if plan.replaces and plan.autoreset_mode is AutoresetMode.DISABLED:
                    # A rollout then loses what `step` would.
                    self._work.lane.journal.note(("passed", record.index))
                result = observation, reward, result[2], result[3], info
                env_events |= events.RESET
        self._store(record, result, env_events)

    def _finish_reset(self, record: Record, result: tuple[Any, Any]) -> None:
        self._store(record, record.kind.first(*result), _AFTER_RESET)

    def _store(self, record: Record, result: Result, env_events: int) -> None:
        """`env_events` has the events of the env as a whole."""
        slot, infos = self._slots[record.index], self.infos.records
        target, earlier_infos = self._targets[slot], len(infos)
        over = bool(env_events & events.OVER)
        awaits_reset = over and not env_events & events.RESET
        record.kind.store(target, record.row, result, over, awaits_reset)
        record.kind.store_events(target, record.row, env_events, awaits_reset)
        record.state = EnvState.ENDED if awaits_reset else EnvState.RUNNING
        record.infos = infos[earlier_infos:]
        if record.restarted is not None:
            target.columns["events"][record.rows][record.restarted] |= events.RESTARTED
            record.restarted = record.owed_result = record.last = None
        if self._info_sizes is not None:  # The core's.
            self._info_sizes[slot, record.row] = 0
            record.direct = record.direct or self._direct(record)
            needs_more = record.in_place or record.is_blank or record.options or record.seed is not None
            record.direct_reset = None if needs_more else record.kind.reset

    def _direct(self, record: Record) -> Callable[[Any], Any] | None:
        step = record.kind.known_step or record.kind.find_step()
        if step and record.in_place:
            return functools.partial(self._call_with_board_buffer, record, step)
        return step

    def _call_with_board_buffer(
        self, record: Record, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call `function` while the env's observation buffer is its own row."""
        assert record.in_place is not None
        board, slot = self._board, self._slots[record.index]
        cells = [leaf[slot, record.row, ...] for leaf in board.leaves]
        in_place.aim(record.in_place, in_place.blank(board.layout, cells))
        try:
            return function(*args, **kwargs)
        finally:
            in_place.aim(record.in_place, None)

    def _autoreset(self, record: Record) -> tuple[Any, Any]:
        arguments = {} if record.options is None else {"options": pickling.loads(record.options)}
        return self._reset(record, arguments)

    def _reset(self, record: Record, arguments: dict[str, Any]) -> tuple[Any, Any]:
        reset: Callable[..., tuple[Any, Any]] = record.kind.reset
        if record.in_place:
            reset = functools.partial(self._call_with_board_buffer, record, reset)
        self._cells[PHASE] = progress.RESET
        is_rebuilt = record.restarted is not None and record.restarted.all()
        may_be_bad_arguments = is_rebuilt and any(value is not None for value in arguments.values())
        if record.seed is not None and arguments.get("seed") is None:
            arguments["seed"] = record.seed
        try:
            result = reset(**arguments)
        except Exception:
            if not may_be_bad_arguments:
                raise
            reset()  # If a new env fails only with the caller's arguments, more restarts would not help.
            self._cells[PHASE] = progress.RETRY
            result = reset(**arguments)
        record.seed, record.is_blank = None, False
        return result

    def _do_other(self, record: Record, task: int) -> None:
        payload = self._work.payloads.get(self._span[record.index], b"")
        if task in (protocol.RESET, protocol.RESTORE):
            self._surroundings.enter(record.index)
        if task == protocol.RESET:
            result = record.kind.first(*self._reset(record, pickling.loads(payload)))
            record.owed_result = record.last = None
            return self._store(record, result, _AFTER_RESET)
        if task == protocol.ABANDON:
            record.owed_result = record.last = None
            return self._store(record, record.kind.blank(), _AFTER_LOSS)
        if task == protocol.RESTORE:
            self._cells[PHASE] = progress.CALL
            rows = self._snapshots.restore(record, payload)
        else:
            rows = record.last or self._board.save(self._part.previous[record.index], record.rows, [])
        self._load(record, rows, clear=task != protocol.KEEP)
        if task == protocol.RECALL:
            self.infos.records += record.infos

    def _load(self, record: Record, rows: Rows, clear: bool) -> None:
        """Write saved rows to the env's slot. `clear` leaves out the reward and the flags."""
        slot = self._slots[record.index]
        for name, column in self._board.columns.items():
            is_result = isinstance(name, str) and name not in ("ended", "alive")
            column[slot, record.rows] = 0 if clear and is_result else rows.columns[name]
        record.kind.last_events = rows.columns["events"] & events.LASTING | events.VOID
        self._board.columns["events"][slot, record.rows] = record.kind.last_events
        for cells, values in zip(self._part.ragged, rows.ragged):
            cells.update(enumerate(values, record.row))
        if self._info_sizes is not None:
            self._info_sizes[slot, record.row] = 0
