"""Shared memory that grows to fit one message at a time."""

import mmap
import os
from typing import Any

import numpy as np

from vecrt.batching.compiled import core
from vecrt.system import native

_SMALLEST = 1 << 16
_LARGE = 1 << 20
_SHRINK_AFTER = 8  # After this many small messages in a row, a large mailbox frees its unused pages.


class Mailbox:
    """Carries an order to a worker, then its reply back. The two sides take turns, so it needs no lock.

    Unlike a pipe it never blocks: a side that dies in mid-message cannot hang the other.
    """

    def __init__(self, file: Any = None) -> None:
        self.file = file or native.shared_file()
        self._view = memoryview(b"")
        self._small_writes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self.file,)

    def write(self, parts: list[Any], start: int = 0) -> int:
        """Store bytes and contiguous arrays one after another, and return where they end."""
        view = self._view
        if core and view and (end := core.store(view, parts, start)) is not None:
            parts, start = [], end
        for part in parts:
            stop = start + (len(part) if type(part) is bytes else part.nbytes)
            if stop > len(view):
                view = self._map(stop)
            if stop > start:
                view[start:stop] = part if type(part) is bytes else part.reshape(-1).view(np.uint8).data
            start = stop
        if len(view) > _LARGE:
            self._small_writes = self._small_writes + 1 if start < len(view) // 16 else 0
            if self._small_writes == _SHRINK_AFTER:
                next_page = start + (-start % mmap.PAGESIZE)
                native.free_pages(np.asarray(view)[next_page:])
        return start

    def read(self, size: int) -> memoryview:
        """Return the message, as a view that is valid until the next write by either side."""
        return (self._view if size <= len(self._view) else self._map(size))[:size]

    def release(self) -> None:
        """Give the memory of a large message back to the system. The message is then gone."""
        if len(self._view) > _LARGE:
            native.free_pages(np.asarray(self._view)[_LARGE:])

    def _map(self, size: int) -> memoryview:
        size = max(_SMALLEST, 1 << (size - 1).bit_length(), os.fstat(self.file.fd).st_size)
        native.grow_file(self.file, size)
        self._view = native.map_file(self.file, size).data
        return self._view

    def close(self) -> None:
        self._view = memoryview(b"")
        self.file.close()


class PrivateMailbox:
    """Stands in for a `Mailbox` that no other process reads."""

    def __init__(self) -> None:
        self._contents = b""

    def write(self, parts: list[Any], start: int = 0) -> int:
        self._contents = b"".join([self._contents[:start], *parts])
        return len(self._contents)

    def read(self, size: int) -> memoryview:
        return memoryview(self._contents)[:size]

    def release(self) -> None:
        self._contents = b""
