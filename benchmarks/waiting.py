"""Envs that wait, and workers that share their cores."""

import functools
import os
import subprocess
import sys

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import vecrt
from benchmarks.report import Calls, compare, faster, judge, run_parts, show
from benchmarks.workloads import Sleeper, cartpole, half_cheetah
from vecrt.cli.timing import Stepper, random_actions


def _runners(factories, use=None, **options):
    return {
        "vecrt": lambda: Stepper(vecrt.AsyncVectorEnv(factories, **options), use),
        "Async": lambda: Stepper(AsyncVectorEnv(factories), use),
        "Sync": lambda: Stepper(SyncVectorEnv(factories), use),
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


def _against_gymnasium(condition: str, make_use=lambda size: None) -> None:
    for label, factories, size in (
        ("CartPole x 64", [cartpole] * 64, 4),
        ("HalfCheetah x 16", [half_cheetah] * 16, 17),
    ):
        rates = compare(_runners(factories, make_use(size)), rounds=15)
        judge(f"{label}, {condition}: vecrt / Gymnasium", rates["vecrt"], faster(rates, "Sync", "Async"), 1)
        show(rates)


def busy_process() -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _against_gymnasium("beside a busy process")
        finally:
            busy.kill()


def policy() -> None:
    import torch
    from torch import nn

    torch.set_num_threads(2)

    def make_use(size: int):
        network = nn.Sequential(
            nn.Linear(size, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 6)
        )
        return torch.inference_mode()(lambda batch: network(torch.from_numpy(batch).float()))

    waits = os.environ.get("OMP_WAIT_POLICY", "the default")
    _against_gymnasium(f"two-thread torch policy, OMP_WAIT_POLICY is {waits}", make_use)


if __name__ == "__main__":
    run_parts(__doc__, one_env_a_worker, pool, busy_process, policy)
