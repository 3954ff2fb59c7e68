"""Each env stays on one thread, since clients such as SQLite's and Playwright's demand that."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vecrt.worker import progress
from vecrt.worker.executors.base import Executor, Job
from vecrt.worker.executors.sharing import ThreadSurroundings
from vecrt.worker.progress import Progress

_Result = TypeVar("_Result")


class ThreadExecutor(Executor):
    """Env i is on thread i modulo `count`."""

    def __init__(self, size: int, status: Progress, surroundings: ThreadSurroundings, count: int) -> None:
        super().__init__(size, status, progress.ON_THREADS)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = [_EnvThread(number, self, surroundings) for number in range(min(count, size))]
        for thread in self._threads:
            thread.start()
        for index, mark in enumerate(self.marks):
            mark.cells[progress.THREAD] = self._threads[index % len(self._threads)].ident or 0

    def limit(self, most_at_once: int) -> None:
        self.gate = threading.Semaphore(most_at_once)

    def wake(self) -> None:
        self._bell.put(None)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def cancel(self, index: int) -> None:
        """Python cannot stop a thread."""

    def stop_tasks_of(self, layers: Sequence[Any]) -> None:
        """Python cannot stop a thread."""

    def construct(self, factory: Callable[[], _Result]) -> _Result:
        return factory()

    def close(self) -> None:
        for thread in self._threads:
            thread.jobs.put(None)
        for thread in self._threads:
            if not self._unfinished:  # Otherwise one is stuck, and has been given up.
                thread.join()

    def _hand_over(self, index: int, job: Job) -> None:
        self._threads[index % len(self._threads)].jobs.put((index, job))

    def _block(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=timeout)


class _EnvThread(threading.Thread):
    """Runs its `jobs`, until it finds None among them."""

    def __init__(self, number: int, executor: Executor, surroundings: ThreadSurroundings) -> None:
        super().__init__(name=f"vecrt-envs-{number}", daemon=True)
        self.jobs: queue.SimpleQueue[tuple[int, Job] | None] = queue.SimpleQueue()
        self._executor = executor
        self._surroundings = surroundings

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        """A new thread copies this. One that an env starts must be waited for, as without an executor."""
        return not self.is_alive()

    def run(self) -> None:
        while entry := self.jobs.get():
            index, job = entry
            self._surroundings.enter(index)
            self._executor.run_job(index, job)
