"""vecrt beside a policy, and beside another job. Torch has its default threads.

With --device cuda the networks are on the GPU. The part `waiting` needs EnvPool, from the extra `peers`.
"""

import functools
import multiprocessing
import time

import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import vecrt
from benchmarks import acting
from benchmarks.report import compare, faster, judge, run_parts, show, spread
from benchmarks.workloads import WORKLOADS
from vecrt.cli.timing import Limit, Stepper


def _sized(name: str):
    """A workload such as "Pong x 16", with any number of envs."""
    env, _, count = name.partition(" x ")
    workload = next(each for known, each in WORKLOADS.items() if known.startswith(env))
    return workload._replace(num_envs=int(count))


def _batches_on(device: str) -> str | None:
    """A network on the CPU gets NumPy batches, as it does from Gymnasium."""
    return None if device == "cpu" else device


def policy(device: str) -> None:
    ours = functools.partial(vecrt.AsyncVectorEnv, device=_batches_on(device))
    kinds = {"vecrt": ours, "Sync": SyncVectorEnv, "Async": AsyncVectorEnv}
    for name in ("CartPole x 64", "HalfCheetah x 16", "Pong x 8"):
        workload = _sized(name)
        network = acting.Network(workload, device)
        builders = {
            label: functools.partial(acting.stepping, kind, workload, network)
            for label, kind in kinds.items()
        }
        rates = compare(builders, 11)
        judge(
            f"{name} with a policy: vecrt / Gymnasium", rates["vecrt"], faster(rates, "Sync", "Async"), 1.35
        )
        show(rates)


def rollout(device: str) -> None:
    """The workers' copies of the network are on the CPU, whatever the device."""
    for name, target in (("CartPole x 64", 1.7), ("HalfCheetah x 16", 1.8)):
        workload = _sized(name)
        builders = {
            "rollout": functools.partial(acting.rolling, workload, acting.Network(workload, "cpu"), 128),
            "Sync": functools.partial(
                acting.stepping, SyncVectorEnv, workload, acting.Network(workload, device)
            ),
        }
        rates = compare(builders, 21, 0.3)
        judge(f"{name} with a policy: rollout in the workers / Sync", rates["rollout"], rates["Sync"], target)
        show(rates)


def caller(device: str) -> None:
    """What recording costs: a rollout in the caller, beside the same steps and forward passes alone."""
    batches = _batches_on(device)
    for name in ("CartPole x 8", "CartPole x 256", "HalfCheetah x 16", "Pong x 8"):
        workload = _sized(name)
        network = acting.Network(workload, device)
        rolling = functools.partial(acting.rolling, workload, network, 128, batches, where="caller")
        ours = functools.partial(vecrt.AsyncVectorEnv, device=batches)
        builders = {
            "rollout": functools.partial(rolling, overlap=False),
            "plain loop": functools.partial(acting.stepping, ours, workload, network),
        }
        if device != "cpu":
            builders["overlap"] = functools.partial(rolling, overlap=True)
        rates = compare(builders, 21, 0.2)
        judge(
            f"{name}, time: rollout in the caller / plain loop",
            rates["plain loop"],
            rates["rollout"],
            1.1,
            most=True,
        )
        show(rates)


def waiting(device: str) -> None:
    """A policy that only waits, so the device plays no part."""
    for name, seconds_a_row, target in (("HalfCheetah x 64", 25e-6, 0.75), ("Pong x 16", 300e-6, 0.8)):
        workload = _sized(name)
        waits = acting.Waiting(workload, seconds_a_row)
        builders = {
            "overlap": functools.partial(acting.rolling, workload, waits, 128, overlap=True),
            "Pool": functools.partial(acting.pooling, workload, waits),
            "step": functools.partial(acting.stepping, vecrt.AsyncVectorEnv, workload, waits),
            "Limit": functools.partial(Limit, workload.factory, workload.num_envs),
            # Last, since it starts threads.
            "EnvPool": functools.partial(acting.envpool_in_halves, workload, waits),
        }
        rates = compare(builders, 15, 0.3)
        # Of the two, the slower sets the pace: with many cores that is the policy.
        limit = [min(rate, 1 / seconds_a_row) for rate in rates["Limit"]]
        for label in ("overlap", "Pool"):
            judge(f"{name} with a waiting policy: {label} / limit", rates[label], rates["Limit"], target)
        for label in ("overlap", "Pool"):
            if name.startswith("HalfCheetah"):
                judge(f"{name} with a waiting policy: {label} / EnvPool", rates[label], rates["EnvPool"], 1.1)
            else:
                print(f"  {label} / EnvPool: {_ratios(rates[label], rates['EnvPool'])}")
            print(f"  {label} / the slower of the limit and the policy alone: {_ratios(rates[label], limit)}")
        print(f"  step / limit: {_ratios(rates['step'], rates['Limit'])}")
        show(rates)


def _ratios(rates: list[float], others: list[float]) -> str:
    return spread([rate / other for rate, other in zip(rates, others)])


def training(device: str) -> None:
    """100 gradient steps straight after a rollout, and with no vector env. Both are warmed up."""
    workload = _sized("CartPole x 64")
    policy = acting.Network(workload, device)
    optimizer, batch = torch.optim.Adam(policy.network.parameters()), torch.randn(512, 4, device=device)

    def phase() -> float:
        start = time.perf_counter()
        for _ in range(100):
            optimizer.zero_grad()
            policy.network(batch).square().mean().backward()
            optimizer.step()
        batch.sum().item()  # Waits for a GPU.
        return 1 / (time.perf_counter() - start)

    beside, alone = [], []
    for _ in range(15):
        phase()
        alone.append(phase())
        envs = acting.stepping(vecrt.AsyncVectorEnv, workload, policy)
        phase()  # The first writes after a fork copy their pages, once.
        envs.run(0.1)
        beside.append(phase())
        envs.close()
    judge("A training phase: after a rollout / with no vector env", beside, alone, 0.97)


class _TwoJobs:
    def __init__(self, kind, factories) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes, ends = zip(*[context.Pipe() for _ in range(2)])
        self._jobs = [context.Process(target=_job, args=(kind, factories, end)) for end in ends]
        for job in self._jobs:
            job.start()
        self.run(0)

    def run(self, seconds: float | None) -> float:
        for pipe in self._pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in self._pipes)

    def close(self) -> None:
        self.run(None)
        for job in self._jobs:
            job.join()


def _job(kind, factories, pipe) -> None:
    runner = Stepper(kind(factories))
    while (seconds := pipe.recv()) is not None:
        pipe.send(runner.run(seconds))
    runner.close()
    pipe.send(0)


def two_jobs(device: str) -> None:
    for name in ("CartPole x 64", "HalfCheetah x 16"):
        factories = [WORKLOADS[name].factory] * WORKLOADS[name].num_envs
        kinds = {"vecrt": vecrt.AsyncVectorEnv, "Sync": SyncVectorEnv}
        rates = compare(
            {label: functools.partial(_TwoJobs, kind, factories) for label, kind in kinds.items()}, 11
        )
        judge(f"{name}, two jobs on the same cores: vecrt / Sync", rates["vecrt"], rates["Sync"], 0.85)


if __name__ == "__main__":
    run_parts(__doc__, policy, rollout, caller, waiting, training, two_jobs, device="cpu")
