"""Envs that wait, and workers that share their cores."""

import functools
import subprocess
import sys

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import vecrt
from benchmarks.report import Calls, compare, faster, judge, run_parts, show
from benchmarks.workloads import Sleeper, cartpole, half_cheetah
from vecrt.cli.timing import Stepper, random_actions

_EVEN = {"CartPole x 64": [cartpole] * 64, "HalfCheetah x 16": [half_cheetah] * 16}


def _runners(factories, **options):
    return {
        "vecrt": lambda: Stepper(vecrt.AsyncVectorEnv(factories, **options)),
        "Async": lambda: Stepper(AsyncVectorEnv(factories)),
        "Sync": lambda: Stepper(SyncVectorEnv(factories)),
    }


def one_env_a_worker() -> None:
    for label, factory in (("CartPole", cartpole), ("1 ms sleeper", functools.partial(Sleeper, 0.001))):
        rates = compare(_runners([factory] * 16, num_workers=16), rounds=11)
        judge(f"{label} x 16 on 16 workers: vecrt / Async", rates["vecrt"], rates["Async"], 1)


def pool() -> None:
    factories = [functools.partial(Sleeper, 0.001, 0.05)] * 16

    def build() -> Calls:
        envs = vecrt.Pool(factories, batch_size=4, num_workers=16)
        action = random_actions(envs.action_space)
        envs.async_reset(seed=0)
        return Calls(lambda: envs.send(action(), envs.recv()[4]["env_id"]), 4, envs.close)

    rates = compare({"Pool": build, "Async": lambda: Stepper(AsyncVectorEnv(factories))}, rounds=9, seconds=1)
    judge("16 uneven sleepers: Pool(batch_size=4) / Async", rates["Pool"], rates["Async"], 5)
    show(rates)


def even_pool() -> None:
    def build(factories) -> Calls:
        envs = vecrt.Pool(factories * 2, batch_size=len(factories))
        action = random_actions(envs.action_space)
        envs.async_reset(seed=0)
        return Calls(lambda: envs.send(action(), envs.recv()[4]["env_id"]), len(factories), envs.close)

    for label, factories in _EVEN.items():
        rates = compare(
            {"Pool": functools.partial(build, factories), "vecrt": _runners(factories)["vecrt"]}, 15
        )
        judge(f"{label}: a Pool of twice as many / lockstep", rates["Pool"], rates["vecrt"], 0.95)


def busy_process() -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for label, factories in _EVEN.items():
                rates = compare(_runners(factories), rounds=9)
                others = faster(rates, "Sync", "Async")
                judge(f"{label}, beside a busy process: vecrt / Gymnasium", rates["vecrt"], others, 1)
        finally:
            busy.kill()


if __name__ == "__main__":
    run_parts(__doc__, one_env_a_worker, pool, even_pool, busy_process)
