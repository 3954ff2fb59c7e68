"""Envs with `async def` methods, on one event loop.

The code around an env is not async: vecrt's own, and Gymnasium's wrappers. So each env's jobs run in a
greenlet, which can be left in mid-call. Where that code calls an async method, the greenlet hands the
coroutine to the env's asyncio task, and gets its result back.

An env has one task for its whole life, since libraries such as AnyIO want what `reset` opens to be closed by
the same task.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import sys
import threading
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import greenlet

from vecrt.system import native
from vecrt.system.clock import SLICE, RunningClock
from vecrt.worker import progress
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.executors.base import Executor, Job
from vecrt.worker.executors.handoffs import Handoffs
from vecrt.worker.progress import ACTIVE, CLOSE_SECONDS, PHASE, Progress
from vecrt.worker.surroundings import Surroundings

_Result = TypeVar("_Result")

_DESCRIPTORS = 4  # For each env. Most have a connection or two.
_OBJECTS_IN_FLIGHT = 50  # For each env that waits.
_WIND_UP_SECONDS = 1.0  # For the tasks that the envs leave, once those are cancelled.


class Blocking:
    """Takes the place of an async method of `layer`.

    In a job it waits for the result. A coroutine that calls it gets the method's coroutine, as usual.
    """

    def __init__(self, layer: Any, name: str) -> None:
        self.__wrapped__ = getattr(layer, name)
        self._layer = layer
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        runner = greenlet.getcurrent()
        if type(runner) is _EnvGreenlet and hasattr(result, "__await__"):
            return runner.wait_for(result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """For a snapshot. The layer that it is restored into has its own."""
        return getattr, (self._layer, self._name)


def result_of(awaitable: Awaitable[_Result]) -> _Result:
    """For what a `call` returns, in any kind of worker."""
    runner = greenlet.getcurrent()
    if type(runner) is _EnvGreenlet:
        return runner.wait_for(awaitable)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(awaitable)


class _EnvGreenlet(greenlet.greenlet):
    """Runs one env's jobs. It switches to its task with something to await, or with None between jobs.

    Attributes:
        verdict: The error that the present wait will end in, once it has been cancelled.
    """

    __slots__ = ("index", "jobs", "task", "bell", "verdict", "waits", "executor")

    def __init__(self, index: int, executor: Executor, waits: dict[int, float | None]) -> None:
        super().__init__()
        self.index = index
        self.jobs: deque[Job] = deque()
        self.task: asyncio.Task[None] | None = None
        self.bell: asyncio.Future[None] | None = None
        self.verdict: Exception | None = None
        self.waits = waits
        self.executor = executor

    def run(self) -> None:
        while True:
            while self.jobs:
                self.executor.run_job(self.index, self.jobs.popleft())
            self.parent.switch(None)  # type: ignore[union-attr]

    def wait_for(self, awaitable: Awaitable[_Result]) -> _Result:
        self.waits[self.index] = None
        try:
            result = self.parent.switch(awaitable)  # type: ignore[union-attr]
        except (Exception, asyncio.CancelledError) as error:
            self._raise_verdict(error)
            if isinstance(error, asyncio.CancelledError):
                raise RuntimeError("the env awaited something that was cancelled") from error
            raise
        finally:
            del self.waits[self.index]
        if self.verdict is not None:  # The coroutine has swallowed its cancellation.
            self._raise_verdict(None)
        return result

    def _raise_verdict(self, cause: BaseException | None) -> None:
        if self.verdict is not None:
            assert self.task is not None
            verdict, self.verdict = self.verdict, None
            self.task.uncancel()
            raise verdict from cause

    def cancel(self, verdict: Exception) -> None:
        if self.index in self.waits and self.verdict is None and self.task is not None:
            self.verdict = verdict
            self.task.cancel()

    async def drive(self) -> None:
        """The env's task."""
        self.parent = greenlet.getcurrent()
        self.gr_context = greenlet.getcurrent().gr_context
        loop = asyncio.get_running_loop()
        awaitable = self.switch()
        while True:
            if awaitable is None:
                self.bell = asyncio.Future(loop=loop)
                await self.bell
                awaitable = self.switch()
                continue
            try:
                result = await awaitable
            except GeneratorExit:
                raise
            except BaseException as error:
                awaitable = self.throw(type(error), error, error.__traceback__)
            else:
                awaitable = self.switch(result)


class LoopExecutor(Executor):
    """The loop runs whenever the main thread waits, so in a worker it also runs between steps.

    Args:
        is_in_caller: The thread's own event loop is the user's, and is left alone.
    """

    def __init__(
        self,
        size: int,
        status: Progress,
        surroundings: Surroundings,
        step_timeout: float | None,
        is_in_caller: bool,
    ) -> None:
        super().__init__(size, status, progress.ON_LOOP)
        native.allow_descriptors(_DESCRIPTORS * size)
        if not is_in_caller:
            # The collector would otherwise search all envs' objects in each step, and double its cost.
            young, *older = gc.get_threshold()
            if young:  # 0 means that the collector is off.
                gc.set_threshold(young + _OBJECTS_IN_FLIGHT * size, *older)
        self._surroundings = surroundings
        self._step_timeout = step_timeout
        self._thread: int | None = None
        self._owner = contextvars.ContextVar("owner", default=surroundings.host)
        self._waits: dict[int, float | None] = {}  # By env that awaits something: since when, if known.
        self._greenlets: dict[int, _EnvGreenlet] = {}
        self._constructions: deque[Callable[[], None]] = deque()
        self._clock = RunningClock()
        self._is_watching = False

        self._loop = _new_loop() if is_in_caller else _loop_of_this_thread()
        self._loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(max(32, size)))
        self._plain_call_soon = self._loop.call_soon
        self._loop.call_soon = self._call_soon  # type: ignore[assignment, method-assign]
        self._loop.run_in_executor = Handoffs(self._loop, surroundings)  # type: ignore[assignment, method-assign]

    def _call_soon(self, callback: Callable[..., Any], *args: Any, context: Any = None) -> asyncio.Handle:
        """Every step of every task passes through here, also of the tasks that an env starts."""
        return self._plain_call_soon(self._call_as_owner, callback, args, context=context)

    def _call_as_owner(self, callback: Callable[..., Any], args: tuple[Any, ...]) -> None:
        owner = self._owner.get()
        if owner == self._surroundings.host:
            callback(*args)
            return
        cells = self._status.cells
        self._surroundings.enter_to_step(owner)
        cells[ACTIVE] = owner + 1
        callback(*args)
        cells[ACTIVE] = 0

    def limit(self, most_at_once: int) -> None:
        self.gate = _Gate(most_at_once)

    def wake(self) -> None:
        if threading.get_ident() == self._thread:
            self._loop.stop()
        else:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._loop.stop)

    def sleep(self, seconds: float) -> None:
        if self._loop.is_running():
            result_of(asyncio.sleep(seconds))
        else:
            self.wait_until(lambda: False, seconds)

    def cancel(self, index: int) -> None:
        if index not in self._waits:
            return
        if self.is_closing or self.marks[index].cells[PHASE] in progress.IN_EPISODE:
            self._greenlets[index].cancel(RuntimeError("the caller has cancelled this"))

    def stop_tasks_of(self, layers: Sequence[Any]) -> None:
        """Only those that hold the env. Others may serve all envs, though this one has started them."""
        retired = {id(layer) for layer in layers}
        drivers = {runner.task for runner in self._greenlets.values()}
        for task in asyncio.all_tasks(self._loop) - drivers:
            frame = getattr(task.get_coro(), "cr_frame", None)
            if frame and any(id(value) in retired for value in frame.f_locals.values()):
                task.cancel()

    def construct(self, factory: Callable[[], _Result]) -> _Result:
        """The loop was not running then, so a constructor may use `asyncio.run`."""
        done: concurrent.futures.Future[_Result] = concurrent.futures.Future()
        owner = self._owner.get()

        def construct_now() -> None:
            self._surroundings.enter(owner)
            self._status.cells[ACTIVE] = owner + 1
            try:
                done.set_result(factory())
            except Exception as error:
                done.set_exception(error)
            self._status.cells[ACTIVE] = 0

        self._constructions.append(construct_now)
        self.wake()
        return result_of(asyncio.wrap_future(done))

    def _hand_over(self, index: int, job: Job) -> None:
        runner = self._greenlets.get(index)
        if runner is None or runner.task is None or runner.task.done():
            runner = self._greenlets[index] = _EnvGreenlet(index, self, self._waits)
            context = contextvars.copy_context()
            context.run(self._owner.set, index)
            runner.task = self._loop.create_task(runner.drive(), context=context)
        runner.jobs.append(job)
        if runner.bell is not None:
            bell, runner.bell = runner.bell, None
            bell.set_result(None)
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_later(SLICE, self._watch)

    def _watch(self) -> None:
        """Cancel the coroutines that have run out of time. One timer for all costs a step nothing."""
        now = self._clock()
        shortest = min(self._step_timeout or CLOSE_SECONDS, CLOSE_SECONDS)
        for index, since in self._waits.items():
            if since is None:
                self._waits[index] = now
            elif now - since >= shortest:
                self._cancel_if_late(index, now - since)
        self._is_watching = bool(self._unfinished)
        if self._is_watching:
            self._loop.call_later(SLICE, self._watch)

    def _cancel_if_late(self, index: int, waited: float) -> None:
        phase = self.marks[index].cells[PHASE]
        if phase in progress.IN_EPISODE and self._step_timeout and waited >= self._step_timeout:
            text = f"it took longer than step_timeout={self._step_timeout} s, so it was cancelled"
            self._greenlets[index].cancel(WaitTimeout(text))
        elif phase == progress.CLOSE and waited >= CLOSE_SECONDS and not self.is_closing:
            self._greenlets[index].cancel(WaitTimeout(f"`close` took longer than {CLOSE_SECONDS} s"))

    def _block(self, timeout: float | None) -> None:
        self._check_thread()
        timer = None if timeout is None else self._loop.call_later(timeout, self._loop.stop)
        try:
            self._loop.run_forever()
        finally:
            if timer is not None:
                timer.cancel()
        while self._constructions:
            construct_now = self._constructions.popleft()
            construct_now()

    def _check_thread(self) -> None:
        """Only the envs that the caller steps can fail this."""
        self._thread = self._thread or threading.get_ident()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            if self._thread == threading.get_ident():
                return
        raise RuntimeError(
            "the caller can step async envs itself only from one thread, and not inside a running event "
            "loop, as in a notebook: leave them to workers, with the default `num_workers`"
        )

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._check_thread()
            self._loop.run_until_complete(self._wind_up())
        self._loop.close()

    async def _wind_up(self) -> None:
        """As `asyncio.run` ends."""
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=_WIND_UP_SECONDS)
        await asyncio.wait([asyncio.create_task(self._loop.shutdown_asyncgens())], timeout=_WIND_UP_SECONDS)


class _Gate:
    """A semaphore for jobs."""

    def __init__(self, count: int) -> None:
        self._semaphore = asyncio.Semaphore(count)

    def __enter__(self) -> None:
        result_of(self._semaphore.acquire())

    def __exit__(self, *exception: object) -> None:
        self._semaphore.release()


def _loop_of_this_thread() -> asyncio.AbstractEventLoop:
    """The constructors may have asked for it already."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        loop = asyncio.get_event_loop()
        if isinstance(loop, asyncio.BaseEventLoop) and not loop.is_closed():
            return loop
    loop = _new_loop()
    asyncio.set_event_loop(loop)
    return loop


def _new_loop() -> asyncio.AbstractEventLoop:
    """One of the standard library's, whose `call_soon` can be replaced."""
    if sys.platform == "win32":
        return asyncio.ProactorEventLoop()
    return asyncio.SelectorEventLoop()
