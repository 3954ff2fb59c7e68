"""Results of an order that is under way, kept where they outlive the worker."""

import math
import pickle
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching import pickling
from vecrt.system.mailbox import Mailbox, PrivateMailbox

_LENGTH_BYTES = 8
_ALIGNMENT = 64


def _aligned(position: int) -> int:
    """Round `position` up to a multiple of the alignment."""
    return position + (-position % _ALIGNMENT)


class Contents(NamedTuple):
    notes: list[Any]
    arrays: dict[Any, np.ndarray]  # Views of the journal.


class _Array(NamedTuple):
    """The note in front of an array's bytes."""

    name: Hashable
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def extent(self, after: int) -> tuple[int, int]:
        """Where the bytes start and end, if the note ends at `after`."""
        start = _aligned(after)
        return start, start + math.prod(self.shape) * self.dtype.itemsize


class Journal:
    """Pickled notes and arrays, one after another.

    It lies in a lane's mailbox, which is free between an order and its reply. `publish` tells the caller how
    many of its bytes are complete.
    """

    def __init__(self, mailbox: Mailbox | PrivateMailbox, publish: Callable[[int], None]) -> None:
        self.size = 0
        self._mailbox = mailbox
        self._publish = publish
        self._set_aside = b""
        self._is_reply = False
        self._lock = threading.Lock()

    def note(self, entry: Any) -> None:
        """Append `entry`. Any thread may call this."""
        with self._lock:
            self._extend_to(self._write(entry))

    def allocate(self, name: Hashable, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Return an array in the journal. It takes the place of an earlier one of that name."""
        array = _Array(name, shape, np.dtype(dtype))
        start, end = array.extent(self._write(array))
        memory = self._mailbox.read(end)
        self._extend_to(end)
        return np.ndarray(shape, dtype, memory, start)

    def _write(self, entry: Any) -> int:
        pickled = pickling.dumps_reply(entry)
        return self._mailbox.write([len(pickled).to_bytes(_LENGTH_BYTES, "little"), pickled], self.size)

    def _extend_to(self, size: int) -> None:
        self.size = size
        self._publish(size)

    def read(self) -> Contents:
        return read(self._mailbox.read(self.size))

    def clear(self) -> None:
        self._set_aside = b""
        self._extend_to(0)

    def finish(self) -> int:
        """Clear the journal after its order. Returns how many of its bytes are the start of the reply."""
        kept = self.size if self._is_reply else 0
        self._is_reply = False
        self.clear()
        return kept

    def set_aside(self) -> None:
        """Move the journal out of the mailbox, which a failure's report and the next order need."""
        self._set_aside = bytes(self._mailbox.read(self.size))
        self._mailbox.release()
        self._extend_to(0)

    def take_over(self, inherited: bytes) -> None:
        """Go on with what was set aside, or else with the journal of the worker that this one replaces."""
        contents = self._set_aside or inherited
        self._set_aside = b""
        self._extend_to(self._mailbox.write([contents]))

    def as_reply(self, report: list[Any]) -> list[Any]:
        """The rest of a reply that starts with this journal. `split_reply` takes that apart."""
        self._is_reply = True
        padding = bytes(-self.size % _ALIGNMENT)
        return [padding, *report, self.size.to_bytes(_LENGTH_BYTES, "little")]


def split_reply(message: Any) -> tuple[memoryview, memoryview]:
    """Return the journal and the report of a rollout's reply."""
    view = memoryview(message)
    size = int.from_bytes(view[-_LENGTH_BYTES:], "little")
    return view[:size], view[_aligned(size) : -_LENGTH_BYTES]


def read(journal: memoryview) -> Contents:
    contents = Contents([], {})
    position = 0
    while position < len(journal):
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(journal[position:start], "little")
        entry = pickle.loads(journal[start:position])
        if isinstance(entry, _Array):
            start, position = entry.extent(position)
            contents.arrays[entry.name] = np.ndarray(entry.shape, entry.dtype, journal, start)
        else:
            contents.notes.append(entry)
    return contents
