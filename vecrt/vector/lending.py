"""Handing observations to the caller: as copies, as views, or by lending the slot itself."""

import functools
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from vecrt.board.board import Board
from vecrt.system import native

SLOTS = 6
_ALL = frozenset(range(SLOTS))
_SPARE_SLOTS = 2  # Never lent: one has the last step while the other takes the next.
_LEND_BYTES = 1 << 20  # Below this, copying a leaf is faster than mapping it.


class _Loan(NamedTuple):
    mapping: "weakref.ref[np.ndarray]"
    slot: int
    retired: set[int]  # The slots of its lender that are never to be used again.


_loans: dict[int, _Loan] = {}  # By the id of the mapping.


class Lender:
    """Chooses the slot for each step, and gives the caller what the workers wrote there.

    A large leaf is lent through a copy-on-write mapping of `file`. The caller's edits then stay out of the
    slot, which a masked reset or a restart may still need, and the slot is not reused while the mapping
    lives: every view, memoryview or tensor of it keeps it alive.
    """

    def __init__(self, board: Board, file: Any, copy: bool, may_lend: bool) -> None:
        self._board = board
        self._file = file
        self._copy = copy
        self._owner = os.getpid()
        large = any(leaf[0].nbytes >= _LEND_BYTES for leaf in board.leaves)
        self.lends = may_lend and copy and file is not None and large and native.LENDS
        self.is_needed = self.lends or not copy
        self._lent: set[int] = set()
        self._retired: set[int] = set()
        if self.lends:
            _watch_forks()

    def slot_after(self, last: int) -> int:
        """A slot that neither has the last step nor is lent."""
        return min(_ALL - self._lent - self._retired - {last}) if self.lends else last ^ 1

    def _taken(self) -> set[int]:
        return self._retired | self._lent

    def leaves(self, slot: int) -> list[np.ndarray] | None:
        """The array leaves of a slot for the caller, or None if they are to be copied."""
        board = self._board
        shared = [leaf[slot] for leaf in board.leaves]
        if not self._copy:
            return shared
        if not self.lends or len(self._taken()) >= SLOTS - _SPARE_SLOTS:
            return None
        loan = native.map_file(self._file, board.slot_bytes, board.slot_start(slot), private=True)
        reference = weakref.ref(loan, functools.partial(_give_back, id(loan), self._lent))
        _loans[id(loan)] = _Loan(reference, slot, self._retired)
        self._lent.add(slot)
        return [
            np.ndarray(own.shape, own.dtype, loan, board.offsets[number])
            if own.nbytes >= _LEND_BYTES
            else own.copy()
            for number, own in enumerate(shared)
        ]

    def close(self) -> None:
        """Free the slots that the caller cannot see. A loan or a forked process would keep them all."""
        board = self._board
        if self._copy and self._file is not None and os.getpid() == self._owner:
            for slot in set(range(board.plan.slots)) - self._taken():
                native.free_pages(board.buffer[board.slot_start(slot) : board.slot_start(slot + 1)])


def _give_back(key: int, lent: set[int], _: Any) -> None:
    lent.discard(_loans.pop(key).slot)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_settle_loans)


def _settle_loans() -> None:
    """Turn each loan into a real copy: a forked child may keep a batch that its parent drops."""
    for reference, slot, retired in list(_loans.values()):
        if (loan := reference()) is not None and not native.own_pages(loan):
            retired.add(slot)
