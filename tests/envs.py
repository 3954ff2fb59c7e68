"""Small envs whose right results are known."""

import copy
import ctypes
import faulthandler
import os
import random
import sys
import time

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces


class Sampler(gymnasium.Env):
    """Samples any space from its seed, ends episodes at random, and reports its action in the info."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed_space()
        return self.observe(), {"began": True, **(options or {})}

    def step(self, action):
        draw = self.np_random.random()
        info = {"action": repr(action), "draw": draw} if draw > 0.1 else {}
        return self.observe(), draw, draw < 0.2, 0.15 < draw < 0.3, info

    def seed_space(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))

    def observe(self):
        return self.observation_space.sample()


def small_sampler():
    """The env of a stored run. Its rewards do not depend on the actions."""
    return Sampler(box(2))


class Scripted(gymnasium.Env):
    """Returns the given observations in turn, from the first at each reset."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observations=(0,), info=None, reward=0.0):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.observations, self.info, self.reward = observations, info or {}, reward

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observations[0], {}

    def step(self, action):
        self.t += 1
        info = self.info() if callable(self.info) else self.info
        return self.observations[self.t % len(self.observations)], self.reward, False, False, info


class Counter(gymnasium.Env):
    """Observes (its name, its episode, its step). The action `FAULTS.index(kind)` makes it fail."""

    observation_space = spaces.Box(-1, 2**40, (3,), np.int64)
    action_space = spaces.Discrete(10)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"
    gain = 1.0

    def __init__(self, name=0, length=10**9, pause=0.0, truncates=False):
        self.name, self.length, self.pause, self.truncates = name, length, pause, truncates
        self.episode, self.t, self.seed = -1, 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and options.get("fault") and options["env"] == self.name:
            fail(options["fault"])
        self.episode, self.t, self.seed = self.episode + 1, 0, seed
        return self.observe(), {}

    def step(self, action):
        if action:
            fail(FAULTS[action])
        if self.pause:
            time.sleep(self.pause)
        self.t += 1
        ended = self.t == self.length
        return self.observe(), self.gain, ended and not self.truncates, ended and self.truncates, {}

    def observe(self):
        return np.array([self.name, self.episode, self.t])

    def render(self):
        return np.full((4, 4, 3), self.name, np.uint8)

    def pid(self):
        return os.getpid()

    def add(self, a, b=0):
        return self.name + a + b


def seed_caller(seed):
    np.random.seed(seed)
    random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


class Legacy(gymnasium.Env):
    """Observes draws from the global generators, which `reset` `seeds`. Normal numbers come in pairs."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, seeds=True, uses_torch=True):
        self.seeds, self.uses_torch = seeds, uses_torch

    def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            seed_caller(seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        torch = sys.modules.get("torch") if self.uses_torch else None
        last = torch.randn(1, dtype=torch.float64).item() if torch else random.random()
        return np.array([np.random.random(), np.random.normal(), random.random(), random.gauss(0, 1), last])


class Stubborn(Exception):
    """It can be neither rebuilt from its arguments nor pickled whole."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.handle = (line for line in ())


FAULTS = [None, "raise", "kill", "segfault", "exit", "hang", "stubborn", "sleep", "sys.exit"]


def fail(kind):
    if kind == "raise":
        raise ZeroDivisionError("the simulator broke")
    if kind == "kill":
        psutil.Process().kill()
    if kind == "segfault":
        faulthandler._read_null() if sys.platform == "win32" else ctypes.string_at(0)
    if kind == "exit":
        os._exit(7)
    if kind == "sys.exit":
        raise SystemExit(9)
    if kind == "hang":
        hang_holding_the_gil()
    if kind == "stubborn":
        raise Stubborn("left", "right")
    if kind == "sleep":
        time.sleep(0.6)


def hang_holding_the_gil():
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(10**9)
    mutex = ctypes.create_string_buffer(128)
    library = ctypes.PyDLL(None)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


class Mortal(gymnasium.Wrapper):
    """The first env to reach its step `at` fails, once for all that share `marker`."""

    def __init__(self, env, marker, at, kind="kill"):
        super().__init__(env)
        self.marker, self.left, self.kind = marker, at, kind

    def step(self, action):
        self.left -= 1
        if not self.left and not self.marker.exists():
            self.marker.touch()
            fail(self.kind)
        return self.env.step(action)


def counters(n, **kwargs):
    return [lambda name=name: Counter(name, **kwargs) for name in range(n)]


def fault(n, env, kind):
    """Actions for `n` counters that make one of them fail."""
    actions = np.zeros(n, np.int64)
    actions[env] = FAULTS.index(kind)
    return actions


class Word(spaces.Space):
    """A custom space."""

    def sample(self, mask=None, probability=None):
        return frozenset(self.np_random.choice(list("abcdef"), 2).tolist())

    def contains(self, x):
        return isinstance(x, frozenset)

    def __eq__(self, other):
        return isinstance(other, Word)


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 1, shape, dtype)


GRAPH = spaces.Graph(box(3), box(2))
SPACES = {
    "box": box(2, 3),
    "scalars": spaces.Tuple([box(), box(2, dtype=np.float16), box(3, dtype=np.bool_)]),
    "discrete": spaces.Discrete(5, start=-2),
    "multi": spaces.Dict(a=spaces.MultiDiscrete([3, 4], start=[5, -1]), b=spaces.MultiBinary([2, 2])),
    "text": spaces.Text(6, charset="abé水"),
    "graph": GRAPH,
    "sequence": spaces.Tuple([spaces.Sequence(box(2)), spaces.Sequence(box(2), stack=True)]),
    "oneof": spaces.OneOf([spaces.Discrete(3), box(2)]),
    "nested": spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        inner=spaces.Tuple([spaces.Discrete(3), spaces.Dict(graph=GRAPH, word=Word())]),
    ),
}


MIXED = spaces.Dict(
    bits=spaces.MultiBinary(2),
    gear=spaces.Box(-1, 2, (1,), np.int8),
    wide=spaces.Box(0, 1000, (1,), np.int32),
    more=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 4, (1,))]),
)


class Unpaid(gymnasium.RewardWrapper):
    def reward(self, reward):
        return np.nan
