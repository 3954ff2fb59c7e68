"""The compiled core and the general Python path give the same results and the same errors."""

import collections
import gc
import os
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecrt
from tests.checks import assert_same, extra, without_core
from tests.envs import GRAPH, Counter, box
from vecrt.batching.compiled import core

pytestmark = pytest.mark.skipif(core is None and not os.environ.get("CI"), reason="the core is not built")

SPACE = spaces.Dict(a=box(2, 2), b=spaces.Tuple([spaces.Discrete(5), box()]), g=GRAPH)
ACTIONS = spaces.Dict(move=box(2), pair=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))
GOOD = np.arange(4, dtype=np.float32).reshape(2, 2)


class Sub(np.ndarray):
    pass


def graph(nodes, links=np.int32):
    return spaces.GraphInstance(nodes, np.ones((1, 2), np.float32), np.zeros((1, 2), links))


def mostly(*values):
    return st.sampled_from([values[0]] * len(values) + list(values))


NODES = np.arange(6, dtype=np.float32).reshape(2, 3)
arrays = mostly(
    GOOD, GOOD.T, np.broadcast_to(GOOD[0], (2, 2)), GOOD.view(Sub), GOOD.astype(">f4"), GOOD.tolist()
)
arrays |= st.sampled_from(
    [GOOD, GOOD, np.frombuffer(GOOD.tobytes(), "f4").reshape(2, 2), GOOD.ravel(), GOOD[:1], 1.0]
)
pairs = st.tuples(
    mostly(3, np.int64(2), np.int8(1), True, np.array(4), 2**70, 1.5), mostly(np.float32(1), 0.1, 1)
)
graphs = mostly(
    graph(NODES), graph(NODES[:0]), graph(NODES[:, ::-1]), graph(NODES.view(Sub)), graph(NODES, np.int64)
)
observations = st.builds(
    lambda kind, a, b, as_tuple, g: kind(g=g, a=a, b=as_tuple(b)),
    mostly(dict, collections.OrderedDict),
    arrays,
    pairs,
    mostly(tuple, list),
    graphs,
)
numbers = mostly(
    0.5, 7, True, np.float32(0.1), np.float64(2), np.uint8(9), np.True_, 2**63, np.float16(1), float("nan")
)
keys = st.sampled_from(["x", "x", "y", "_x", "final_obs", "é", "a\0b", "k" * 300, "", 3])
infos = st.dictionaries(keys, numbers | st.sampled_from([GOOD, "text", {"deep": 1}]), max_size=3)
infos |= st.sampled_from([{}, {"x": 1.5, "y": np.int32(2)}, {f"key{number}": number for number in range(17)}])
flags = mostly(False, np.False_, 0, True, np.True_)
rewards = mostly(1.0, 2, np.float32(0.1), np.float64(3), True, np.array([4.0]), 10**400, "1", None)
results = st.tuples(observations, rewards, flags, flags, infos)
USUAL = {"a": GOOD, "b": (1, np.float32(1)), "g": graph(NODES)}


class Replays(gymnasium.Env):
    observation_space, action_space = SPACE, ACTIONS

    def __init__(self, results):
        self.results, self.actions = iter(results), []

    def reset(self, *, seed=None, options=None):
        return USUAL, {}

    def step(self, action):
        self.actions.append(action)
        return next(self.results)


def outcomes(scripts, mode):
    found = []
    with vecrt.AsyncVectorEnv(
        [lambda x=x: Replays(x) for x in scripts], num_workers=0, autoreset_mode=mode
    ) as envs:
        envs.reset()
        envs.action_space.seed(0)
        for _ in scripts[0]:
            try:
                found.append(repr(envs.step(envs.action_space.sample())))
            except Exception as error:
                found.append((type(error), str(error)))
                envs.reset()
        return found, envs.get_attr("actions")


def test_it_is_in_use():
    assert (core is None) == bool(os.environ.get("VECRT_NO_CORE"))


@extra
@settings(max_examples=200)
@given(
    st.lists(st.lists(results, min_size=3, max_size=3), min_size=1, max_size=2),
    st.sampled_from(["NextStep", "SameStep"]),
)
def test_odd_values_fare_alike(scripts, mode):
    compiled = outcomes(scripts, mode)
    with without_core():
        assert_same(compiled, outcomes(scripts, mode))


class Constant(Replays):
    result = USUAL, 0.125, False, False, {"x": 1234.5}

    def step(self, action):
        return self.result


@pytest.mark.parametrize("steps", [2000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_steps_leak_no_reference(steps):
    observation, _, _, _, info = Constant.result
    watched = [
        Constant.result,
        observation,
        info,
        USUAL["g"],
        NODES,
        GOOD,
        np.dtype("f4"),
        np.dtype("i8"),
        None,
    ]
    with vecrt.AsyncVectorEnv([lambda: Constant(())] * 8, num_workers=0) as envs:
        envs.reset()
        actions, counts = envs.action_space.sample(), []
        for count in (100, steps // 8):
            for _ in range(count):
                envs.step(actions)
            gc.collect()
            counts.append(np.array([*map(sys.getrefcount, watched), sys.getallocatedblocks()]))
    assert abs(counts[1] - counts[0]).max() < 100


def test_nobody_can_tell_that_wrappers_are_skipped(monkeypatch):
    def rewards(envs, steps=1):
        return [envs.step(np.array([step % 2]))[1][0] for step in range(steps)]

    def double(layer):
        step = layer.step
        layer.step = lambda action: ((result := step(action))[0], 2 * result[1], *result[2:])

    with vecrt.make_vec("CartPole-v1", 1, max_episode_steps=9) as envs:
        envs.reset(seed=0)
        assert rewards(envs, 4) == [1] * 4 and envs.get_attr("checked_step") == (True,)
        assert envs.apply(lambda env: (env._elapsed_steps, type(env.env).__name__)) == (
            (4, "OrderEnforcing"),
        )
        envs.apply(lambda env: double(env.env.env))
        assert rewards(envs, 7) == [2] * 5 + [0, 2]
    step = gymnasium.wrappers.OrderEnforcing.step
    monkeypatch.setattr(
        gymnasium.wrappers.OrderEnforcing, "step", lambda *args: (step(*args)[0], 5.0, False, False, {})
    )
    with vecrt.make_vec("CartPole-v1", 1, "sync") as envs:
        envs.reset(seed=0)
        assert rewards(envs, 4) == [5] * 4


def test_an_env_may_replace_its_own_step():
    class Fickle(Counter):
        def step(self, action):
            self.step = lambda action: (self.observe(), 7.0, False, False, {})
            return super().step(action)

    with vecrt.AsyncVectorEnv([Fickle]) as envs:
        envs.reset()
        assert [envs.step(np.array([0]))[1][0] for _ in range(3)] == [1, 7, 7]


def test_step_goes_through_the_halves_of_a_subclass():
    class Doubles(vecrt.AsyncVectorEnv):
        def step_wait(self, timeout=None):
            observations, rewards, *rest = super().step_wait(timeout)
            return observations, 2 * rewards, *rest

    with Doubles([Counter]) as envs:
        envs.reset()
        assert envs.step(np.array([0]))[1].tolist() == [2]


def test_ends_and_resets_fare_alike():
    """With flags of every type, a reset's info that only Python can store, and options that come and go."""

    class Short(Counter):
        def reset(self, *, seed=None, options=None):
            observation, _ = super().reset(seed=seed)
            return observation, [{}, {"x": 1.5}, {"mask": np.ones(2)}][self.episode % 3] | (options or {})

        def step(self, action):
            flag = [bool, np.bool_, int][self.episode // 3 % 3](self.t == 1)
            return super().step(action)[0], 1.0, flag and self.episode % 2 == 0, flag, {}

    def results():
        with vecrt.AsyncVectorEnv([Short] * 2, num_workers=0) as envs:
            found = [envs.reset()]
            for options in (None, {"level": 3}, None):
                envs.set_reset_options(options)
                found += [envs.step(np.zeros(2, int)) for _ in range(28)]
            return found

    compiled = results()
    with without_core():
        assert_same(compiled, results())
