"""Timing vector envs against each other, and against bare env loops."""

import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import VectorEnv

from vecrt.supervisor.backend import divide
from vecrt.system import native
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory

_ACTIONS = 61  # Drawn beforehand and cycled, so that sampling is not timed.


class Runner(Protocol):
    def run(self, seconds: float) -> float:
        """Return env steps per second."""

    def close(self) -> None: ...


def calls_per_second(call: Callable[[], Any], seconds: float) -> float:
    count, start = 0, perf_counter()
    while True:
        call()
        count += 1
        if (elapsed := perf_counter() - start) >= seconds:
            return count / elapsed


def random_actions(space: gymnasium.Space[Any], seed: int = 0) -> Callable[[], Any]:
    space = copy.deepcopy(space)
    space.seed(seed)
    return itertools.cycle([space.sample() for _ in range(_ACTIONS)]).__next__


class Stepper:
    """Steps a vector env with random actions, and passes each batch of observations to `use`."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], use: Callable[[Any], Any] | None = None) -> None:
        self.envs = envs
        self.use = use
        self._action = random_actions(envs.action_space)
        self._observations = envs.reset(seed=0)[0]

    def _step(self) -> None:
        self._observations = self.envs.step(self._action())[0]  # Held until the next, as in a real loop.
        if self.use:
            self.use(self._observations)

    def run(self, seconds: float) -> float:
        return self.envs.num_envs * calls_per_second(self._step, seconds)

    def close(self) -> None:
        self.envs.close()


class BareLoop(gymnasium.Env[Any, Any]):
    """Holds envs in a worker. A reset takes the place of a step, as in a vector env."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, factory: Factory, seeds: range) -> None:
        self._envs = [factory() for _ in seeds]
        self._ended = [False] * len(seeds)
        self._action = random_actions(self._envs[0].action_space, seeds.start)
        for env, seed in zip(self._envs, seeds):
            env.reset(seed=seed)

    def step_all(self) -> None:
        ended, action = self._ended, self._action
        for index, env in enumerate(self._envs):
            if ended[index]:
                env.reset()
                ended[index] = False
            else:
                _, _, terminated, truncated, _ = env.step(action())
                ended[index] = terminated or truncated

    def run(self, seconds: float) -> float:
        return len(self._envs) * calls_per_second(self.step_all, seconds)

    def close(self) -> None:
        for env in self._envs:
            env.close()


class Limit:
    """One process for each core, stepping its share of the envs and passing nothing on."""

    def __init__(self, factory: Factory, num_envs: int) -> None:
        shares = divide(range(num_envs), min(num_envs, native.usable_cores()))
        self._loops = AsyncVectorEnv([functools.partial(BareLoop, factory, share) for share in shares])

    def run(self, seconds: float) -> float:
        return sum(self._loops.call("run", seconds))

    def close(self) -> None:
        self._loops.close()


def gymnasium_async(factories: Sequence[Factory]) -> VectorEnv[Any, Any, Any]:
    """Gymnasium's `AsyncVectorEnv`, through pipes for the spaces that it refuses in shared memory."""
    try:
        return gymnasium.vector.AsyncVectorEnv(factories)
    except (TypeError, ValueError):
        return gymnasium.vector.AsyncVectorEnv(factories, shared_memory=False)


def take_turns(
    runners: Mapping[str, Runner], rounds: int, seconds: float, tick: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """Return each runner's rate in each round. Short turns spread a noisy machine's drift over all."""
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            runner.run(seconds / 5)  # Warms the caches that the last runner used.
            rates[name].append(runner.run(seconds))
            tick()
    return rates


def median_ratio(rates: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(rate / other for rate, other in zip(rates, others))
