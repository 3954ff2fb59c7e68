"""Handing observations to the caller: as copies, as views, or by lending the slot itself."""

import functools
import mmap
import os
import weakref

import numpy as np

from vecrt.system import linux as system
from vecrt.worker.board import Board

SLOTS = 6
_SPARE_SLOTS = 2  # Never lent: one has the last step while the other takes the next.
_LEND_BYTES = 1 << 20  # Below this, copying a leaf is faster than mapping it.

_loans: "weakref.WeakValueDictionary[int, mmap.mmap]" = weakref.WeakValueDictionary()


class Lender:
    """Chooses the slot for each step, and gives the caller what the workers wrote there.

    A large leaf is lent through a copy-on-write mapping. The caller's edits then stay out of the slot,
    which a masked reset or a restart may still need, and the slot is not reused while the mapping lives:
    every view, memoryview or tensor of it keeps it alive.
    """

    def __init__(self, board: Board, fd: int | None, copy: bool) -> None:
        self.slot = 0
        self._board = board
        self._slots = board.slots
        self._copy = copy
        self._fd = fd
        self._offsets = board.layout.offsets(len(board.envs))
        large = any(array.nbytes >= _LEND_BYTES for array in board.slots[0])
        # Only Linux is known to show a file's current contents through a new private mapping.
        self._lends = copy and fd is not None and large and system.is_linux()
        self._lent: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        if self._lends:
            _watch_forks()

    def advance(self) -> int:
        """Move on to a slot that neither has the last step nor is lent."""
        if self._lends:
            self.slot = next(slot for slot in range(SLOTS) if slot != self.slot and slot not in self._lent)
        else:
            self.slot ^= 1
        return self.slot

    def arrays(self) -> list[np.ndarray]:
        """The array leaves of the current slot, for the caller."""
        shared = self._slots[self.slot]
        if not self._copy:
            return [array[...] for array in shared]
        if not self._lends or len(self._lent) >= SLOTS - _SPARE_SLOTS:
            return list(map(np.ndarray.copy, shared))
        assert self._fd is not None
        board = self._board
        loan = mmap.mmap(self._fd, board.slot_bytes, mmap.MAP_PRIVATE, offset=board.slot_start(self.slot))
        self._lent[self.slot] = _loans[id(loan)] = loan
        return [
            np.ndarray(own.shape, own.dtype, loan, offset) if own.nbytes >= _LEND_BYTES else own.copy()
            for own, offset in zip(shared, self._offsets)
        ]

    def close(self) -> None:
        """Free the slots that the caller cannot see."""
        if self._copy:
            self._board.free(set(range(SLOTS)) - set(self._lent))


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_settle_loans)


def _settle_loans() -> None:
    """Turn each loan into a real copy: a forked child may keep a batch that its parent drops."""
    for loan in list(_loans.values()):
        pages = np.frombuffer(loan, np.uint8)[:: mmap.PAGESIZE]
        pages |= 0
