"""Runners that step envs under a policy, and the policies that `benchmarks.learner` gives them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from torch import nn

import vecrt
from benchmarks.report import Calls
from benchmarks.workloads import Workload
from vecrt.system import native

Policy = Callable[[Any], Any]


class Network:
    """A 256 x 256 perceptron, or for images the usual Atari network. It answers in the type that it gets."""

    def __init__(self, workload: Workload, device: str) -> None:
        with workload.factory() as env:
            shape, action_space = env.observation_space.shape, env.action_space
        self._is_discrete = action_space.shape == ()
        width = int(action_space.n) if self._is_discrete else action_space.shape[0]
        if len(shape) == 3:
            layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]
            layers += [nn.Linear(512, width)]
        else:
            layers = [
                nn.Linear(shape[0], 256),
                nn.Tanh(),
                nn.Linear(256, 256),
                nn.Tanh(),
                nn.Linear(256, width),
            ]
        self.network = nn.Sequential(*layers).to(device)
        self._device = device

    def __call__(self, observations: Any) -> Any:
        with torch.inference_mode():
            outputs = self.network(torch.as_tensor(observations, device=self._device).float())
        if isinstance(observations, torch.Tensor):
            return outputs.argmax(1) if self._is_discrete else outputs.tanh()
        outputs = outputs.cpu().numpy()
        return outputs.argmax(1) if self._is_discrete else np.tanh(outputs)


class Waiting:
    """Sleeps for each row, as a policy does that waits for a GPU. Its actions are drawn beforehand."""

    def __init__(self, workload: Workload, seconds_a_row: float) -> None:
        with workload.factory() as env:
            space = batch_space(env.action_space, workload.num_envs)
        space.seed(0)
        self._actions = [space.sample() for _ in range(61)]
        self._seconds_a_row = seconds_a_row
        self._calls = 0

    def __call__(self, observations: Any) -> np.ndarray:
        time.sleep(self._seconds_a_row * len(observations))
        self._calls += 1
        return self._actions[self._calls % len(self._actions)][: len(observations)]


def factories_of(workload: Workload) -> list[Any]:
    return [workload.factory] * workload.num_envs


def stepping(kind: Callable[..., Any], workload: Workload, policy: Policy) -> Calls:
    """A plain loop over `step`, which keeps nothing."""
    envs = kind(factories_of(workload))
    observations = envs.reset(seed=0)[0]

    def step() -> None:
        nonlocal observations
        observations = envs.step(policy(observations))[0]

    return Calls(step, workload.num_envs, envs.close)


def rolling(workload: Workload, policy: Policy, steps: int, device: str | None = None, **way: Any) -> Calls:
    envs = vecrt.AsyncVectorEnv(factories_of(workload), device=device)
    envs.reset(seed=0)
    return Calls(lambda: envs.rollout(policy, steps, **way), steps * workload.num_envs, envs.close)


def _in_halves(pool: Any, workload: Workload, policy: Policy) -> Calls:
    def step() -> None:
        observations, _, _, _, infos = pool.recv()
        pool.send(policy(observations), infos["env_id"])

    pool.async_reset()
    return Calls(step, workload.num_envs // 2, pool.close)


def pooling(workload: Workload, policy: Policy, device: str | None = None) -> Calls:
    return _in_halves(
        vecrt.Pool(factories_of(workload), workload.num_envs // 2, device=device), workload, policy
    )


def envpool_in_halves(workload: Workload, policy: Policy) -> Calls:
    import envpool

    count, threads = workload.num_envs, min(workload.num_envs, native.usable_cores())
    pool = envpool.make_gymnasium(
        workload.envpool_id, num_envs=count, batch_size=count // 2, num_threads=threads
    )
    return _in_halves(pool, workload, policy)
