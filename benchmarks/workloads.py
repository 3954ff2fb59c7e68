"""The envs that the benchmarks step."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

EPISODE = 200


class Replay(gymnasium.Env):
    """Does no work: it returns observations that were made beforehand, so only the transport is timed."""

    action_space = spaces.Discrete(2)

    def __init__(self, space: gymnasium.Space, observations: list[Any] | None = None) -> None:
        self.observation_space = space
        self._observations = observations or [space.sample(), space.sample()]
        self._t = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._observations[0], {}

    def step(self, action):
        self._t += 1
        return self._observations[self._t % 2], 1.0, self._t == EPISODE, False, {}


class Sleeper(Replay):
    """Sleeps in each step, as an env does whose simulator is behind a socket: for `long` one time in 20."""

    def __init__(self, seconds: float, long: float | None = None) -> None:
        super().__init__(floats(4))
        self._seconds, self._long = seconds, long or seconds

    def draw_wait(self) -> float:
        return self._long if self.np_random.random() < 0.05 else self._seconds

    def step(self, action):
        time.sleep(self.draw_wait())
        return super().step(action)


class AsyncSleeper(Sleeper):
    async def step(self, action):
        await asyncio.sleep(self.draw_wait())
        return Replay.step(self, action)


def floats(*shape: int) -> spaces.Box:
    return spaces.Box(-1, 1, shape, np.float32)


def pixels(height: int, width: int) -> spaces.Box:
    return spaces.Box(0, 255, (height, width, 3), np.uint8)


def nested() -> gymnasium.Env:
    space = spaces.Dict(
        image=pixels(64, 64),
        arm=spaces.Tuple([floats(7), floats(3)]),
        switches=spaces.MultiDiscrete([3, 4, 5]),
        gear=spaces.Discrete(5),
        contacts=spaces.MultiBinary(8),
    )
    return Replay(space)


def graph(scale: int = 1) -> gymnasium.Env:
    rng = np.random.default_rng(0)
    graphs = [
        spaces.GraphInstance(
            rng.random((n, 16), np.float32),
            rng.random((4 * n, 4), np.float32),
            rng.integers(n, size=(4 * n, 2), dtype=np.int32),  # The dtype of Gymnasium's own samples.
        )
        for n in (80 * scale, 120 * scale)
    ]
    return Replay(spaces.Graph(floats(16), floats(4)), graphs)


def camera() -> gymnasium.Env:
    return Replay(pixels(480, 640))


def half_cheetah() -> gymnasium.Env:
    import mujoco

    mujoco.set_mju_user_warning(lambda text: None)  # Each env would print one about its model file.
    return gymnasium.make("HalfCheetah-v5")


def pong() -> gymnasium.Env:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make("ALE/Pong-v5", frameskip=1)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, frame_skip=4), 4)


cartpole = functools.partial(gymnasium.make, "CartPole-v1")


class Workload(NamedTuple):
    factory: Callable[[], gymnasium.Env]
    num_envs: int
    works: bool = True  # If not, a bare loop of it measures nothing.
    envpool_id: str | None = None


WORKLOADS = {
    "CartPole x 8": Workload(cartpole, 8, envpool_id="CartPole-v1"),
    "CartPole x 64": Workload(cartpole, 64, envpool_id="CartPole-v1"),
    "HalfCheetah x 16": Workload(half_cheetah, 16, envpool_id="HalfCheetah-v5"),
    "Pong x 8": Workload(pong, 8, envpool_id="Pong-v5"),
    "Nested x 32": Workload(nested, 32, works=False),
    "Graph x 32": Workload(graph, 32, works=False),
    "Camera x 8": Workload(camera, 8, works=False),
}
