"""A restore is exact or refused."""

import contextlib
import functools
import multiprocessing
import pickle
import threading
from multiprocessing import shared_memory
from typing import Annotated

import gymnasium
import numpy as np
import pygame
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle

import vecrt
from benchmarks.workloads import pong
from tests.agents import Visitors
from tests.checks import assert_same, extra, run_script, tiers
from tests.envs import SPACES, Counter, Legacy, Sampler, counters


class Stacked(vecrt.SensorEnv):
    action_space = spaces.Discrete(2)
    level: Annotated[float, vecrt.Observable(stack=3)] = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.level = self.np_random.random() + action
        return self.observe(), 0.0, self.level < 0.05, False, {}


class Opaque(Counter):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.lock = threading.Lock()


class Camera(vecrt.SensorEnv):
    action_space = spaces.Discrete(2)

    def sensors(self):
        return [
            vecrt.StackingSensor(vecrt.ImageSensor("eye", (4, 4, 3), lambda pixels: pixels.fill(self.t)), 2)
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, False, False, {}


class Painter(Counter):
    """What it has drawn is state."""

    def __init__(self):
        super().__init__()
        self.canvas = pygame.Surface((3, 2), pygame.SRCALPHA)
        self.clock = pygame.time.Clock()
        self.corner = self.canvas.subsurface((1, 1, 1, 1))

    def step(self, action):
        self.corner.fill((1, 0, action, 0), special_flags=pygame.BLEND_ADD)
        return np.array(self.canvas.get_at((1, 1))[:3]), 0.0, False, False, {}


class Height(gymnasium.RewardWrapper):
    """Holds a second name for MuJoCo's data, and views into it and into the model."""

    def __init__(self):
        super().__init__(gymnasium.make("Hopper-v5"))
        self.physics = self.unwrapped.data
        self.torso = self.physics.body("torso").xpos
        self.foot = self.physics.body("foot")
        self.speeds = self.physics.qvel[::2]
        self.options = self.unwrapped.model.opt
        self.gravity = self.options.gravity

    def reward(self, reward):
        self.gravity[2] *= 0.99
        self.options.timestep *= 0.999
        return float(self.torso[2] + self.foot.xpos[0] + self.speeds.sum() + self.physics.time)


class Pickled(Counter, EzPickle):
    action_space = spaces.Discrete(1)

    def __init__(self):
        super().__init__(length=7)
        EzPickle.__init__(self)


class Nested(Pickled):
    """It holds an env whose pickle would be a new one, and keeps state in slots."""

    __slots__ = ("total",)

    def __init__(self):
        super().__init__()
        self.inner, self.total = Pickled(), 0

    def step(self, action):
        self.total += self.inner.step(action)[0][2]
        return super().step(action)[0], float(self.total), False, False, {}


def robot(name):
    return gymnasium.make(f"gymnasium_robotics:{name}")


def particles():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


class Hooked(Opaque):
    action_space = spaces.Discrete(1)

    def snapshot_state(self):
        return self.name, self.episode, self.t

    def restore_state(self, state):
        self.name, self.episode, self.t = state

    def step(self, action):
        return *super().step(action)[:4], {"draw": self.np_random.random()}


SAVED = {
    "cartpole": functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=13),
    "cheetah": functools.partial(gymnasium.make, "HalfCheetah-v5", max_episode_steps=90),
    "ant": functools.partial(gymnasium.make, "Ant-v5"),
    "pong": pong,
    "minigrid": functools.partial(gymnasium.make, "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"),
    "sensors": Stacked,
    "hooks": functools.partial(Hooked, length=9),
    "camera": Camera,
    "surface": Painter,
    "views": Height,
    "nested": Nested,
    "generators": functools.partial(Legacy, seeds=False),
    "sticky": functools.partial(gymnasium.make, "ale_py:ALE/Breakout-v5", obs_type="ram"),
    "mpe": particles,
    "maze": functools.partial(robot, "PointMaze_UMaze-v3"),
    "hand": functools.partial(robot, "AdroitHandDoor-v1"),
    "spaces": functools.partial(Sampler, SPACES["nested"]),
    "agents": Visitors,
    "batched": functools.partial(gymnasium.make_vec, "CartPole-v1", 3),
}


@pytest.mark.parametrize("name", tiers(SAVED, *SAVED.keys() - {"ant", "pong", "minigrid", "sticky", "hand"}))
def test_the_steps_after_a_restore_are_equal_bit_for_bit(name):
    with (
        vecrt.AsyncVectorEnv([SAVED[name]] * 2) as envs,
        vecrt.AsyncVectorEnv([SAVED[name]] * 2, num_workers=1) as new,
    ):
        envs.reset(seed=0)
        envs.action_space.seed(0)
        actions = [envs.action_space.sample() for _ in range(213)]
        last = [envs.step(action)[0] for action in actions[:13]][-1]
        states = pickle.loads(pickle.dumps(envs.snapshot()))
        expected = [envs.step(action) for action in actions[13:]]
        for target in (envs, new):
            assert_same(target.restore(states), last)
            assert_same([target.step(action) for action in actions[13:]], expected)


def test_a_randomized_model_and_pygames_values_are_part_of_the_state():
    class Randomized(gymnasium.Wrapper):
        def reset(self, **arguments):
            result = super().reset(**arguments)
            model = self.unwrapped.model
            model.body_mass[1:], model.opt.timestep = self.np_random.uniform([1, 0.001], [8, 0.003])
            self.box = pygame.Rect(self.np_random.integers(1000), 0, 1, 1)
            return result

    with vecrt.make_vec("Hopper-v5", 2, wrappers=[Randomized]) as envs:
        envs.reset(seed=0)
        envs.restore(envs.snapshot([0]), [1])
        assert_same(*envs.step(np.ones((2, 3)))[0])
        assert_same(*envs.get_attr("box"))


def test_a_state_does_not_fit_an_env_with_other_spaces():
    with vecrt.make_vec("FrozenLake8x8-v1") as large, vecrt.make_vec("FrozenLake-v1") as small:
        large.reset()
        with pytest.raises(ValueError, match=r"Discrete\(64\).*Discrete\(16\)"):
            small.restore(large.snapshot())


@pytest.mark.parametrize("taken", [2, 4])
def test_a_pools_statistics_leave_out_a_restored_episode(taken):
    with vecrt.Pool(counters(1, length=4), episode_statistics=True) as pool:
        pool.async_reset()
        pool.recv()
        for _ in range(taken):
            pool.step([0], [0])
        pool.restore(pool.snapshot())
        pool.recv()
        found = [infos["episode"] for _ in range(9) if "episode" in (infos := pool.step([0], [0])[4])]
    assert [(each["r"][0], each["l"][0]) for each in found] == [(4, 4)]


def test_what_cannot_be_saved_or_restored_is_refused_and_changes_nothing():
    class Holder(Counter):
        def __init__(self):
            super().__init__()
            self.parts = {"inner": [Opaque()]}

    with vecrt.AsyncVectorEnv([Opaque, Holder, Counter]) as envs:
        with pytest.raises(ResetNeeded):
            envs.snapshot()
        envs.reset()
        for env, name in enumerate(["Opaque.lock", r"Holder.parts\['inner'\]\[0\].lock"]):
            with pytest.raises(TypeError, match=f"snapshot of {name}: .*snapshot_state.*restore_state"):
                envs.snapshot(env)
        (state,) = envs.snapshot(2)
        envs.step([0] * 3)
        with pytest.raises(ValueError, match="state of Counter.*env 0 is Opaque"):
            envs.restore([state] * 2, [2, 0])
        with pytest.raises(TypeError, match="from `snapshot`"):
            envs.restore([None], 2)
        assert envs.restore([state], 2)[:, 2].tolist() == [1, 1, 0]


@extra
def test_atari_repeats_its_sticky_actions_and_shows_the_restored_screen():
    with vecrt.make_vec("ale_py:ALE/Breakout-v5", 2, obs_type="ram", render_mode="rgb_array") as envs:
        envs.reset(seed=0)
        generator = np.random.default_rng(0)
        for _ in range(40):
            envs.step(generator.integers(4, size=2))
            (state,), frame = envs.snapshot([0]), envs.render()[0]
            actions = generator.integers(4, size=(5, 1)).repeat(2, axis=1)
            expected = [envs.step(each)[0][[0, 0]] for each in actions]
            envs.restore([state] * 2)
            assert_same(envs.render(), (frame, frame))
            assert_same([envs.step(each)[0] for each in actions], expected)


def test_the_scripts_constants_keep_their_identity_in_any_worker(tmp_path, context):
    source = """
        import enum, sys, gymnasium, vecrt
        class Tile:
            pass
        Facing = enum.Enum("Facing", "LEFT RIGHT")
        WALL, tiles, GAIN = Tile(), {"floor": Tile()}, [1]
        def pay():
            return GAIN[0]
        class Grid(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(3)
            def reset(self, *, seed=None, options=None):
                self.grid, self.facing, self.pay = [tiles["floor"], WALL], Facing.LEFT, pay
                self.later = lambda: GAIN[0]
                return 0, {}
            def check(self):
                GAIN[0] += 1
                same = [self.grid == [tiles["floor"], WALL], self.facing is Facing.LEFT, self.pay is pay]
                return all(same) and self.later() == GAIN[0]
        with vecrt.AsyncVectorEnv([Grid] * 3, num_workers=2, context=sys.argv[1]) as envs:
            envs.reset()
            envs.restore(envs.snapshot([0]) * 3)
            assert envs.call("check") == (True, True, True)
            with vecrt.AsyncVectorEnv([Grid], context="spawn") as clean:
                clean.restore(envs.snapshot([0]))
                assert clean.call("check") == (True,)
    """
    assert run_script(tmp_path, source, context) == ""


class Unit:
    everyone = []

    def __init__(self):
        self.health = 100
        Unit.everyone.append(self)


class Battle(Counter):
    """Its own objects can be reached from a class, and from the caller's list of `boards`."""

    def __init__(self, board):
        super().__init__()
        self.unit, self.board = Unit(), board

    def step(self, action):
        self.unit.health -= 1
        self.board += 1
        return np.array([self.unit.health, *self.board]), 0.0, False, False, {}


def test_what_belongs_to_one_env_is_not_shared_after_a_restore():
    boards = [np.zeros(2, int), np.full(2, 50)]
    with vecrt.AsyncVectorEnv([lambda env=env: Battle(boards[env]) for env in (0, 1)], num_workers=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot([0]) * 2)
        assert envs.step([0, 0])[0].tolist() == [[99, 1, 1]] * 2


class OnTheGlobalStream(Counter):
    def __init__(self, bit_generator):
        super().__init__()
        if bit_generator:
            np.random.set_bit_generator(bit_generator(0))
        self.generator = np.random.Generator(np.random.get_bit_generator())

    def step(self, action):
        return *super().step(action)[:4], {"draws": np.array([self.generator.random(), np.random.random()])}


@pytest.mark.parametrize("bit_generator", [None, np.random.PCG64])
def test_a_generator_on_the_global_stream_stays_on_it(bit_generator):
    factories = [lambda: OnTheGlobalStream(bit_generator), lambda: OnTheGlobalStream(None)]
    with vecrt.AsyncVectorEnv(factories, num_workers=1) as envs:
        envs.reset()
        states = envs.snapshot([0])
        expected = [envs.step([0, 0])[4]["draws"][0].tolist() for _ in range(3)]
        envs.restore(states * 2)
        assert [envs.step([0, 0])[4]["draws"].tolist() for _ in range(3)] == [[each] * 2 for each in expected]


def test_shared_memory_stays_shared(context):
    library = multiprocessing.get_context("spawn")
    level = library.Value("d", 0.0)
    table = library.RawArray("d", 4)
    block = shared_memory.SharedMemory(create=True, size=32)

    def make(name=block.name):
        env = Counter()
        env.level = level
        env.row = np.frombuffer(table)[2:]
        env.block = shared_memory.SharedMemory(name)
        env.cells = np.ndarray(4, buffer=env.block.buf)
        return env

    try:
        with vecrt.AsyncVectorEnv([make] * 2, num_workers=2, context=context) as envs:
            envs.reset()
            envs.restore(envs.snapshot([0]) * 2)
            level.value, table[2], np.ndarray(4, buffer=block.buf)[1] = 1, 2, 3
            assert envs.apply(lambda env: (env.level.value, env.row[0], env.cells[1])) == ((1, 2, 3),) * 2
    finally:
        block.close()
        with contextlib.suppress(FileNotFoundError):  # A clean worker's resource tracker removes it.
            block.unlink()


def test_tensors_keep_their_shared_storage_and_their_gradients():
    torch = pytest.importorskip("torch")

    def make():
        env = Counter()
        env.state = torch.zeros(2, 3)
        env.column = env.state[:, 1]
        env.array = env.state.numpy()[1]
        env.layer = torch.nn.Linear(2, 2)
        return env

    def move(env):
        env.column += 1
        env.layer(torch.ones(2)).sum().backward()
        return env.state.sum().item(), env.array.tolist(), env.layer.bias.grad.tolist()

    with vecrt.AsyncVectorEnv([make]) as envs:
        envs.reset()
        for total in (1, 2):
            envs.restore(envs.snapshot())
            assert envs.apply(move) == ((2 * total, [0, total, 0], [total] * 2),)
        envs.apply(lambda env: setattr(env, "loss", env.layer.bias.sum()))
        with pytest.raises(TypeError, match="Counter.loss: it is part of an autograd graph"):
            envs.snapshot()


@pytest.mark.parametrize("name", ["masked", "mapped", "pixels"])
def test_a_view_that_cannot_be_carried_is_refused_by_its_path(tmp_path, name):
    def make():
        env = Counter()
        env.state = np.zeros(4)
        env.canvas = pygame.Surface((2, 2))
        env.views = {
            "masked": lambda: np.ma.masked_array(env.state[1:]),
            "mapped": lambda: np.memmap(tmp_path / "file", mode="w+", shape=4),
            "pixels": lambda: pygame.surfarray.pixels3d(env.canvas),
        }[name]()
        return env

    with vecrt.AsyncVectorEnv([make]) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="snapshot of Counter.views: it (shares|is a view of the) memory"):
            envs.snapshot()


def test_a_wrapper_keeps_its_view_of_an_env_with_hooks():
    class Point(Opaque):
        def __init__(self):
            super().__init__()
            self.state = np.zeros(3, int)

        def snapshot_state(self):
            return self.state

        def restore_state(self, state):
            self.state[:] = state

        def step(self, action):
            self.state += 1
            return self.state.copy(), 0.0, False, False, {}

    class Watching(gymnasium.RewardWrapper):
        def __init__(self):
            super().__init__(Point())
            self.first = self.env.state[:1]
            self.lock = self.env.lock

        def reward(self, reward):
            return float(self.first[0])

    vecrt.check_snapshots(Watching, steps=10)


@pytest.mark.parametrize("kind", [Counter, Hooked])
def test_a_restart_brings_back_the_attributes_that_the_env_had_after_a_restore(kind):
    with vecrt.AsyncVectorEnv([kind] * 2, max_restarts=1, num_workers=1) as envs:
        envs.reset()
        envs.set_attr("pause", 1e-9, indices=0)
        (state,) = envs.snapshot([0])
        envs.set_attr("gain", 5.0)
        envs.restore([state] * 2)
        restored = envs.get_attr("gain"), envs.get_attr("pause")
        envs.processes[0].kill()
        assert (envs.get_attr("gain"), envs.get_attr("pause")) == restored
    assert restored == (((1, 1), (1e-9, 1e-9)) if kind is Counter else ((5, 5), (1e-9, 0)))


@extra
def test_the_check_passes_an_exact_env_and_names_what_differs_in_another():
    class Forgetful(Hooked):
        def restore_state(self, state):
            self.name, self.episode, _ = state

    vecrt.check_snapshots(lambda: gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1")))
    with pytest.raises(
        AssertionError,
        match=r"step 0 was restored into the same env, in step 1 observation.0, 2. was 6 and not 1",
    ):
        vecrt.check_snapshots(Forgetful, steps=5)
    with pytest.raises(TypeError, match="Opaque.lock"):
        vecrt.check_snapshots(Opaque)


@pytest.mark.slow
def test_an_atari_game_whose_reset_ends_in_mid_frame():
    vecrt.check_snapshots(lambda: gymnasium.make("ale_py:ALE/Qbert-v5", render_mode="rgb_array"), steps=50)


def test_a_simulator_whose_copy_goes_another_way_is_refused():
    from pettingzoo.butterfly import pistonball_v6

    with pytest.raises(TypeError, match="raw_env.space: a copy of pymunk's Space"):
        vecrt.check_snapshots(pistonball_v6.parallel_env)
