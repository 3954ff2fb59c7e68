"""vecrt beside a torch policy with default threads, and beside another job."""

import functools
import multiprocessing
import time

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import nn

import vecrt
from benchmarks.report import Calls, compare, faster, judge, run_parts, show
from benchmarks.workloads import WORKLOADS
from vecrt.cli.timing import Stepper


class Policy:
    """A 256 x 256 perceptron, or for images the usual Atari network."""

    def __init__(self, env) -> None:
        shape, self._is_discrete = env.observation_space.shape, env.action_space.shape == ()
        width = int(env.action_space.n) if self._is_discrete else env.action_space.shape[0]
        layers = [nn.Linear(shape[0], 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, width)]
        if len(shape) == 3:
            layers = [
                nn.Conv2d(4, 32, 8, 4),
                nn.ReLU(),
                nn.Conv2d(32, 64, 4, 2),
                nn.ReLU(),
                nn.Conv2d(64, 64, 3),
            ]
            layers += [nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, width)]
        self.network = nn.Sequential(*layers)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            outputs = self.network(torch.from_numpy(observations).float()).numpy()
        return outputs.argmax(1) if self._is_discrete else np.tanh(outputs)


def _setting(name: str):
    workload = WORKLOADS[name]
    return [workload.factory] * workload.num_envs, Policy(workload.factory())


def _acting(kind, factories, policy) -> Calls:
    envs = kind(factories)
    latest = [envs.reset(seed=0)[0]]

    def step() -> None:
        latest[0] = envs.step(policy(latest[0]))[0]

    return Calls(step, len(factories), envs.close)


def policy() -> None:
    kinds = {"vecrt": vecrt.AsyncVectorEnv, "Sync": SyncVectorEnv, "Async": AsyncVectorEnv}
    for name in ("CartPole x 64", "HalfCheetah x 16", "Pong x 8"):
        setting = _setting(name)
        rates = compare(
            {label: functools.partial(_acting, kind, *setting) for label, kind in kinds.items()}, 11
        )
        judge(
            f"{name} with a policy: vecrt / Gymnasium", rates["vecrt"], faster(rates, "Sync", "Async"), 1.35
        )
        show(rates)


def rollout() -> None:
    def rolling(factories, policy) -> Calls:
        envs = vecrt.AsyncVectorEnv(factories)
        envs.reset(seed=0)
        return Calls(lambda: envs.rollout(policy, 128), 128 * len(factories), envs.close)

    for name, target in (("CartPole x 64", 1.9), ("HalfCheetah x 16", 1.6)):
        setting = _setting(name)
        sync = functools.partial(_acting, SyncVectorEnv, *setting)
        rates = compare({"rollout": functools.partial(rolling, *setting), "Sync": sync}, 11, 0.3)
        judge(f"{name} with a policy: rollout / Sync", rates["rollout"], rates["Sync"], target)
        show(rates)


def training() -> None:
    """100 gradient steps straight after a rollout, and with no vector env. Both are warmed up."""
    factories, policy = _setting("CartPole x 64")
    optimizer, batch = torch.optim.Adam(policy.network.parameters()), torch.randn(512, 4)

    def phase() -> float:
        start = time.perf_counter()
        for _ in range(100):
            optimizer.zero_grad()
            policy.network(batch).square().mean().backward()
            optimizer.step()
        return 1 / (time.perf_counter() - start)

    beside, alone = [], []
    for _ in range(15):
        phase()
        alone.append(phase())
        envs = _acting(vecrt.AsyncVectorEnv, factories, policy)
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


def two_jobs() -> None:
    for name in ("CartPole x 64", "HalfCheetah x 16"):
        factories = [WORKLOADS[name].factory] * WORKLOADS[name].num_envs
        kinds = {"vecrt": vecrt.AsyncVectorEnv, "Sync": SyncVectorEnv}
        rates = compare(
            {label: functools.partial(_TwoJobs, kind, factories) for label, kind in kinds.items()}, 11
        )
        judge(f"{name}, two jobs on the same cores: vecrt / Sync", rates["vecrt"], rates["Sync"], 0.85)


if __name__ == "__main__":
    run_parts(__doc__, policy, rollout, training, two_jobs)
