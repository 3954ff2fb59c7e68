"""Tianshou's collector on vecrt. It steps and resets chosen envs, which masks do here."""

import numpy as np
from tianshou.algorithm.algorithm_base import RandomActionPolicy
from tianshou.data import Collector

import vecrt


class TianshouEnvs:
    is_async = False

    def __init__(self, envs):
        self.envs, self.close = envs, envs.close
        self.action_space = [envs.single_action_space] * envs.num_envs
        self.actions = envs.action_space.sample()

    def __len__(self):
        return self.envs.num_envs

    def reset(self, env_id=None, **arguments):
        ids = np.arange(len(self)) if env_id is None else env_id
        observations, _ = self.envs.reset(mask=np.isin(range(len(self)), ids), **arguments)
        return observations[ids], {"env_id": ids}

    def step(self, actions, ids):
        self.actions[ids] = actions
        *results, _ = self.envs.step(self.actions, mask=np.isin(range(len(self)), ids))
        return *[each[ids] for each in results], {"env_id": ids}


with vecrt.make_vec("CartPole-v1", 4, vector_kwargs={"autoreset_mode": "Disabled"}) as envs:
    collector = Collector(RandomActionPolicy(envs.single_action_space), TianshouEnvs(envs))
    stats = collector.collect(n_episode=10, reset_before_collect=True)
print(f"{stats.n_collected_episodes} episodes; returns equal lengths: {(stats.returns == stats.lens).all()}")
