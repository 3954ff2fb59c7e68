import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv as Theirs

import vecrt
from tests.agents import Visitors
from tests.checks import assert_same, extra
from tests.envs import Sampler, box, counters
from vecrt.learning.sb3 import SubprocVecEnv


@extra
def test_ppo_ends_with_identical_weights():
    weights = []
    for kind in (functools.partial(Theirs, start_method="fork"), SubprocVecEnv):
        envs = make_vec_env("CartPole-v1", 3, vec_env_cls=kind, env_kwargs={"max_episode_steps": 20})
        model = PPO("MlpPolicy", envs, n_steps=64, batch_size=96, n_epochs=2, seed=0, device="cpu").learn(500)
        weights.append(model.policy.state_dict())
        envs.close()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("space", [box(2), spaces.Dict(a=box(1), b=spaces.Discrete(3))], ids=["box", "dict"])
def test_results_equal_those_of_sb3s_class(space):
    results = []
    for kind in (functools.partial(Theirs, start_method="fork"), SubprocVecEnv):
        envs = kind([functools.partial(Sampler, space)] * 3)
        envs.seed(4)
        envs.set_options([{"level": 1}, {}, {"level": 2}])
        seen = [(envs.reset(), None, None, None, list(envs.reset_infos))]
        for _ in range(15):
            *step, infos = envs.step(np.array([0, 1, 2]))
            seen.append((*step, list(infos), list(envs.reset_infos)))
        results.append([(dict(first) if isinstance(first, dict) else first, *rest) for first, *rest in seen])
        envs.close()
    assert_same(results[1], results[0])


def test_attributes_methods_and_images():
    envs = SubprocVecEnv([lambda make=make: Monitor(make()) for make in counters(3)])
    envs.reset()
    envs.set_attr("gain", [1, 2], indices=[0, 2])
    assert envs.get_attr("gain") == [[1, 2], 1.0, [1, 2]]
    assert envs.get_attr("name", -1) == [2]
    assert envs.env_method("add", 10, indices=1, b=100) == [111]
    assert envs.has_attr("gain") and not envs.has_attr("nothing")
    assert envs.env_is_wrapped(Monitor) == [True] * 3
    assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit, [0]) == [False]
    assert [image[0, 0, 0] for image in envs.get_images()] == [0, 1, 2]
    envs.close()
    assert envs.closed and not any(process.is_alive() for process in envs.processes)


def test_it_takes_what_sb3s_classes_take():
    class SeedOnly(gymnasium.Env):
        def __init__(self, top):
            self.observation_space = self.action_space = spaces.Box(0, top, (1,))

        def reset(self, seed=None):
            return np.ones(1, np.float32), {}

    envs = SubprocVecEnv([lambda: SeedOnly(1), lambda: SeedOnly(2)])
    assert envs.reset().tolist() == [[1], [1]]
    envs.close()


def test_agents_are_rows():
    envs = SubprocVecEnv([lambda: Visitors(with_graph=False)] * 2)
    envs.reset()
    _, rewards, dones, infos = envs.step(np.arange(6) % 3)
    assert rewards.tolist() == [1, 2, 0] * 2 and dones.tolist() == [False, True, False] * 2
    assert "terminal_observation" in infos[1] and envs.get_attr("t") == [1] * 6
    assert [info["alive"] for info in infos] == [True, False, False] * 2
    PPO("MultiInputPolicy", envs, n_steps=8, batch_size=48, device="cpu").learn(48)
    envs.close()


def test_agents_come_with_episode_figures_that_leave_out_their_absence():
    envs = SubprocVecEnv([lambda: Visitors(with_graph=False)])
    envs.reset()
    infos = [info for _ in range(6) for info in envs.step(np.zeros(3, int))[3] if "episode" in info]
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in infos] == [
        (1, 1),
        (3, 2),
        (6, 6),
        (5, 4),
    ]
    assert envs.env_is_wrapped(Monitor) == [True] * 3
    envs.close()


def test_a_models_predict_is_a_policy_for_the_workers():
    model = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    with vecrt.make_vec("CartPole-v1", 4) as envs:
        envs.reset(seed=0)
        policy = model.policy
        rollout = envs.rollout(lambda observations: policy.predict(observations, deterministic=True)[0], 5)
    assert (
        rollout.actions.ravel().tolist()
        == model.predict(rollout.observations[:20], deterministic=True)[0].tolist()
    )
