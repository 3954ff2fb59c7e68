"""Making a batch from the board, and from the messages that hold what does not fit on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching import events
from vecrt.batching.batch import Batch, RowIndex, StepResult, row_numbers
from vecrt.batching.compiled import core
from vecrt.batching.infos import batch_infos, list_infos
from vecrt.batching.records import Block, read_blocks, read_shared
from vecrt.board.board import Board

_COLUMNS = ("rewards", "terminated", "truncated", "events")

# A wrapper may turn reward vectors into numbers, and leave the env's `reward_space` in sight. So the first
# rewards that are handed out settle the form of all.
UNSETTLED, VECTORS, NUMBERS = range(3)


class Reader:
    """With `lists_infos` a batch has one info for each row, in place of Gymnasium's layout."""

    def __init__(self, board: Board, lists_infos: bool = False) -> None:
        self._board = board
        self._lists_infos = lists_infos
        self._results = [board.columns[name] for name in (*_COLUMNS, *board.extra_columns)]
        self._results_and_leaves = self._results + board.leaves
        self.is_usual = bool(core) and board.is_plain and not board.codecs and not lists_infos

    def read_usual(self, slot: int, rows: slice) -> StepResult | None:
        """Return a step's result as the user gets it, or None if that takes more than copying it.

        Call this only if `is_usual` is true and no worker has sent a message.
        """
        rewards, terminated, truncated, found, *leaves = core.gather(self._results_and_leaves, slot, rows)
        infos = core.gather_infos(self._board.infos, slot, rows)
        if infos is None or "restarted" in infos or events.any_restarted(found):
            return None
        return self._board.layout.build(leaves), rewards, terminated, truncated, infos

    def read(
        self,
        slots: np.ndarray | int,
        rows: RowIndex,
        pieces: Sequence[Sequence[Any]] = (),
        blocks: Sequence[Block] = (),
        leaves: list[Any] | None = None,
    ) -> Batch:
        """Return a copy of a slice of one slot, or of an array of rows, each from its own slot.

        Args:
            pieces: The ragged leaves, for one run of rows after another.
            blocks: The infos that came in messages, numbered by their place in the batch.
            leaves: Stand-ins for the observation's arrays, which are then not copied.
        """
        board = self._board
        wanted = self._results_and_leaves if leaves is None else self._results
        if core:
            found = core.gather(wanted, slots, rows)
        else:
            found = [column[slots, rows].copy() for column in wanted]
        count = len(self._results)
        parts = found[count:] if leaves is None else leaves
        if board.codecs:
            ragged = [codec.join(own) for codec, own in zip(board.codecs, zip(*pieces))]
            parts = board.layout.interleave(parts, ragged)
        infos = None
        if core and not blocks and not self._lists_infos:
            infos = core.gather_infos(board.infos, slots, rows)
        if infos is None:
            infos = self._read_infos(slots, rows, blocks, len(found[0]))
        rewards = found[0]
        terminated = found[1]
        truncated = found[2]
        row_events = found[3]
        batch = Batch(rows, board.layout.build(parts), rewards, terminated, truncated, row_events, infos)
        if board.extra_columns:
            self._add_extras(batch, found[len(_COLUMNS) : count])
        return batch

    def read_replies(
        self, slot: int, rows: slice, replies: Sequence[Any], leaves: list[Any] | None = None
    ) -> Batch:
        """`read` for the neighbouring rows that the messages `replies` cover, in their order."""
        opened = [self._board.open_reply(message) for message in replies]
        groups = [group for _, records in opened for group in records]
        blocks = read_blocks(groups) if groups else []
        if rows.start:
            blocks = [block._replace(envs=block.envs - rows.start) for block in blocks]
        return self.read(slot, rows, [pieces for pieces, _ in opened], blocks, leaves)

    def _read_infos(self, slots: np.ndarray | int, rows: RowIndex, blocks: Sequence[Block], size: int) -> Any:
        board = self._board
        if board.info_sizes is not None and np.count_nonzero(board.info_sizes[slots, rows]):
            blocks = [*read_shared(board.shared_infos[slots, rows]), *blocks]
        if self._lists_infos:
            return list_infos(blocks, size)
        return batch_infos(blocks, size) if blocks else {}

    def _add_extras(self, batch: Batch, extras: list[np.ndarray]) -> None:
        space = self._board.plan.reward_space
        if space is None:
            batch.agent_flags = extras
            return
        self._check_reward_form(batch, is_number=extras[0])
        if self._board.reward_form[0] == NUMBERS:
            batch.rewards = batch.rewards.reshape(len(batch.rewards), -1)[:, 0].copy()
        elif np.dtype(space.dtype).kind == "f":
            batch.rewards = batch.rewards.astype(space.dtype)

    def _check_reward_form(self, batch: Batch, is_number: np.ndarray) -> None:
        is_step = ~events.has(batch.events, events.VOID)
        if not is_step.any():
            return
        cell = self._board.reward_form
        if cell[0] == UNSETTLED:
            cell[0] = NUMBERS if is_number[is_step].all() else VECTORS
        wrong = is_step & (is_number != (cell[0] == NUMBERS))
        if wrong.any():
            row = row_numbers(batch.rows)[wrong][0]
            got, others = ("a vector", "numbers") if cell[0] == NUMBERS else ("one number", "vectors")
            raise TypeError(
                f"reward: row {row} got {got}, but the other rewards are {others}. An env must always give "
                "the shape of its `reward_space`, and a wrapper that makes one number of that should set "
                "`reward_space = None`"
            )
