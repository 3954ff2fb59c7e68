"""`vecrt bench`."""

import contextlib
import json
import math
import statistics
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import psutil
import typer
from gymnasium.vector import SyncVectorEnv
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from vecrt.cli import timing
from vecrt.cli.common import AsJson, EnvId, EnvKwargs, NumWorkers, command, parse_pairs
from vecrt.system import native
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import factory_for
from vecrt.worker.factories import Factory

_ROUNDS = 5
_LABELS = {"vecrt": "vecrt", "sync": "Gymnasium Sync", "async": "Gymnasium Async", "limit": "bare loops"}


def bench(
    env_id: EnvId,
    num_envs: Annotated[int, typer.Option(min=1)] = 32,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Timed seconds for each runner.")] = 2.0,
    num_workers: NumWorkers = None,
    env_kwarg: EnvKwargs = None,
    as_json: AsJson = False,
) -> None:
    """Time an env under vecrt, Gymnasium's two vector envs, and a bare loop on each core."""
    with command():
        if math.isnan(seconds):
            raise ValueError("--seconds must be a number")
        factory = factory_for(env_id, (), parse_pairs("--env-kwarg", env_kwarg))
        report = {"env": env_id, "num_envs": num_envs, **_measure(factory, num_envs, num_workers, seconds)}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _measure(factory: Factory, num_envs: int, num_workers: int | None, seconds: float) -> dict[str, Any]:
    factories = [factory] * num_envs
    peers: dict[str, Callable[[], timing.Runner]] = {
        "limit": lambda: timing.Limit(factory, num_envs),
        "async": lambda: timing.Stepper(timing.gymnasium_async(factories)),
        "sync": lambda: timing.Stepper(SyncVectorEnv(factories)),
    }
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        # With no thread of its own, the bar takes no core from the runners and forking stays safe.
        bar = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
        task = stack.enter_context(bar).add_task("timing", total=(len(peers) + 1) * _ROUNDS)
        warnings.filterwarnings("ignore", ".*mostly wait")  # The advice below says so.
        envs = stack.enter_context(AsyncVectorEnv(factories, num_workers=num_workers))
        runners: dict[str, timing.Runner] = {"vecrt": timing.Stepper(envs)}
        suggestion, advice = _advise(envs, runners["vecrt"], min(seconds, 0.5))
        failures = {}
        for name, build in peers.items():
            try:
                runner = stack.enter_context(contextlib.closing(build()))
                runner.run(0)
                runners[name] = runner
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
        rates = timing.take_turns(
            runners, _ROUNDS, seconds / _ROUNDS, lambda: bar.update(task, advance=1, refresh=True)
        )
    return {
        "cores": native.usable_cores(),
        "num_workers": len(envs.processes),
        "steps_per_second": {name: statistics.median(own) for name, own in rates.items()},
        "spread": {name: [min(own), max(own)] for name, own in rates.items()},
        "vecrt_ratio": {name: timing.median_ratio(rates["vecrt"], own) for name, own in rates.items()},
        "failures": failures,
        "suggested_num_workers": suggestion,
        "advice": advice,
    }


def _advise(envs: AsyncVectorEnv, runner: timing.Runner, seconds: float) -> tuple[int, str]:
    """Suggest a number of workers from where their time goes."""

    def clocks() -> list[float]:
        rows = [
            (own.env_seconds, own.waiting_seconds, sum(psutil.Process(own.pid).cpu_times()[:4]))
            for own in envs.stats()
        ]
        return [sum(column) for column in zip(*rows)]

    runner.run(0)
    before = clocks()
    runner.run(max(seconds, 0.2))  # Process times count in hundredths of a second.
    in_envs, waiting, on_core = (now - then for now, then in zip(clocks(), before))
    cores, busy = native.usable_cores(), in_envs / (in_envs + waiting)
    if on_core < in_envs / 2 and envs.num_workers < envs.num_envs:
        count = min(envs.num_envs, math.ceil(cores * in_envs / max(on_core, 0.01)))
        if count > envs.num_workers:
            return count, "the envs mostly wait, so more of them can run than there are cores"
    if on_core >= in_envs / 2 and busy * envs.num_workers < 0.6:
        return 0, "all envs together take less time than passing a step on; more envs would change that"
    count = envs.num_workers if on_core < in_envs / 2 else min(cores, envs.num_envs)
    return count, f"the workers spend {busy:.0%} of their time in the envs"


def _show(report: dict[str, Any]) -> None:
    title = "{env} x {num_envs}, {cores} cores".format(**report)
    table = Table("runner", "env steps/s", "range", "vecrt / runner", title=Text(title))
    for name, label in _LABELS.items():
        if name in report["failures"]:
            table.add_row(label, "fails", Text(report["failures"][name]))
        else:
            spread = "{:,.0f} to {:,.0f}".format(*report["spread"][name])
            table.add_row(
                label,
                f"{report['steps_per_second'][name]:,.0f}",
                spread,
                f"{report['vecrt_ratio'][name]:.2f}",
            )
    Console().print(table)
    print("Suggested: num_workers={suggested_num_workers} ({advice}).".format(**report))
