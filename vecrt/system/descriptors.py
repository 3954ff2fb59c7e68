"""File descriptors that reach the workers they are meant for, and no other child."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

_open: "weakref.WeakSet[Descriptor]" = weakref.WeakSet()
_thread = threading.local()


class Descriptor:
    """Owns a descriptor. A child that is started with it finds it under the same number.

    Any other fork closes it: a copy in an unrelated child would keep a lifeline open after the caller died.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _watch_forks()
        _open.add(self)

    @property
    def number(self) -> int:
        """The number under which a child finds this descriptor."""
        return self.fd

    def __reduce__(self) -> tuple[Any, ...]:
        return received, (self.fd,)

    def close(self, _close: Any = os.close) -> None:  # Bound early, for the interpreter's shutdown.
        fd, self.fd = getattr(self, "fd", -1), -1
        if fd >= 0:
            _close(fd)

    __del__ = close


def received(fd: int) -> Descriptor:
    os.set_inheritable(fd, False)
    return Descriptor(fd)


@contextlib.contextmanager
def inherited(descriptors: Iterable[Descriptor]) -> Iterator[None]:
    """Let a child that this thread forks keep `descriptors`."""
    _thread.kept = set(descriptors)
    try:
        yield
    finally:
        _thread.kept = ()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "fork"):
        os.register_at_fork(after_in_child=_close_in_child)


def _close_in_child() -> None:
    kept, _thread.kept = getattr(_thread, "kept", ()), ()
    for descriptor in list(_open):
        if descriptor not in kept:
            descriptor.close()
