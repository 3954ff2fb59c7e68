"""Shared memory that grows to fit one message at a time."""

import mmap
import os
from collections.abc import Sequence
from typing import Any

from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor

_SMALLEST = 1 << 16
_LARGE = 1 << 20
_SHRINK_AFTER = 8


class Mailbox:
    """Carries an order to a worker, then its reply back. The two sides take turns, so it needs no lock.

    Unlike a pipe it never blocks: a side that dies in mid-message cannot hang the other.
    """

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self._mapping: mmap.mmap | None = None
        self._view = memoryview(b"")
        self._small_writes = 0

    def write(self, parts: Sequence[Any]) -> int:
        """Store contiguous buffers one after another, and return their total size."""
        size = sum([len(part) if type(part) is bytes else part.nbytes for part in parts])
        if size > len(self._view):
            self._map(size)
        mapping = self._mapping
        assert mapping is not None
        mapping.seek(0)
        for part in parts:
            mapping.write(part)
        if len(mapping) > _LARGE:
            self._small_writes = self._small_writes + 1 if size < len(mapping) // 16 else 0
            if self._small_writes == _SHRINK_AFTER:
                kept = size + -size % mmap.PAGESIZE
                system.free_pages(mapping, kept, len(mapping) - kept)
        return size

    def read(self, size: int) -> memoryview:
        """Return the message, as a view that is valid until the next write by either side."""
        if size > len(self._view):
            self._map(size)
        return self._view[:size]

    def _map(self, size: int) -> None:
        if os.fstat(self.file.fd).st_size < size:
            system.resize_file(self.file.fd, max(_SMALLEST, 1 << (size - 1).bit_length()))
        self._mapping = mmap.mmap(self.file.fd, 0)
        self._view = memoryview(self._mapping)

    def close(self) -> None:
        self._mapping, self._view = None, memoryview(b"")
        self.file.close()
