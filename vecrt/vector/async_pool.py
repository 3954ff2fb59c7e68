"""A pool for asyncio, in which each task holds one env and plays its episodes by itself."""

import asyncio
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any, ClassVar, Self

from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode

from vecrt.batching.batch import StepResult
from vecrt.supervisor.stats import WorkerStats
from vecrt.vector.pool import Pool
from vecrt.vector.relay import Command, Relay, Verb
from vecrt.worker.factories import Factory


class _PoolOfSingles(Pool):
    _lists_infos = True


class AsyncPool:
    """Lends its envs to asyncio tasks. The constructor builds the envs, and takes the keywords of `Pool`.

    If an env raises, hangs or crashes in a step or a reset, the task that holds it gets that error, and the
    env is rebuilt. That spends none of `max_restarts`, which is for constructors that fail and for workers
    that are killed from outside.
    """

    _pool_class: ClassVar[type[Pool]] = _PoolOfSingles

    def __init__(
        self, env_fns: Iterable[Factory], *args: Any, max_restarts: int = 10, **keywords: Any
    ) -> None:
        if keywords.get("caller_steps") or 0 in (keywords.get("num_workers"), *args[1:]):
            raise ValueError("an AsyncPool needs workers: envs in the caller would get in its tasks' way")
        if AutoresetMode(keywords.pop("autoreset_mode", "Disabled")) is not AutoresetMode.DISABLED:
            raise ValueError("an AsyncPool has no autoreset: each task resets the env that it holds")
        self._pool = pool = self._pool_class(
            env_fns, *args, max_restarts=max_restarts, autoreset_mode=AutoresetMode.DISABLED, **keywords
        )
        if pool._plan.kind not in ("single", "dict"):
            pool.close()
            raise ValueError(
                "an AsyncPool takes no batched envs, no turn-based games, and other multi-agent envs only "
                'with agents="dict"'
            )
        self.num_envs = pool.num_envs
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self._free = _FreeEnvs(pool.num_envs)
        self._relay = Relay(pool, self._free.give_back)
        self._is_closed = False
        weakref.finalize(self, self._relay.submit, None).atexit = False

    @contextlib.asynccontextmanager
    async def env(self) -> AsyncIterator["HeldEnv"]:
        """Wait for a free env, and hold it for the length of the `async with` block."""
        self._check_open()
        held = HeldEnv(self, await self._free.take())
        try:
            yield held
        finally:
            held._is_held = False
            self._relay.submit(Command(Verb.RELEASE, held.index))

    def stats(self) -> list[WorkerStats]:
        """Time, restarts and memory for each worker."""
        return self._pool.stats()

    async def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As `Pool.close`. The tasks that still wait get a `ClosedEnvironmentError`."""
        self._is_closed = True
        self._free.refuse_all()
        await asyncio.to_thread(self._relay.close, timeout=timeout, terminate=terminate)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedEnvironmentError("the AsyncPool was closed")


class HeldEnv:
    """One env of an `AsyncPool`, while a task holds it. After an error or a cancellation it needs a reset.

    Attributes:
        index: Its place in `env_fns`.
    """

    def __init__(self, pool: AsyncPool, index: int) -> None:
        self.index = index
        self._pool = pool
        self._envs = pool._pool
        self._is_held = True
        self._is_busy = False
        self._needs_reset: str | None = "it has just been taken from the pool"

    async def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._check_usable()
        resets = self._envs._reset_payloads([self.index], [seed], [options])
        self._needs_reset = "its last reset did not finish"
        observation, _, _, _, info = await self._ask(Verb.RESET, resets)
        self._needs_reset = None
        return observation, info

    async def step(self, action: Any) -> StepResult:
        self._check_usable()
        if self._needs_reset:
            raise ResetNeeded(f"reset env {self.index} first: {self._needs_reset}")
        packed = self._envs._board.actions.pack(action)
        self._needs_reset = "its last step did not finish"
        result = await self._ask(Verb.STEP, packed)
        _, _, terminated, truncated, _ = result
        self._needs_reset = "its episode has ended" if terminated or truncated else None
        return result

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env, or read the attribute if it is not callable."""
        self._check_usable()
        return await self._ask(Verb.CALL, self._envs._call_order(name, args, kwargs))

    def _check_usable(self) -> None:
        self._pool._check_open()
        if not self._is_held:
            raise RuntimeError(f"env {self.index} has gone back to the pool, at the end of its `async with`")
        if self._is_busy:
            raise RuntimeError(f"env {self.index} takes one call at a time, and its last one is not done")

    async def _ask(self, verb: Verb, argument: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        relay = self._pool._relay
        self._is_busy = True
        relay.submit(Command(verb, self.index, argument, future))
        try:
            return await future
        except asyncio.CancelledError:
            if self._is_held:
                relay.submit(Command(Verb.CANCEL, self.index))
            raise
        finally:
            self._is_busy = False


class _FreeEnvs:
    """An `asyncio.Queue` would not do: envs come back from another thread, and a pool may outlive a loop."""

    def __init__(self, count: int) -> None:
        self._envs = deque(range(count))
        self._takers: deque[asyncio.Future[int]] = deque()
        self._lock = threading.Lock()

    async def take(self) -> int:
        with self._lock:
            if self._envs:
                return self._envs.popleft()
            taker = asyncio.get_running_loop().create_future()
            self._takers.append(taker)
        try:
            return await taker
        except asyncio.CancelledError:
            if taker.done() and not taker.cancelled() and taker.exception() is None:
                self.give_back(taker.result())
            raise

    def give_back(self, env: int) -> None:
        """From any thread."""
        with self._lock:
            while self._takers:
                taker = self._takers.popleft()
                if not taker.done():
                    with contextlib.suppress(RuntimeError):  # Its loop is closed.
                        taker.get_loop().call_soon_threadsafe(self._grant, taker, env)
                        return
            self._envs.append(env)

    def _grant(self, taker: "asyncio.Future[int]", env: int) -> None:
        if taker.done():
            self.give_back(env)
        else:
            taker.set_result(env)

    def refuse_all(self) -> None:
        with self._lock:
            takers, self._takers = self._takers, deque()
        for taker in takers:
            if not taker.done():
                taker.set_exception(ClosedEnvironmentError("the AsyncPool was closed"))
