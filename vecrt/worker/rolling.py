"""A rollout inside one worker: the policy acts on the worker's own envs, and waits for nobody."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt import tensors
from vecrt.acting.actor import Actor
from vecrt.acting.loop import act_until_done
from vecrt.acting.recording import Piece, Recording
from vecrt.acting.rolling import RolloutJob, RolloutSpec
from vecrt.acting.state import Carried
from vecrt.batching.batch import Batch
from vecrt.batching.records import InfoWriter
from vecrt.board import journal as journals
from vecrt.board import protocol
from vecrt.board.board import Board, Rows
from vecrt.board.reading import Reader
from vecrt.worker import progress
from vecrt.worker.group import Group
from vecrt.worker.lane import Lane, Work
from vecrt.worker.policies.copies import PolicyCopy


@dataclass(frozen=True)
class RollOrder:
    policy: bytes
    steps: int
    carried: Carried  # Of this worker's rows.
    info_keys: tuple[str, ...]
    device: str | None


class Share(NamedTuple):
    """One worker's part of a rollout."""

    recording: Recording
    carried: Carried
    first_state: Any


class _Checkpoint(NamedTuple):
    """What the journal's arrays do not tell about one time, after its actions were chosen."""

    time: int
    carried: Carried
    pieces: list[Piece]  # Those since the last checkpoint.
    rows: Rows  # The envs' results, without the observations' arrays.


def spec_for(board: Board, steps: int, info_keys: tuple[str, ...]) -> RolloutSpec:
    resets_at_once = board.plan.autoreset_mode is not AutoresetMode.NEXT_STEP
    return RolloutSpec(
        layout=board.layout,
        action_layout=board.action_layout,
        steps=steps,
        resets_at_once=resets_at_once,
        info_keys=info_keys,
        marks_autoreset=board.plan.marks_autoreset,
        takes_turns=board.plan.takes_turns,
    )


def step_task(spec: RolloutSpec) -> int:
    return protocol.STEP_AND_RESET if spec.resets_at_once else protocol.STEP


def read_share(reply: Any, steps: int) -> Share:
    """The share's arrays are views of `reply`."""
    contents = journals.read(journals.split_reply(reply)[0])
    _, pieces, carried, first_state = contents.notes[-1]
    recording = Recording(steps, len(carried.stale))
    recording.columns.update(contents.arrays)
    recording.pieces += pieces
    return Share(recording, carried, first_state)


class Roller:
    """The envs of one worker, for the acting loop.

    Every step goes to the slot that the caller chose, and from there into arrays in the journal, which
    becomes the reply. If envs may be replaced, each step also adds a checkpoint to the journal, from which
    a new worker goes on.
    """

    def __init__(
        self,
        group: Group,
        board: Board,
        lane: Lane,
        order: RollOrder,
        generation: int,
    ) -> None:
        """`generation` tells this worker apart from the workers that it has replaced."""
        self._group = group
        self._board = board
        self._lane = lane
        self._progress = status = lane.progress
        self._journal = journal = lane.journal
        self._reader = Reader(board)
        self._rows = board.rows(group.span)
        self._size = self._rows.stop - self._rows.start
        self._slot = int(board.slots[group.span.start])
        self._tasks = board.tasks[protocol.as_slice(group.span)]

        status.mark(progress.POLICY, 0)
        group.surroundings.enter(group.surroundings.host)
        spec = spec_for(board, order.steps, order.info_keys)
        self._step_task = step_task(spec)
        self._policy = PolicyCopy(order.policy, stream=(group.span.start, generation))
        self._actor = Actor(
            self._policy.runnable(),
            board.layout,
            board.action_layout,
            order.carried,
            device=tensors.open_device(order.device),
            first_row=self._rows.start,
            takes_turns=spec.takes_turns,
        )
        self._recording = Recording(order.steps, self._size, allocate=journal.allocate)
        self._job = RolloutJob(spec, self, self._actor, self._recording)
        self._checkpoint: _Checkpoint | None = None
        self._noted_pieces = 0
        self._take_up(journal.read())
        self._start(self._step_task if self._checkpoint else protocol.RECALL, {})

    def _take_up(self, contents: journals.Contents) -> None:
        """Go on from the last checkpoint of a worker that was lost, if it left any."""
        checkpoints = [note[1] for note in contents.notes if note[0] == "checkpoint"]
        if not checkpoints:
            self._journal.clear()
            return
        self._checkpoint = last = checkpoints[-1]
        self._recording.columns.update(contents.arrays)
        self._recording.pieces += [piece for each in checkpoints for piece in each.pieces]
        self._noted_pieces = len(self._recording.pieces)
        self._job.times[:] = last.time + 1
        self._actor.take_up(last.carried)

    def run(self) -> list[Any]:
        """Return the rest of the reply. After an env's exception and its rebuild, this goes on from there."""
        if self._checkpoint:
            self._inform_rebuilt_envs(self._checkpoint)
        act_until_done(self, self._actor, self._job)
        self._policy.check_unchanged(self._actor.observations_for_policy(self._last_batch))
        first_state = self._actor.first_state(self._recording)
        self._journal.note(("share", self._recording.pieces, self._actor.carried(), first_state))

        return self._journal.as_reply(self._group.report(self._work, InfoWriter()))

    def _inform_rebuilt_envs(self, checkpoint: _Checkpoint) -> None:
        """Give rebuilt envs their last results. The caller knows only the results from before the rollout."""
        layout = self._board.layout
        leaves = {
            number: self._recording.columns["observations", layout.leaves.index(leaf)][checkpoint.time].copy()
            for number, leaf in enumerate(layout.fixed)
        }
        rows = Rows(checkpoint.rows.columns | leaves, checkpoint.rows.ragged)
        for record in self._group.records:
            if record.last is not None:
                first = record.row - self._rows.start
                self._group.inherit(record, rows.part(slice(first, first + record.kind.size)))

    def _start(self, task: int, payloads: dict[int, bytes]) -> None:
        self._tasks[:] = task
        self._work = Work.of(self._lane, payloads)

    def receive(self) -> Batch:
        parts = self._group.run(self._work)
        self._progress.mark(progress.POLICY, 0)
        self._progress.cells[progress.TICKS] += 1
        self._group.surroundings.enter_to_step(self._group.surroundings.host)
        if parts:
            batch = self._reader.read_replies(self._slot, self._rows, [b"".join(parts)])
        else:
            batch = self._reader.read(self._slot, self._rows)
        batch.rows = slice(0, self._size)
        self._last_batch = batch
        return batch

    def send(self, batch: Batch, actions: Any, wanted: np.ndarray | None) -> None:
        sent = self._board.actions.put(actions, self._rows, self._size)
        payloads = self._board.actions.divide_sent(sent, self._group.span) if sent else {}
        self._start(self._step_task, payloads)
        if self._board.plan.replaces:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        columns = {
            name: column[self._slot, self._rows].copy()
            for name, column in self._board.columns.items()
            if isinstance(name, str)
        }
        self._checkpoint = _Checkpoint(
            time=int(self._job.times[0]) - 1,
            carried=self._actor.carried(),
            pieces=self._recording.pieces[self._noted_pieces :],
            rows=Rows(columns, copy.deepcopy(self._group.ragged_values(self._rows))),
        )
        self._noted_pieces = len(self._recording.pieces)
        self._journal.note(("checkpoint", self._checkpoint))
