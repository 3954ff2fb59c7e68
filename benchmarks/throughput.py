"""Time the seven workloads under vecrt, the limit and the peers. Writes a table and a chart.

The peers need the extra `peers`.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gymnasium.vector import SyncVectorEnv

import vecrt
from benchmarks import chart, report
from benchmarks.lockstep import Lockstep
from benchmarks.peers import PEERS, Settings
from benchmarks.workloads import WORKLOADS
from vecrt.cli.timing import Limit, Runner, Stepper, gymnasium_async, median_ratio, take_turns

# The workload, vecrt's runner, what it is compared with, and the least ratio.
TARGETS = [
    ("CartPole x 64", "vecrt", "Gymnasium", 1.25),
    ("HalfCheetah x 16", "vecrt", "Gymnasium", 1.4),
    ("Pong x 8", "vecrt", "Gymnasium", 1.4),
    ("Graph x 32", "vecrt", "Gymnasium", 1.25),
    ("CartPole x 8", "vecrt", "Limit", 0.62),
    ("CartPole x 64", "vecrt", "Limit", 0.88),
    ("HalfCheetah x 16", "vecrt", "Limit", 0.85),
    ("Pong x 8", "vecrt", "Limit", 0.9),
    ("CartPole x 8", "vecrt", "Sync", 1.4),
    ("Nested x 32", "vecrt", "Sync", 2),
    ("Graph x 32", "vecrt", "Sync", 2),
    ("Camera x 8", "vecrt", "Sync", 3),
]


def best(settings: Settings, label: str) -> Runner | None:
    """The runner that is fastest in a short trial, or None if none of them works."""
    runners = {}
    for name, build in settings.items():
        try:
            runner = build()
            runner.run(0)
            runners[name] = runner
        except ModuleNotFoundError:
            raise
        except Exception as error:
            print(f"{label}, {name}, fails: {error!r:.120}")
    if not runners:
        return None
    rates = take_turns(runners, 3, 0.2)
    winner = max(runners, key=lambda name: statistics.median(rates[name]))
    print(f"{label} runs with: {winner}")
    for name in runners.keys() - {winner}:
        runners[name].close()
    return runners[winner]


def measure(name: str, peers: bool, rounds: int, seconds: float) -> report.Rates:
    """A runner that fails has no rates."""
    workload = WORKLOADS[name]
    factories = [workload.factory] * workload.num_envs
    bare_loops = (Limit, Lockstep) if workload.works else ()
    runners: dict[str, Runner | None] = {
        "vecrt": Stepper(vecrt.AsyncVectorEnv(factories)),
        "vecrt, caller steps": Stepper(vecrt.AsyncVectorEnv(factories, caller_steps=True)),
        "vecrt, no copy": Stepper(vecrt.AsyncVectorEnv(factories, copy=False)),
        **{kind.__name__: kind(workload.factory, workload.num_envs) for kind in bare_loops},
        "Sync": Stepper(SyncVectorEnv(factories)),
        "Sync, no copy": Stepper(SyncVectorEnv(factories, copy=False)),
        "Async": Stepper(gymnasium_async(factories)),
    }
    for peer, settings in PEERS.items() if peers else ():
        if tried := settings(workload):
            runners[peer] = best(tried, f"{name}: {peer}")
    with contextlib.ExitStack() as stack:
        working = {
            key: stack.enter_context(contextlib.closing(each)) for key, each in runners.items() if each
        }
        return {key: [] for key in runners} | take_turns(working, rounds, seconds)


def table(results: dict[str, report.Rates]) -> str:
    def cell(rates: list[float] | None) -> str:
        if not rates:
            return "-" if rates is None else "fails"
        return report.spread([rate / 1000 for rate in rates], ".0f" if min(rates) >= 1e5 else ".3g")

    runners = dict.fromkeys(runner for rates in results.values() for runner in rates)
    rows = [["Thousand env steps/s", *results], ["---"] * (len(results) + 1)]
    rows += [[runner, *[cell(rates.get(runner)) for rates in results.values()]] for runner in runners]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[""], help="the start of their names, such as Pong")
    parser.add_argument("--no-peers", action="store_true", help="only Gymnasium and the limit")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each runner in each round")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    peers = not arguments.no_peers
    hardware = report.hardware(*(("stable-baselines3", "tianshou", "torchrl", "envpool") if peers else ()))
    results = {}
    for name in WORKLOADS:
        if name.startswith(tuple(arguments.workloads)):
            # In a new process, so that no peer's threads or imports outlast a workload.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results[name] = pool.submit(
                    measure, name, peers, arguments.rounds, arguments.seconds
                ).result()
    print(hardware, table(results), sep="\n\n")
    for name, runner, other, target in TARGETS:
        if rates := results.get(name):
            others = report.faster(rates, "Sync", "Async") if other == "Gymnasium" else rates[other]
            report.judge(f"{name}: {runner} / {other}", rates[runner], others, target)
            if other != "Sync" and "Lockstep" in rates:
                print(f"  bare loops in lockstep: {median_ratio(rates['Lockstep'], others):.2f}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "throughput.md").write_text(f"{hardware}\n\n{table(results)}")
    (arguments.out / "throughput.json").write_text(json.dumps(results))
    ratios = {
        name: {runner: median_ratio(own, rates["Sync"]) if own else None for runner, own in rates.items()}
        for name, rates in results.items()
    }
    chart.draw(ratios, hardware.partition(", Python")[0], arguments.out / "throughput.png")


if __name__ == "__main__":
    main()
