import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import vecrt
from tests.checks import assert_matches_sync, assert_same

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))


@pytest.mark.parametrize(
    ("env_id", "module"),
    [
        ("CartPole-v1", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
        (TAXI, "gymnasium"),
        ("HalfCheetah-v5", "mujoco"),
        ("ale_py:ALE/Pong-v5", "ale_py"),
        ("minigrid:MiniGrid-Empty-Random-6x6-v0", "minigrid"),
    ],
)
def test_equals_sync(env_id, module):
    pytest.importorskip(module)
    fns = [functools.partial(gymnasium.make, env_id)] * 3
    assert_matches_sync(vecrt.make_vec(env_id, 3), fns, steps=60)


def test_the_first_episode_of_shortest_path_equals_syncs():
    pytest.importorskip("graph_envs")
    arguments = {"n_nodes": 10, "n_edges": 20}
    sync = SyncVectorEnv([lambda: gymnasium.make("graph_envs:ShortestPath-v0", **arguments)] * 3)
    with vecrt.make_vec("graph_envs:ShortestPath-v0", 3, **arguments) as envs:
        for seed in range(4):
            actual, expected = envs.reset(seed=seed), sync.reset(seed=seed)
            assert_same(actual, expected)
            while len(expected) == 2 or not np.any(expected[2] | expected[3]):
                actions = expected[-1]["mask"].argmax(axis=1)
                actual, expected = envs.step(actions), sync.step(actions)
                assert_same(actual, expected)
