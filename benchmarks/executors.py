"""Hundreds of envs that wait: on threads, as async envs, and in an AsyncPool.

The limit is what the envs would do if only their waits took time.
"""

import asyncio
import contextlib
import functools
import subprocess
import sys
import time

import psutil
from gymnasium.vector import AsyncVectorEnv

import vecrt
from benchmarks.report import Calls, compare, judge, run_parts, show, spread
from benchmarks.workloads import AsyncSleeper, Sleeper
from vecrt.cli.timing import Stepper

WAIT = 0.05
SHORT_WAIT, LONG_WAIT = 0.01, 0.5  # One wait in twenty is long.
MOST_MEGABYTES = 200


def on_threads(count: int = 256) -> vecrt.AsyncVectorEnv:
    return vecrt.AsyncVectorEnv([functools.partial(Sleeper, WAIT)] * count, threads_per_worker=count)


def as_coroutines(count: int = 1024) -> vecrt.AsyncVectorEnv:
    return vecrt.AsyncVectorEnv([functools.partial(AsyncSleeper, WAIT)] * count)


def _torchrl(count: int) -> Calls:
    from torchrl.envs import AsyncEnvPool, GymWrapper

    envs = AsyncEnvPool([lambda: GymWrapper(Sleeper(WAIT))] * count, backend="threading")
    state = envs.rand_action(envs.reset())
    actions = state["action"]

    def step() -> None:
        nonlocal state
        state["action"] = actions
        _, state = envs.step_and_maybe_reset(state)

    return Calls(step, count, envs.close)


def _processes(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def _megabytes(build: str) -> float:
    """Of a new Python that has built and stepped those envs, and of its workers (PSS)."""
    source = (
        f"from benchmarks.executors import *; x = Stepper({build}()); x.run(1); print(); input(); x.close()"
    )
    command = [sys.executable, "-u", "-c", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        total = sum(each.memory_full_info().pss for each in _processes(psutil.Process(child.pid)))
        child.communicate("\n")
    return total / 1e6


def under_async(count: int = 256) -> AsyncVectorEnv:
    return AsyncVectorEnv([functools.partial(Sleeper, WAIT)] * count)


def lockstep() -> None:
    builders = {
        "threads": lambda: Stepper(on_threads()),
        "async": lambda: Stepper(as_coroutines()),
        "Async": lambda: Stepper(under_async()),
        "TorchRL": lambda: _torchrl(256),  # Last, since it starts threads and the others fork.
    }
    rates = compare(builders, rounds=7, seconds=1)
    judge("256 envs on threads / the limit", rates["threads"], [256 / WAIT] * 7, 0.85)
    judge("1,024 async envs / the limit", rates["async"], [1024 / WAIT] * 7, 0.7)
    for peer in ("Async", "TorchRL"):
        print(f"256 envs under {peer} / the limit: {spread([rate * WAIT / 256 for rate in rates[peer]])}")
    show(rates)
    for build in ("on_threads", "as_coroutines", "under_async"):
        print(f"{build}: {_megabytes(build):.0f} MB; vecrt's target is under {MOST_MEGABYTES}")


class _Tasks:
    """A `Runner` with a task for each env of an AsyncPool. It gives its share of the limit."""

    def __init__(self, factory, count: int, **keywords) -> None:
        self._pool = vecrt.AsyncPool([functools.partial(factory, SHORT_WAIT, LONG_WAIT)] * count, **keywords)
        self._steps = 0

    async def _play(self) -> None:
        while True:
            async with self._pool.env() as env:
                await env.reset()
                is_over = False
                while not is_over:
                    _, _, terminated, truncated, _ = await env.step(0)
                    is_over = terminated or truncated
                    self._steps += 1

    async def _measure(self, seconds: float) -> float:
        tasks = [asyncio.create_task(self._play()) for _ in range(self._pool.num_envs)]
        await asyncio.sleep(3 * LONG_WAIT)  # At first no env is in a long wait, which would flatter it.
        steps, start = self._steps, time.perf_counter()
        await asyncio.sleep(seconds)
        rate = (self._steps - steps) / (time.perf_counter() - start)
        for task in tasks:
            task.cancel()
        await asyncio.sleep(LONG_WAIT)
        return rate

    def run(self, seconds: float) -> float:
        return asyncio.run(self._measure(seconds))

    def close(self) -> None:
        asyncio.run(self._pool.close())


def uneven() -> None:
    builders = {
        "async": lambda: _Tasks(AsyncSleeper, 256),
        "threads": lambda: _Tasks(Sleeper, 256, threads_per_worker=256),
        "Async": lambda: Stepper(AsyncVectorEnv([functools.partial(Sleeper, SHORT_WAIT, LONG_WAIT)] * 256)),
    }
    rates = compare(builders, rounds=3, seconds=3)
    limit = 256 / (0.95 * SHORT_WAIT + 0.05 * LONG_WAIT)
    judge("AsyncPool of 256 uneven async envs / the limit", rates["async"], [limit] * 3, 0.8)
    judge("The same on threads / the limit", rates["threads"], [limit] * 3, 0.8)
    print(f"The same under Async / the limit: {spread([rate / limit for rate in rates['Async']])}")


def many() -> None:
    def cpu_per_step(runner: Stepper) -> float:
        processes = [psutil.Process(), *[psutil.Process(each.pid) for each in runner.envs.processes]]
        before, start = sum(sum(each.cpu_times()[:2]) for each in processes), time.perf_counter()
        steps = runner.run(2) * (time.perf_counter() - start)
        return 1e6 * (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / steps

    with contextlib.closing(Stepper(as_coroutines(1024))) as few:
        with contextlib.closing(Stepper(as_coroutines(10_000))) as lots:
            small, large = zip(*[(cpu_per_step(few), cpu_per_step(lots)) for _ in range(5)])
    judge("CPU time of an async env's step, 10,000 envs / 1,024", large, small, 1, most=True)
    print(f"  microseconds: {spread(large, '.0f')} and {spread(small, '.0f')}")


if __name__ == "__main__":
    run_parts(__doc__, many, uneven, lockstep)
