"""A multi-agent env whose agents leave and return, and any such env stepped by hand."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo import ParallelEnv

from tests.envs import GRAPH, box
from vecrt.batching.empty import empty_sample


class Visitors(ParallelEnv):
    """Each agent is present at the steps in its set.

    "host" is cut off at the last, and the others terminate.
    """

    metadata = {"name": "visitors"}
    possible_agents = ["host", "guest", "late"]
    STAYS = {"host": {0, 1, 2, 3, 4, 5}, "guest": {0, 3, 4}, "late": {2, 3, 4, 5}}

    def __init__(self, with_graph=True):
        self.space = spaces.Dict(where=box(2), **({"graph": GRAPH} if with_graph else {}))
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self):
        nodes = self.rng.random((self.t + 1, 3), np.float32)
        graph = spaces.GraphInstance(nodes, np.ones((1, 2), np.float32), np.zeros((1, 2), np.int32))
        return {name: {"where": nodes[0, :2], "graph": graph}[name] for name in self.space}

    def reset(self, seed=None, options=None):
        self.rng, self.t = self.rng if seed is None else np.random.default_rng(seed), 0
        self.agents = ["host", "guest"]
        return {agent: self.observe() for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        self.agents = [agent for agent in self.possible_agents if self.t in self.STAYS[agent]]
        present = [agent for agent in self.possible_agents if agent in actions or agent in self.agents]
        return (
            {agent: self.observe() for agent in present},
            {agent: 1.0 + actions.get(agent, 0) for agent in present},
            {agent: agent not in self.agents and agent != "host" for agent in present},
            {agent: agent not in self.agents and agent == "host" for agent in present},
            {agent: {"t": self.t} for agent in present},
        )


class ByHand:
    """Gives, for each agent: observation, reward, terminated, truncated, alive, and after a reset the final
    one.
    """

    def __init__(self, env, mode):
        self.env, self.mode = env, mode

    def listed(self, observations, rewards=(), terminated=(), truncated=()):
        env, rewards, terminated, truncated = self.env, dict(rewards), dict(terminated), dict(truncated)
        return [
            [
                observations[agent] if agent in observations else empty_sample(env.observation_space(agent)),
                float(rewards.get(agent, 0)),
                bool(terminated.get(agent)),
                bool(truncated.get(agent)),
                agent in env.agents,
            ]
            for agent in env.possible_agents
        ]

    def reset(self, seed=None):
        self.is_over = False
        return self.listed(self.env.reset(seed=seed)[0])

    def step(self, actions):
        if not self.env.agents:
            return self.reset()
        chosen = dict(zip(self.env.possible_agents, actions))
        rows = self.listed(*self.env.step({agent: chosen[agent] for agent in self.env.agents})[:4])
        if self.env.agents or self.mode is not AutoresetMode.SAME_STEP:
            self.is_over = not self.env.agents
            return rows
        rows = [[new[0], *old[1:4], new[4], old[0]] for old, new in zip(rows, self.reset())]
        self.is_over = True
        return rows
