"""Waking another process, and waiting to be woken. Each bell passes one word, which is not zero."""

import functools
import mmap
import os
import select
from collections.abc import Callable
from time import perf_counter
from typing import Any

from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor

_SPIN_SECONDS = 0.001
_MOST_SKIPS = 1024
_FORGIVENESS = 0.9  # What a short wait leaves of the penalty.


class _Spinner:
    """Tries `attempt` for a moment, yielding the core in between, before its owner blocks.

    Waking a blocked process costs tens of microseconds, more than a cheap env's step. Yielding only pays
    while waits are short, so after each long one it is skipped for four times as many waits as before. That
    leaves the cores to a learner that runs between steps. A long wait counts even if it ends in success:
    beside a busy process, one yield gives the core away for a whole time slice.
    """

    def __init__(self, attempt: Callable[[], Any], miss: Any) -> None:
        self._attempt, self._miss = attempt, miss
        self.skips = 0
        self._penalty = 0.0

    def spin(self) -> Any:
        """Return the first result that is not `miss`, or else `miss`."""
        attempt, miss = self._attempt, self._miss
        if self.skips:
            self.skips -= 1
            return miss
        give_up = perf_counter() + _SPIN_SECONDS
        while True:
            os.sched_yield()
            found = attempt()
            if perf_counter() > give_up:
                break
            if found != miss:
                self._penalty *= _FORGIVENESS
                return found
        self.skips = int(self._penalty)
        self._penalty = min(4 * self._penalty + 1, _MOST_SKIPS)
        return found


class SemaphoreBell:
    """A word beside a semaphore, which orders the shared memory. It takes no system call unless one blocks.

    That saves about 10 microseconds a step over a `FileBell`, but only one can be waited for at a time.
    """

    def __init__(self, file: Descriptor | None = None) -> None:
        self.ends = [file or Descriptor(system.anonymous_file())]
        if file is None:
            system.resize_file(self.ends[0].fd, mmap.PAGESIZE)
        page = mmap.mmap(self.ends[0].fd, 0)
        self._word = memoryview(page).cast("q")
        self._post, self._try, self._block = system.semaphore(page, self._word.itemsize, new=file is None)
        self.spinner = _Spinner(self._try, -1)

    def __reduce__(self) -> tuple[Any, ...]:
        return SemaphoreBell, tuple(self.ends)

    def ring(self, word: int) -> None:
        self._word[0] = word
        self._post()

    def take(self, timeout: float | None) -> int:
        """Return the word, or 0 if `timeout` seconds pass or a signal arrives."""
        if self._try() and (timeout == 0 or (self.spinner.spin() and self._block(timeout))):
            return 0
        return self._word[0]

    def close(self) -> None:
        self.ends[0].close()
        vars(self).clear()  # Drops the mapping.


class FileBell:
    """A descriptor, whose system calls order the shared memory. A `Waiter` can wait for any of many."""

    def __init__(self) -> None:
        self.ends = [Descriptor(fd) for fd in system.open_bell()]

    def fileno(self) -> int:
        return self.ends[0].fd

    def ring(self, word: int) -> None:
        os.write(self.ends[-1].fd, word.to_bytes(8, "little"))

    def read(self) -> int:
        """Return the word of a bell that has rung."""
        return int.from_bytes(os.read(self.ends[0].fd, 8), "little")

    def take(self, timeout: float | None) -> int:
        """Return the word, or 0 if `timeout` seconds pass."""
        return self.read() if self._waiter.wait(timeout) else 0

    @functools.cached_property
    def _waiter(self) -> "Waiter":
        waiter = Waiter()
        waiter.add(self)
        return waiter

    def close(self) -> None:
        for end in self.ends:
            end.close()


Bell = SemaphoreBell | FileBell


class Waiter:
    """Waits for any of several `FileBell` objects."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._spinner = _Spinner(functools.partial(self._poller.poll, 0), [])

    def add(self, bell: FileBell) -> None:
        self._poller.register(bell, select.POLLIN)

    def remove(self, bell: FileBell) -> None:
        self._poller.unregister(bell)

    def wait(self, timeout: float | None) -> list[tuple[int, int]]:
        """Return (descriptor, event) for each bell that has rung; nothing if `timeout` seconds pass."""
        events = self._poller.poll(0)
        if events or timeout == 0:
            return events
        return self._spinner.spin() or self._poller.poll(None if timeout is None else timeout * 1000)
