"""Reset options, masks, snapshots, lists of episodes, rollouts and the workers' surroundings."""

import dataclasses
import functools
import os
import pickle
import random
from typing import Annotated

import gymnasium
import numpy as np
import pygame
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode

import vecrt
from benchmarks.workloads import pong
from tests.agents import Visitors
from tests.checks import assert_same, needs_linux, tiers
from tests.envs import SPACES, Counter, Sampler, box, counters, fail
from vecrt.learning import Collector

modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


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


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (np.random.RandomState, lambda rng: rng.rand()),
        (random.Random, lambda rng: rng.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda rng: float(torch.rand((), generator=rng))),
    ],
    ids=["Generator", "RandomState", "Random", "torch"],
)
def test_a_policy_draws_other_numbers_in_each_worker_and_call_and_may_edit_its_input(make, draw):
    def actions(envs, rng):
        def policy(observations):
            observations *= 0
            return np.float32([[draw(rng)]])

        rollouts = [envs.rollout(policy, 2) for _ in range(2)]
        assert all(each.observations.all() for each in rollouts)
        return np.ravel([each.actions for each in rollouts]).tolist()

    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), box(1))] * 2, num_workers=2) as envs:
        envs.reset(seed=0)
        assert len(set(first := actions(envs, make(0)))) == 8 and first == actions(envs, make(0))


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


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


@modes
@pytest.mark.parametrize(("count", "workers"), [(1, 1), (4, 2), (12, 3)])
def test_run_episodes_equals_a_loop_over_one_env(mode, count, workers, tmp_path):
    make = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=40)
    episodes = [(seed, {"low": -0.02 * seed, "high": 0.1}) for seed in range(9)]
    expected, env = [], make()
    for seed, options in episodes:
        result, total = env.reset(seed=seed, options=options), 0
        while len(result) == 2 or not any(result[2:4]):
            result = env.step(lean(result[0][None])[0])
            total += result[1]
        expected.append((total, total, result[2], result[4]))
    fns = [lambda: Mortal(make(), tmp_path / "died", 9)] + [make] * (count - 1)
    with vecrt.AsyncVectorEnv(fns, autoreset_mode=mode, num_workers=workers, max_restarts=1) as envs:
        assert vecrt.run_episodes(envs, lean, episodes) == expected and (tmp_path / "died").exists()
        with pytest.raises(TypeError, match=r"episodes\[0\]` must be \(seed, options\)"):
            vecrt.run_episodes(envs, lean, [1])


@modes
def test_run_episodes_with_agents(mode):
    with vecrt.AsyncVectorEnv([Visitors] * 2, autoreset_mode=mode) as envs:
        results = vecrt.run_episodes(envs, lambda _: np.zeros(6, int), [(0, None)] * 3)
    assert [(each.total_reward.tolist(), each.length, each.terminated) for each in results] == [
        ([6, 4, 5], 6, False)
    ] * 3


def by_image(observations):
    return observations["image"][:, 0, 0, 0] % 3


def assert_same_rollouts(actual, expected):
    for field in dataclasses.fields(expected):
        assert_same(*[listed(getattr(each, field.name)) for each in (actual, expected)], field.name)


def listed(value):
    if isinstance(value, dict | tuple):
        return {key: listed(value[key]) for key in (value if isinstance(value, dict) else range(len(value)))}
    return list(value) if isinstance(value, vecrt.GraphBatch) else value


@modes
@pytest.mark.parametrize("kind", ["kill", "raise"])
def test_a_rollout_equals_lockstep_with_a_loss_midway(mode, kind, tmp_path):
    make, found = functools.partial(Sampler, SPACES["nested"]), []
    for marker in (tmp_path / "rolled", tmp_path / "stepped"):
        fns = [make] * 4 + [lambda marker=marker: Mortal(make(), marker, 14, kind)]
        with vecrt.AsyncVectorEnv(fns, autoreset_mode=mode, num_workers=2, max_restarts=1) as envs:
            collector = Collector(envs, seed=0)
            lockstep = functools.partial(collector.collect, lambda observations, _: by_image(observations))
            roll = functools.partial(envs.rollout, by_image) if marker.name == "rolled" else lockstep
            found.append([roll(9) for _ in range(3)])
            assert envs.stats()[1].restarts == 1
    for pair in zip(*found):
        assert_same_rollouts(*pair)


@modes
def test_a_rollout_leaves_out_absent_agents(mode):
    with vecrt.AsyncVectorEnv([Visitors] * 2, autoreset_mode=mode) as envs:
        expected = Collector(envs, seed=0).collect(lambda batch, _: np.zeros(6, int), 9)
        envs.reset(seed=0)
        rollout = envs.rollout(lambda batch: np.zeros(len(batch["where"]), int), 9)
    assert [np.flatnonzero(column).tolist() for column in rollout.valid[:6].T[:3]] == [
        [*range(6)],
        [0, 3, 4],
        [2, 3, 4, 5],
    ]
    assert_same_rollouts(rollout, expected)


def test_steps_and_rollouts_mix_and_a_policys_error_is_raised():
    space = spaces.Dict(a=box(1), b=spaces.Text(2))
    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), space)] * 2) as envs:
        envs.reset()
        rollout = envs.rollout(lambda batch: {"a": batch, "b": ["hi"] * len(batch)}, 2)
        assert rollout.actions["a"].shape == (2, 2, 1) and rollout.actions["b"].tolist() == [["hi", "hi"]] * 2
    with vecrt.AsyncVectorEnv(counters(1, length=3), autoreset_mode="SameStep") as envs:
        envs.reset()
        envs.step([0])
        assert envs.rollout(lambda batch: [0], 6).episode_lengths.tolist() == [3]
        assert envs.step([0])[0].tolist() == [[0, 2, 2]]
        with pytest.raises(ZeroDivisionError, match="in the policy"):
            envs.rollout(lambda batch: 1 / 0, 1)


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
