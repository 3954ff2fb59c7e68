"""A rollout inside one worker: the policy acts on the worker's own envs, and waits for nobody."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching.actions import checked_leaves
from vecrt.batching.batch import StepResult
from vecrt.batching.concatenation import take
from vecrt.batching.flags import FlagWriter
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.rollouts import Frame, Recorder, View
from vecrt.board.board import Board, Rows
from vecrt.board.reading import Reader
from vecrt.worker import progress
from vecrt.worker.group import Group


class Roller:
    """Every step goes to the slot that the caller chose, and is copied from there.

    If envs may be replaced, each step also goes to the journal, so that `run` can go on after any loss.
    """

    def __init__(
        self,
        group: Group,
        board: Board,
        status: progress.Progress,
        journal: Any,
        policy: Callable[[Any], Any],
        steps: int,
    ) -> None:
        self._group, self._board, self._progress, self._policy, self._steps = (
            group,
            board,
            status,
            policy,
            steps,
        )
        self._journal = journal
        self._rows, self._slot = board.rows(group.span), int(board.slots[group.span.start])
        # With autoreset disabled, an env that ends is reset at once.
        self._is_same_step = board.plan.autoreset_mode is not AutoresetMode.NEXT_STEP
        mode = AutoresetMode.SAME_STEP if self._is_same_step else AutoresetMode.NEXT_STEP
        self._recorder = Recorder(board.layout, mode, board.plan.kind == "rows")
        self._actions: Any = None  # Those of the step that is under way.
        entries = [entry for name, *entry in journal.read().notes if name == "frame"]
        self._frames: list[Frame] = [frame for frame, _, _ in entries]
        self._saved: list[Rows] = entries[-1][1] if entries else []
        self._first: View = entries[0][2] if entries else self._look()

    def _look(self) -> View:
        """Carry the latest results over to the new slot, and read them."""
        self._group._infos.records = []
        for record in self._group.records:
            previous = self._board.previous[self._group.span[record.index]]
            self._group._load(record, record.last or self._board.save(previous, record.rows, []), clear=True)
        observations, *_, infos = self._read(
            self._group.report(self._group.plan_work(0, False, {}, self._journal))
        )
        return self._recorder.view(
            observations, infos, None, ~self._board.columns["ended"][self._slot, self._rows]
        )

    def _read(self, parts: list[Any]) -> StepResult:
        batch = Reader(self._board).read_replies(self._slot, self._rows, [b"".join(parts)] if parts else [])
        FlagWriter(marks_autoreset=False).add_flags(batch)
        return batch.observations, batch.rewards, batch.terminated, batch.truncated, batch.infos

    def run(self) -> list[Any]:
        group, frames = self._group, self._frames
        for record, rows in zip(group.records, self._saved):
            if record.last is not None:
                group.inherit(record, rows)
        self._board.tasks[group.span.start : group.span.stop] = 2 if self._is_same_step else 1
        try:
            while len(frames) < self._steps:
                view = frames[-1].view if frames else self._first
                if self._actions is None:
                    self._act(view)
                frames.append(self._recorder.frame(view, self._actions, self._read(group.run(self._work))))
                self._actions = None
                self._progress.cells[progress.TICKS] += 1
                if self._board.plan.replaces:
                    self._saved = [group.save(record) for record in group.records]
                    self._journal.note(
                        ("frame", frames[-1], self._saved, None if frames[1:] else self._first)
                    )
        finally:
            pass
        self._progress.mark(progress.POLICY, 0)
        rollout = self._recorder.rollout(self._first, frames)
        self._journal.note(rollout)
        return self._journal.as_reply(group.report(group.plan_work(0, False, {}, self._journal)))

    def _act(self, view: View) -> None:
        self._progress.mark(progress.POLICY, 0)
        board, layout, count = self._board, self._board.action_layout, self._rows.stop - self._rows.start
        own = take(board.layout, view.observations, np.arange(count))  # A policy may edit what it gets.
        parts = checked_leaves(layout, self._policy(own), count)
        sent = board.put_actions(layout.build(parts), self._rows, count)
        self._work = self._group.plan_work(0, False, board.divide_sent(sent, self._group.span), self._journal)
        kept = [
            np.array(part) if isinstance(leaf, ArrayLeaf) else np.fromiter(part, object, count)
            for leaf, part in zip(layout.leaves, parts)
        ]
        self._actions = layout.build(kept)
