"""Reset options, masks, snapshots and the workers' surroundings."""

import functools
import os
import pickle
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
from tests.checks import assert_same, needs_linux, tiers
from tests.envs import SPACES, Counter, Sampler, counters


class Levelled(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], dict(options or {})


def test_reset_options_last_through_autoresets_and_restarts():
    with vecrt.AsyncVectorEnv(
        [lambda: Levelled(length=1)] * 2, autoreset_mode="SameStep", max_restarts=1
    ) as envs:
        assert envs.reset(options=[{"level": 1}, {"level": 2}])[1]["level"].tolist() == [1, 2]
        envs.set_reset_options([{"level": 3}, {"level": 4}])
        for bad, kind in (([{}], ValueError), ("hard", TypeError), ([{}, 5], TypeError)):
            with pytest.raises(kind, match="options"):
                envs.set_reset_options(bad)
        envs.processes[0].kill()
        assert [envs.step([0, 0])[4]["level"].tolist() for _ in range(2)] == [[3, 4]] * 2
        envs.set_reset_options(None, indices=1)
        assert envs.step([0, 0])[4]["_level"].tolist() == [True, False]


def test_a_seed_sequence_gives_the_streams_of_its_children():
    sequence = np.random.SeedSequence(5)
    with vecrt.AsyncVectorEnv(counters(3)) as envs:
        seeds = [(envs.reset(seed=sequence), envs.get_attr("seed"))[1] for _ in range(2)]
    assert seeds[0] == seeds[1] == tuple(child.generate_state(1)[0] for child in sequence.spawn(3))


def test_an_env_outside_the_mask_waits_with_its_autoreset():
    with vecrt.AsyncVectorEnv(counters(2, length=1)) as envs:
        envs.reset()
        envs.step([0, 0])
        observations, rewards, terminated, *_ = envs.step([0, 0], mask=np.array([True, False]))
        assert observations.tolist() == [[0, 1, 0], [1, 0, 1]] and not rewards.any() and not terminated.any()
        assert envs.step([0, 0])[0].tolist() == [[0, 1, 1], [1, 1, 0]]
        assert envs.apply(lambda env: env.name + 10, [1]) == (11,)


def test_a_pool_resets_chosen_envs_and_keeps_statistics():
    fns = [lambda: Levelled(length=2), lambda: Levelled(1, length=3)]
    with vecrt.Pool(fns, num_workers=1, autoreset_mode="Disabled", episode_statistics=True) as pool:
        pool.async_reset()
        ids = pool.recv()[4]["env_id"]
        infos = [pool.step([0, 0], ids) for _ in range(2)][-1][4]
        assert (infos["episode"]["r"].tolist(), infos["_episode"].tolist()) == ([2, 0], [True, False])
        with pytest.raises(AssertionError, match="async_reset"):
            pool.send([0, 0], ids)
        states = pool.snapshot()
        pool.async_reset(options={"level": 9}, env_id=[0])
        infos = pool.step([0], [1])[4]
        assert infos["level"].tolist() == [9, 0] and infos["episode"]["l"].tolist() == [0, 3]
        pool.restore(states[::-1])
        assert pool.recv()[0].tolist() == [[1, 0, 2], [0, 0, 2]]


class Stacked(vecrt.SensorEnv):
    action_space = spaces.Discrete(2)
    level: Annotated[float, vecrt.Observable(stack=3)] = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.level = self.np_random.random() + action
        return self.observe(), 0.0, self.level < 0.05, False, {}


class Opaque(Counter, EzPickle):
    pass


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
    "spaces": functools.partial(Sampler, SPACES["nested"]),
    "agents": Visitors,
    "batched": functools.partial(gymnasium.make_vec, "CartPole-v1", 3),
}


@pytest.mark.parametrize("name", tiers(SAVED, "cartpole", "cheetah", "sensors", "hooks", "agents", "batched"))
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
            result, model = super().reset(**arguments), self.unwrapped.model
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
        pool.async_reset(), pool.recv()
        [pool.step([0], [0]) for _ in range(taken)]
        pool.restore(pool.snapshot()), pool.recv()
        found = [infos["episode"] for _ in range(9) if "episode" in (infos := pool.step([0], [0])[4])]
    assert [(each["r"][0], each["l"][0]) for each in found] == [(4, 4)]


def test_what_cannot_be_saved_or_restored_is_refused_and_changes_nothing():
    class Holder(Counter):
        def __init__(self):
            super().__init__()
            self.inner = Opaque()

    with vecrt.AsyncVectorEnv([Opaque, Holder, Counter]) as envs:
        with pytest.raises(ResetNeeded):
            envs.snapshot()
        envs.reset()
        for env, name in enumerate(["Opaque", "Holder"]):
            with pytest.raises(TypeError, match=f"snapshot of {name}.*snapshot_state.*restore_state"):
                envs.snapshot(env)
        (state,) = envs.snapshot(2)
        envs.step([0] * 3)
        with pytest.raises(ValueError, match="state of Counter.*env 0 is Opaque"):
            envs.restore([state] * 2, [2, 0])
        with pytest.raises(TypeError, match="from `snapshot`"):
            envs.restore([None], 2)
        assert envs.restore([state], 2)[:, 2].tolist() == [1, 1, 0]


def test_each_worker_and_its_replacement_get_their_variables_and_init(context):
    def make():
        env = Counter()
        env.seen = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["INITIALIZED"]
        return env

    options = {
        "worker_env": lambda worker: {"CUDA_VISIBLE_DEVICES": str(worker)},
        "worker_init": lambda worker: os.environ.update(INITIALIZED=f"as {worker}"),
    }
    with vecrt.AsyncVectorEnv([make] * 2, context=context, num_workers=2, max_restarts=1, **options) as envs:
        envs.processes[1].kill()
        assert envs.get_attr("seen") == (("0", "as 0"), ("1", "as 1")) and "INITIALIZED" not in os.environ
    with pytest.raises(TypeError, match="strings"):
        vecrt.AsyncVectorEnv([make], worker_env={"GPU": 0})


@needs_linux
def test_a_variable_that_an_import_has_read_starts_the_worker_clean(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(
        "import os\nfrom tests.envs import Counter\nCounter.gain = os.environ.get('GAIN_X')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Counter, "gain", 1.0)
    __import__("early")
    with pytest.warns(UserWarning, match="GAIN_X may have been read when early was imported"):
        envs = vecrt.AsyncVectorEnv([lambda: __import__("early").Counter()], worker_env={"GAIN_X": "7"})
    with envs:
        assert envs.get_attr("gain") == ("7",)
