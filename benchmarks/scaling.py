"""How time and memory grow with envs, workers and graph size."""

import functools
import statistics
import time

import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv

import vecrt
from benchmarks.report import compare, faster, judge, run_parts, show
from benchmarks.workloads import Replay, cartpole, floats, graph
from vecrt.cli.timing import Stepper, random_actions
from vecrt.system import native


def stepper(factory, n: int, **options):
    return lambda: Stepper(vecrt.AsyncVectorEnv([factory] * n, **options))


def _pss(build) -> int:
    """The proportional memory of the caller and its workers together, less what the caller had before."""
    before = psutil.Process().memory_full_info().pss
    runner = build()
    runner.run(0.5)
    pids = [None, *[process.pid for process in runner.envs.processes]]
    total = sum(psutil.Process(pid).memory_full_info().pss for pid in pids)
    runner.close()
    return total - before


def envs() -> None:
    cartpole().close()  # So that its imports count for neither.
    ours = _pss(stepper(cartpole, 1024)) / 1024
    theirs = _pss(lambda: Stepper(AsyncVectorEnv([cartpole] * 64))) / 64
    print(f"kB of PSS per env: vecrt x 1,024 {ours / 1e3:.0f}, Async x 64 {theirs / 1e3:.0f}")
    rates = compare({"64": stepper(cartpole, 64), "1024": stepper(cartpole, 1024)})
    judge("CartPole, time per env step: 1,024 envs / 64", rates["64"], rates["1024"], 1.2, most=True)


def start() -> None:
    """From the constructor's call to the first observations, with a worker for each env."""
    cartpole().close()
    builders = {"vecrt": functools.partial(vecrt.AsyncVectorEnv, num_workers=64), "Async": AsyncVectorEnv}
    seconds, memory = {name: [] for name in builders}, {name: [] for name in builders}
    for _ in range(9):
        for name, build in builders.items():
            began = time.perf_counter()
            vector = build([cartpole] * 64)
            vector.reset(seed=0)
            seconds[name].append(time.perf_counter() - began)
            for _ in range(30):
                vector.step(vector.action_space.sample())
            memory[name].append(
                sum(psutil.Process(each.pid).memory_full_info().pss for each in vector.processes)
            )
            vector.close()
    for name in builders:
        each_time, each_memory = np.median(seconds[name]) / 64, np.median(memory[name]) / 64
        print(f"{name}: {each_time * 1e3:.1f} ms and {each_memory / 1e6:.1f} MB a worker")
    for what, found, target in ("time", seconds, 2), ("memory", memory, 1.2):
        judge(f"64 workers, {what}: vecrt / Async", found["vecrt"], found["Async"], target, most=True)


def workers() -> None:
    counts = [factor * native.usable_cores() for factor in (1, 2, 4)]
    rates = compare({str(count): stepper(cartpole, 64, num_workers=count) for count in counts})
    judge("CartPole x 64: 4 workers a core / best", rates[str(counts[-1])], faster(rates, *rates), 0.5)
    show(rates)


def caller() -> None:
    """Time in `step_async` and `step_wait` when the replies are there already, so that none is waiting."""
    print("The caller's CPU time for one step, in microseconds")
    for count in (2, 8, 64):
        cells = []
        for n in (64, 512, 4096):
            with vecrt.AsyncVectorEnv([lambda: Replay(floats(4))] * n, num_workers=count) as vector:
                action, costs = random_actions(vector.action_space), []
                vector.reset()
                for _ in range(60):
                    actions, start = action(), time.thread_time()
                    vector.step_async(actions)
                    cost = time.thread_time() - start
                    time.sleep(0.03)
                    start = time.thread_time()
                    vector.step_wait()
                    costs.append(cost + time.thread_time() - start)
            cells.append(f"{n} envs {1e6 * statistics.median(costs):.0f}")
        print(f"  {count} workers:", "; ".join(cells))


def graphs() -> None:
    for form in ("instances", "packed"):
        builders = {
            str(scale): stepper(functools.partial(graph, scale), 32, graphs=form) for scale in (1, 10, 100)
        }
        rates = compare(builders, rounds=11)
        for small, large in (("1", "10"), ("10", "100")):
            judge(
                f"Graph x 32, {form}: time at size {large} / {small}",
                rates[small],
                rates[large],
                10,
                most=True,
            )
        sizes = [f"{_pss(build) / 1e6:.0f}" for build in builders.values()]
        print(f"  PSS at sizes 1, 10 and 100: {', '.join(sizes)} MB")


def supervision() -> None:
    rates = compare(
        {
            "plain": stepper(cartpole, 64),
            "supervised": stepper(cartpole, 64, max_restarts=3, step_timeout=10),
        },
        rounds=101,
        seconds=0.05,
    )
    judge("CartPole x 64: supervised / plain", rates["supervised"], rates["plain"], 0.97)


def cycle() -> None:
    for context in ("fork", "forkserver"):
        times = []
        for _ in range(21):
            start = time.perf_counter()
            with vecrt.AsyncVectorEnv([cartpole] * 2, context=context) as vector:
                vector.reset()
            times.append(time.perf_counter() - start)
        median = statistics.median(times)
        print(f"Create, reset and close 2 envs, {context}: {median:.3f} s; the first time {times[0]:.3f} s")


if __name__ == "__main__":
    run_parts(__doc__, envs, start, workers, caller, graphs, supervision, cycle)
