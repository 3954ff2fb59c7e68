"""Waking another process, and waiting to be woken."""

import os
import select
from time import perf_counter

from vecrt.runtime import system
from vecrt.runtime.descriptors import Descriptor

_SPIN_SECONDS = 0.001
_MOST_SKIPS = 64


class Bell:
    """Passes one word, which is not zero, to another process. The system call also orders shared memory."""

    def __init__(self) -> None:
        self.ends = [Descriptor(fd) for fd in system.open_bell()]

    def fileno(self) -> int:
        return self.ends[0].fd

    def ring(self, word: int) -> None:
        os.write(self.ends[-1].fd, word.to_bytes(8, "little"))

    def take(self) -> int:
        return int.from_bytes(os.read(self.ends[0].fd, 8), "little")


class Waiter:
    """Waits for any of several bells: it yields the core for a moment, then blocks.

    Waking a blocked process costs tens of microseconds, more than a cheap env's step. Yielding only pays
    while waits are short, so after each long one it is skipped for twice as many waits as before. That
    leaves the cores to a learner that runs between steps.
    """

    def __init__(self) -> None:
        poller = select.poll()
        self._poll = poller.poll
        self._register = poller.register
        self.remove = poller.unregister
        self._skips = 0
        self._penalty = 0

    def add(self, bell: Bell) -> None:
        self._register(bell, select.POLLIN)

    def wait(self, timeout: float | None) -> list[tuple[int, int]]:
        """Return (descriptor, event) for each bell that has rung; nothing if `timeout` seconds pass."""
        poll = self._poll
        if timeout == 0:
            return poll(0)
        if self._skips:
            self._skips -= 1
        else:
            give_up = perf_counter() + _SPIN_SECONDS
            while True:
                events = poll(0)
                if events:
                    self._penalty >>= 1
                    return events
                os.sched_yield()
                if perf_counter() > give_up:
                    break
            self._skips = self._penalty
            self._penalty = min(2 * self._penalty + 1, _MOST_SKIPS)
        return poll(None if timeout is None else timeout * 1000)
