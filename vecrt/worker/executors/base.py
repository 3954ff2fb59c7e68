"""What threads and the event loop have in common."""

import abc
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from vecrt.worker import progress
from vecrt.worker.progress import PHASE, TICKS, Progress

Job = Callable[[int], Any]  # It gets the place of its env.
_Result = TypeVar("_Result")


class EnvFailure(NamedTuple):
    """An exception in a job of the env at `place`."""

    place: int
    phase: int
    error: Exception

    def raise_in(self, status: Progress) -> NoReturn:
        """Raise it as if it had happened in the order that has `status`."""
        status.mark(self.phase, self.place)
        raise self.error


class Executor(abc.ABC):
    """Runs *jobs*, which are functions that use one env. Each env's jobs run in turn, in a place of its own.

    The worker's main thread starts the jobs, and does all the waiting for them.

    Attributes:
        marks: Each env's own `Progress`.
        gate: With `max_concurrency`, steps and resets are done inside this.
    """

    def __init__(self, size: int, status: Progress, kind: int) -> None:
        self.marks = [status.of_env(index) for index in range(size)]
        self.gate: contextlib.AbstractContextManager[Any] | None = None
        self._status = status
        self._unfinished: deque[None] = deque()  # It counts the jobs, and any thread may change it.
        self._is_finishing = False
        self._fatal: BaseException | None = None
        self._closing_job: Job | None = None  # Once there is one, all other jobs are dropped.
        status.cells[progress.EXECUTOR] = kind

    @abc.abstractmethod
    def limit(self, most_at_once: int) -> None:
        """Let only that many jobs through the `gate` at one time."""

    @abc.abstractmethod
    def wake(self) -> None:
        """From any thread: have `wait_until` look at its condition again."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> None:
        """In a job, or in the main thread. It holds up no other env."""

    @abc.abstractmethod
    def cancel(self, index: int) -> None:
        """End the env's present step or reset with an error, where that is possible."""

    @abc.abstractmethod
    def stop_tasks_of(self, layers: Sequence[Any]) -> None:
        """End what an env that has been replaced still does in the background, where that is possible."""

    @abc.abstractmethod
    def construct(self, factory: Callable[[], _Result]) -> _Result:
        """In a job: call a factory, in the same conditions as when it was first called."""

    @abc.abstractmethod
    def close(self) -> None:
        """After the envs are closed."""

    @abc.abstractmethod
    def _hand_over(self, index: int, job: Job) -> None:
        """Have `run_job` called, after the env's earlier jobs."""

    @abc.abstractmethod
    def _block(self, timeout: float | None) -> None:
        """Let the jobs run until `wake` is called, or for `timeout` seconds."""

    @property
    def is_closing(self) -> bool:
        return self._closing_job is not None

    def start(self, index: int, job: Job) -> None:
        """If `job` raises, as with `SystemExit`, then `wait_until` raises that."""
        self._unfinished.append(None)
        self._hand_over(index, job)

    def run_job(self, index: int, job: Job) -> None:
        """In the env's own place."""
        cells = self.marks[index].cells
        cells[TICKS] += 1
        try:
            if self._closing_job is None or job is self._closing_job:
                job(index)
        except BaseException as error:
            self._status.mark(cells[PHASE], index)
            self._fatal = error
        cells[PHASE] = progress.IDLE
        self._unfinished.pop()
        if self._fatal is not None or (self._is_finishing and not self._unfinished):
            self.wake()

    def wait_until(self, is_ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns False if `timeout` seconds pass first."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        is_late = False
        while True:
            if self._fatal is not None:
                error, self._fatal = self._fatal, None
                raise error
            if is_ready():
                return True
            if is_late:
                return False
            self._block(None if timeout is None else max(0.0, deadline - time.monotonic()))
            is_late = time.monotonic() >= deadline

    def finish_jobs(self) -> None:
        self._is_finishing = True
        self.wait_until(lambda: not self._unfinished)
        self._is_finishing = False

    def start_closing(self, job: Job) -> None:
        """Drop all jobs, and give each env this one. The caller now watches the worker's own cells again."""
        self._status.cells[progress.EXECUTOR] = 0
        self._closing_job = job
        for index in range(len(self.marks)):
            self.cancel(index)
            self.start(index, job)

    def run_all(self, places: Sequence[int], job: Job) -> list[EnvFailure]:
        """Run `job` for each of these envs, and wait for them all."""
        failures: list[EnvFailure] = []

        def attempt(index: int) -> None:
            try:
                job(index)
            except Exception as error:
                failures.append(EnvFailure(index, self.marks[index].cells[PHASE], error))

        cells = self._status.cells
        phase = cells[PHASE]
        cells[PHASE] = progress.IDLE  # Meanwhile the envs' own cells tell what goes on.
        self._unfinished.extend([None] * len(places))
        for index in places:
            self._hand_over(index, attempt)
        self.finish_jobs()
        cells[PHASE] = phase
        return sorted(failures, key=lambda failure: failure.place)
