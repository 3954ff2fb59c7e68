"""`vecrt bench`."""

import contextlib
import enum
import functools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer
from gymnasium.vector import SyncVectorEnv
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from vecrt.batching.compiled import core
from vecrt.cli import timing
from vecrt.cli.common import AsJson, EnvId, EnvKwargs, NumWorkers, command, parse_pairs
from vecrt.system import native
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import factory_for
from vecrt.worker.factories import Factory

_ROUNDS = 5
_WORTHWHILE_GAIN = 1.3
_CHEAP_SECONDS = 0.001  # For a step of all envs in one process.
_LABELS = {
    "vecrt": "vecrt",
    "serial": "vecrt, no workers",
    "sync": "Gymnasium Sync",
    "async": "Gymnasium Async",
    "limit": "bare loops",
}


class Agents(enum.StrEnum):
    ROWS = "rows"
    DICT = "dict"


def bench(
    env_id: EnvId,
    num_envs: Annotated[int, typer.Option(min=1)] = 32,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Timed seconds for each runner.")] = 2.0,
    num_workers: NumWorkers = None,
    threads_per_worker: Annotated[int | None, typer.Option(min=1, help="For envs that wait.")] = None,
    env_kwarg: EnvKwargs = None,
    agents: Annotated[Agents, typer.Option(help="The form of a multi-agent env's batch.")] = Agents.ROWS,
    policy: Annotated[
        bool, typer.Option(help="Also time it beside a torch policy, if torch is there.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Time an env under vecrt, Gymnasium's two vector envs, and a bare loop on each core."""
    with command():
        if math.isnan(seconds):
            raise ValueError("--seconds must be a number")
        factory = factory_for(env_id, (), parse_pairs("--env-kwarg", env_kwarg))
        make = functools.partial(
            AsyncVectorEnv,
            agents=agents.value,
            num_workers=num_workers,
            threads_per_worker=threads_per_worker,
        )
        report = {
            "env": env_id,
            "num_envs": num_envs,
            **_measure(make, [factory] * num_envs, seconds, policy),
        }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _measure(
    make: Callable[..., AsyncVectorEnv], factories: list[Factory], seconds: float, policy: bool
) -> dict[str, Any]:
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        # With no thread of its own, the bar takes no core from the runners.
        bar = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
        stack.enter_context(bar)
        warnings.filterwarnings("ignore", ".*mostly wait")  # The advice says so.
        envs = stack.enter_context(make(factories))
        runners: dict[str, timing.Runner] = {"vecrt": timing.Stepper(envs)}
        peers: dict[str, Callable[[], timing.Runner]] = {
            "limit": lambda: timing.Limit(factories[0], len(factories)),
            "async": lambda: timing.Stepper(timing.gymnasium_async(factories)),
            "sync": lambda: timing.Stepper(SyncVectorEnv(factories)),
        }
        in_caller = functools.partial(make, num_workers=0, threads_per_worker=None)
        is_async = envs._plan.executor == "loop"
        owns_several_rows = envs.agents or envs.num_envs > len(factories)
        if owns_several_rows or is_async:  # Gymnasium's classes cannot hold these.
            peers = {"serial": lambda: timing.Stepper(in_caller(factories))}
        failures = {}
        for name, build in peers.items():
            try:
                runner = stack.enter_context(contextlib.closing(build()))
                runner.run(0)
                runners[name] = runner
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0]

        def take_turns(label: str, own: dict[str, Any]) -> dict[str, Any]:
            task = bar.add_task(label, total=len(own) * _ROUNDS)
            tick = functools.partial(bar.update, task, advance=1, refresh=True)
            return _figures(timing.take_turns(own, _ROUNDS, seconds / _ROUNDS, tick))

        report = take_turns("timing", runners)
        with in_caller(factories[:1]) as one:
            on_core = 1.0 if is_async else _share_on_core(timing.Stepper(one))
        advice = _advise(envs, runners["vecrt"], on_core)
        with_policy = None
        if policy and (forward := _policy(envs)):
            steppers = {name: each for name, each in runners.items() if isinstance(each, timing.Stepper)}
            for stepper in steppers.values():
                stepper.use = forward
            with_policy = take_turns("beside a policy", steppers)
    return {
        "cores": native.usable_cores(),
        "num_workers": len(envs.processes),
        "core": "compiled" if core else "python",
        **report,
        "with_policy": with_policy,
        "failures": failures,
        "suggested_num_workers": advice.num_workers,
        "suggested_threads_per_worker": advice.threads_per_worker,
        "advice": advice.reason,
        "too_cheap": _is_too_cheap(report, with_policy, len(factories)),
    }


def _figures(rates: dict[str, list[float]]) -> dict[str, Any]:
    medians = {name: statistics.median(own) for name, own in rates.items()}
    return {
        "steps_per_second": medians,
        "spread": {name: [min(own), max(own)] for name, own in rates.items()},
        "vecrt_ratio": {name: medians["vecrt"] / rate for name, rate in medians.items()},
    }


def _is_too_cheap(alone: dict[str, Any], with_policy: dict[str, Any] | None, num_envs: int) -> bool:
    """Whether workers gain little over one process, and the cause is that the envs take so little time."""
    serial = "sync" if "sync" in alone["vecrt_ratio"] else "serial"
    if serial not in alone["vecrt_ratio"]:
        return False
    gain = min(figures["vecrt_ratio"][serial] for figures in (alone, with_policy) if figures)
    seconds_per_batch = num_envs / alone["steps_per_second"][serial]
    return gain < _WORTHWHILE_GAIN and seconds_per_batch < _CHEAP_SECONDS


def _policy(envs: AsyncVectorEnv) -> Callable[[Any], Any] | None:
    try:
        from vecrt.learning.networks.stand_in import stand_in
    except ModuleNotFoundError:
        return None
    return stand_in(envs.single_observation_space, envs.num_envs)


def _share_on_core(one: timing.Stepper) -> float:
    """Of one env's time. An env that is kept from a core by other jobs does not sleep, and so counts as 1."""
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    sleeps_before = native.sleeps()
    calls_per_second = one.run(0.2) / one.envs.num_envs
    cpu_seconds = time.process_time() - cpu_start
    wall_seconds = time.perf_counter() - wall_start
    if sleeps_before is not None:
        sleeps = (native.sleeps() or 0) - sleeps_before
        calls = calls_per_second * wall_seconds
        if sleeps < calls / 20:
            return 1.0
    return cpu_seconds / wall_seconds


class _Advice(NamedTuple):
    num_workers: int
    reason: str
    threads_per_worker: int | None = None


def _advise(envs: AsyncVectorEnv, runner: timing.Runner, on_core: float) -> _Advice:
    """Suggest settings from where the workers' time goes. `on_core` is from `_share_on_core`."""
    cores = native.usable_cores()
    count = len(envs.env_fns)
    workers = min(cores, count)
    if envs._plan.executor == "loop":
        return _Advice(workers, "the envs are async, so they all wait at the same time")
    if on_core < 0.5:
        reason = f"the envs mostly wait; if they are not safe on threads, pass num_workers={count} instead"
        return _Advice(workers, reason, threads_per_worker=math.ceil(count / workers))
    in_envs_before, waiting_before = _worker_seconds(envs)
    runner.run(0.2)
    in_envs_after, waiting_after = _worker_seconds(envs)
    in_envs = in_envs_after - in_envs_before
    waiting = waiting_after - waiting_before
    busy = in_envs / (in_envs + waiting)
    if busy * envs.num_workers < 0.6:
        return _Advice(
            0, "all envs together take less time than passing a step on; more envs would change that"
        )
    return _Advice(workers, f"the workers spend {min(busy, 1):.0%} of their time in the envs")


def _worker_seconds(envs: AsyncVectorEnv) -> tuple[float, float]:
    """How long all workers together have been in the envs, and how long they have waited."""
    workers = envs.stats()
    in_envs = sum(worker.env_seconds for worker in workers)
    waiting = sum(worker.waiting_seconds for worker in workers)
    return in_envs, waiting


def _show(report: dict[str, Any]) -> None:
    title = "{env} x {num_envs}, {cores} cores".format(**report)
    Console().print(_table(title, report, report["failures"]))
    if report["with_policy"]:
        Console().print(_table("Beside a 256 x 256 torch policy", report["with_policy"], {}))
    print(
        "The compiled core is in use." if core else "The compiled core is not in use: this is Python alone."
    )
    if report["too_cheap"]:
        print(
            "This env is too cheap to gain much: one process steps all its copies in under a millisecond. "
            "Workers pay off with a slower env, or with a larger --num-envs."
        )
    settings = f"num_workers={report['suggested_num_workers']}"
    if threads := report["suggested_threads_per_worker"]:
        settings += f", threads_per_worker={threads}"
    print(f"Suggested: {settings} ({report['advice']}).")


def _table(title: str, figures: dict[str, Any], failures: dict[str, str]) -> Table:
    table = Table("runner", "env steps/s", "range", "vecrt / runner", title=Text(title))
    for name, label in _LABELS.items():
        if name in failures:
            table.add_row(label, "fails", Text(failures[name]))
        elif name in figures["spread"]:
            spread = "{:,.0f} to {:,.0f}".format(*figures["spread"][name])
            rate = figures["steps_per_second"][name]
            ratio = figures["vecrt_ratio"][name]
            table.add_row(label, f"{rate:,.0f}", spread, f"{ratio:.2f}")
    return table
