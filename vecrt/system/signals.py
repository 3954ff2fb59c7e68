"""Waking the workers, and waiting for their replies. An order and a reply are one word each."""

import sysconfig
import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

from vecrt.batching.compiled import core
from vecrt.system import native

URGENT = 1  # A reply with this bit ends a wait for every worker.

# Each lane has a cache line of 64-bit cells; the first line is for the core's counters. A lane is busy
# while it has been sent more orders than it has done. The tickets tell which of two orders came first.
_LANES = 2  # Lanes per worker.
_LINE = 8  # Cells per cache line.
_SENT = 0  # How many orders the caller has given.
_ORDER = 1  # The word of the last order.
_DONE = 2  # The value of _SENT when the worker last answered.
_REPLY = 3  # The word of the last reply.
_SEEN = 4  # The value of _SENT when the caller last collected a reply.
_TICKET = 5  # The number of the last order, counted over all lanes.
_TAKEN = 6  # The value of _SENT when the worker last took an order.
_SPIN_SECONDS = 0.001
_MOST_SKIPS = 1024  # The most waits in a row that block without spinning first.
_FREE_MISSES = 2  # How many spins in a row may be in vain before waits skip the spinning.
_IS_WEAKLY_ORDERED = not sysconfig.get_platform().endswith(("x86_64", "amd64"))


class Signals:
    """The caller uses `ring` and `collect`, and each of `count` workers `take` and `answer`.

    The methods here use semaphores and work everywhere. On Linux the compiled core replaces those four and
    `wake`, and uses the same cells. With the core, one system call wakes all workers, and only the last
    worker to finish wakes the caller.
    """

    def __init__(self, count: int, file: Any = None, semaphores: list[Any] | None = None) -> None:
        size = 8 * _LINE * (_LANES * count + 1)
        self._count, self._file = count, file or native.shared_file()
        native.grow_file(self._file, size)
        page = native.map_file(self._file, size)
        self._cells = page.data.cast("q")[_LINE:]
        self._skips = 0  # How many of the next waits do not spin.
        self._misses = 0  # How many spins in a row were in vain.
        self._penalty = 0.0  # What `_skips` becomes when spinning next fails.
        self._tickets = 0
        self._is_woken = False
        if semaphores is None:
            semaphores = [] if core and native.HAS_FUTEX else [native.Semaphore() for _ in range(count + 1)]
        self._semaphores = semaphores
        if not semaphores:
            compiled = core.Signals(page, _LANES * count)
            for name in ("ring", "collect", "wake", "take", "answer"):
                setattr(self, name, getattr(compiled, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Signals, (self._count, self._file, self._semaphores)

    @property
    def handles(self) -> list[Any]:
        return [self._file, *[handle for semaphore in self._semaphores for handle in semaphore.handles]]

    def ring(self, lanes: Iterable[int], word: int) -> None:
        """Give an order to lanes that have none."""
        cells = self._cells
        for lane in lanes:
            self._tickets += 1
            cells[lane * _LINE + _ORDER] = word
            cells[lane * _LINE + _TICKET] = self._tickets
            self._fence()  # The worker may be awake for its other lane.
            cells[lane * _LINE + _SENT] += 1
            self._semaphores[lane // _LANES].post()

    def collect(self, every: bool, timeout: float) -> dict[int, int]:
        """Wait for one reply, or for `every` one, and return those that came, by lane. It may end early."""
        cells, replies, deadline = self._cells, {}, monotonic() + timeout
        owing = [lane * _LINE for lane in self.owing()]
        while owing:
            self._wait(self._semaphores[-1], max(0.0, deadline - monotonic()))
            done = [at for at in owing if cells[at + _DONE] == cells[at + _SENT]]
            self._fence()
            for at in done:
                cells[at + _SEEN] = cells[at + _SENT]
                replies[at // _LINE] = word = cells[at + _REPLY]
                if word & URGENT:
                    every = False
                owing.remove(at)
            if (replies and not every) or self._is_woken or monotonic() >= deadline:
                break
        self._is_woken = False
        return replies

    def wake(self) -> None:
        """From any thread of the caller: end the present `collect` early, or else the next."""
        self._is_woken = True
        self._semaphores[-1].post()

    def take(self, worker: int, home: int) -> tuple[int, int]:
        """Wait for an order, and return the lane and the word of the oldest that is not taken yet.

        The core moves a worker that does not have to sleep to the processor `home`.
        """
        cells = self._cells
        lines = (_LANES * worker + 1) * _LINE, _LANES * worker * _LINE
        untaken: list[int] = []
        while not untaken:
            if self._wait(self._semaphores[worker], None):
                untaken = [at for at in lines if cells[at + _SENT] != cells[at + _TAKEN]]
        self._fence()
        at = untaken[0] if len(untaken) == 1 else min(untaken, key=lambda each: cells[each + _TICKET])
        cells[at + _TAKEN] = cells[at + _SENT]
        return at // _LINE, cells[at + _ORDER]

    def answer(self, lane: int, word: int) -> None:
        cells, at = self._cells, lane * _LINE
        cells[at + _REPLY] = word
        self._fence()
        cells[at + _DONE] = cells[at + _SENT]
        self._semaphores[-1].post()

    def _fence(self) -> None:
        """Keep memory accesses on their side of this point, as releasing a lock and taking it again does."""
        if _IS_WEAKLY_ORDERED:
            lock = threading.Lock()
            for _ in range(2):
                with lock:
                    pass

    def _wait(self, semaphore: Any, timeout: float | None) -> bool:
        """Yield the core for a moment before blocking, since waking up costs more than a cheap env's step.

        After a long wait the next waits skip this spinning, four times as many after each long wait, which
        leaves the cores to a learner or another job. If nobody took the core, only a run of long waits
        counts: in a virtual machine, sleepers wake late and so keep each other asleep.
        """
        if (taken := semaphore.take(0)) or timeout == 0:
            return taken
        if self._skips:
            self._skips -= 1
            return semaphore.take(timeout)
        start = before = after = monotonic()
        while not taken and after - start < _SPIN_SECONDS:
            native.give_way()
            taken, before, after = semaphore.take(0), after, monotonic()
        if after - start < _SPIN_SECONDS:
            self._misses, self._penalty = 0, self._penalty * 0.9
        else:
            self._misses += 1
            if self._misses > _FREE_MISSES or after - before >= _SPIN_SECONDS / 2:
                self._skips = int(self._penalty)
                self._penalty = min(4 * self._penalty + 1, _MOST_SKIPS)
        return taken or semaphore.take(timeout)

    def owing(self) -> list[int]:
        """The lanes whose replies have not been collected."""
        cells, lanes = self._cells, range(_LANES * self._count)
        return [lane for lane in lanes if cells[lane * _LINE + _SENT] != cells[lane * _LINE + _SEEN]]

    def orders_done(self, lane: int) -> int:
        return self._cells[lane * _LINE + _DONE]

    def is_busy(self, lane: int) -> bool:
        return self._cells[lane * _LINE + _SENT] != self._cells[lane * _LINE + _DONE]

    def forget(self, lane: int) -> None:
        """Drop the order or the reply of a worker that is gone."""
        at = lane * _LINE
        for cell in (_TAKEN, _DONE, _SEEN):
            self._cells[at + cell] = self._cells[at + _SENT]

    def ring_again(self) -> None:
        """Make up for a `ring` that was interrupted. The core's cannot be."""
        if self._semaphores:
            for lane in filter(self.is_busy, range(_LANES * self._count)):
                self._semaphores[lane // _LANES].post()

    def close(self) -> None:
        for handle in self.handles:
            handle.close()
        self.__dict__ = {"_file": self._file, "_semaphores": []}  # Drops the mappings.
