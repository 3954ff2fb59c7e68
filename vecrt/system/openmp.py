"""GNU OpenMP, which torch uses: keeping its threads from deadlocking a fork, and off the workers' cores."""

import _thread
import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import threadpoolctl

from vecrt.system import native

_LONGEST_GAP = 0.2  # Steps that are further apart than this lose little to spinning threads.
_SHORTEST_HOLD = 0.005


# The last search for math libraries: how many modules were imported then, and what it found.
_search: tuple[int, threadpoolctl.ThreadpoolController] | None = None


def thread_pools(is_fresh: bool = False) -> threadpoolctl.ThreadpoolController:
    """The math libraries that are loaded. Finding them takes a millisecond, and costs a fork a megabyte."""
    global _search
    if is_fresh or _search is None or _search[0] != len(sys.modules):
        _search = len(sys.modules), threadpoolctl.ThreadpoolController()
    return _search[1]


def _runtimes() -> list[Any]:
    """LLVM's and Intel's runtimes survive a fork by themselves, and cannot be calmed from a side thread."""
    return [pool for pool in thread_pools().lib_controllers if pool.prefix == "libgomp"]


def prepare_fork() -> None:
    """End this thread's idle OpenMP threads, for which a child would wait for ever. They return on demand."""
    for runtime in _runtimes():
        if hasattr(runtime.dynlib, "omp_pause_resource_all"):
            runtime.dynlib.omp_pause_resource_all(1)  # A soft pause keeps the settings.


def limit_blas(threads: int) -> Callable[[], None]:
    """Limit OpenBLAS's threads while several workers are forked. Returns the function that undoes it.

    A child that sets its own limit makes OpenBLAS start a thread for each core, and those spin for 20 ms.
    """
    pools = [pool for pool in thread_pools().lib_controllers if pool.internal_api == "openblas"]
    before = [(pool, pool.num_threads) for pool in pools if pool.num_threads > threads]
    for pool, _ in before:
        pool.set_num_threads(threads)

    def undo() -> None:
        for pool, count in before:
            pool.set_num_threads(count)

    return undo


class SpinLimiter:
    """Keeps the caller's idle OpenMP threads from spinning on the workers' cores. Call `note_step` each step.

    An idle thread spins 300,000 times, but only 100 times while the runtime manages more threads than there
    are processors (its manual, under GOMP_SPINCOUNT). So a side thread runs one empty parallel region and
    sleeps. That slows a small network's training by a seventh, so it ends once steps stop coming.
    """

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
        self._modules = 0
        self._runtimes: list[Any] = []
        self._holds = False
        self._last = self._gap = 0.0

    def note_step(self) -> None:
        if not self._runtimes and self._modules == len(sys.modules):
            return
        now = time.monotonic()
        gap, self._last = now - self._last, now
        if gap < _LONGEST_GAP:
            self._gap = max(gap, 0.9 * self._gap)
        if self._holds or gap > _LONGEST_GAP:
            return
        if self._modules != len(sys.modules):  # An import may have loaded a runtime.
            self._modules = len(sys.modules)
            self._runtimes = _runtimes() if self._is_wanted else []
        teams = [(each.dynlib, size) for each in self._runtimes if (size := each.get_num_threads()) > 1]
        if teams:
            _thread.start_new_thread(self._hold, (teams,))
            self._holds = True

    def _hold(self, teams: list[tuple[Any, int]]) -> None:
        try:
            processors = len(native.affinity() or ()) or native.usable_cores()
            for library, size in teams:
                nothing = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p)
                library.GOMP_parallel(nothing, None, max(2, processors - size + 2), 0)
            while True:
                hold = max(_SHORTEST_HOLD, 1.5 * self._gap)
                time.sleep(hold)
                if time.monotonic() - self._last > hold:
                    return
        finally:
            self._holds = False
