"""Turn-based games for the tests, and the plain loop that they are compared with."""

import importlib
import zlib
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Knockout(AECEnv):
    """Three players. Action 0 earns another move, and action 2 may knock the next player out.

    Those who wait are paid too. All observations are written into one array, as many games do.
    """

    metadata = {"name": "knockout"}
    possible_agents = ("a", "b", "c")

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.shown = np.zeros(3, np.float32)

    def observation_space(self, agent):
        mask = spaces.Box(0, 1, (3,), np.int8)
        return spaces.Dict(observation=spaces.Box(0, 1000, (3,)), action_mask=mask)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[self.rng.integers(3)]
        self.moves, self.luck = 0, self.rng.integers(1000)

    def observe(self, agent):
        self.shown[:] = self.possible_agents.index(agent), self.moves, self.luck
        return {"observation": self.shown, "action_mask": np.int8([self.moves % 3 != 0, 1, 1])}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert self.observe(agent)["action_mask"][action]
        self.moves, self.luck = self.moves + 1, self.rng.integers(1000)
        self._cumulative_rewards[agent] = 0
        self.rewards = {other: 1.0 if other == agent else -0.25 for other in self.agents}
        following = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if action == 2 and self.luck % 2:
            self.terminations[following] = True
            self.terminations[agent] = len(self.agents) == 2
        elif action != 0:
            self.agent_selection = following
        if self.moves == 9:
            self.truncations = {other: not self.terminations[other] for other in self.agents}
        self._accumulate_rewards()
        self._deads_step_first()


def classic(name):
    return lambda: importlib.import_module(f"pettingzoo.classic.{name}").env()


GAMES = {
    "knockout": Knockout,
    "tictactoe": classic("tictactoe_v3"),
    "connect four": classic("connect_four_v3"),
    "chess": classic("chess_v6"),
    "poker": classic("leduc_holdem_v4"),
}


def choose(board, mask):
    """A legal move, which depends on the observation alone."""
    legal = np.flatnonzero(mask)
    return legal[zlib.crc32(np.ascontiguousarray(board)) % len(legal)] if len(legal) else 0


def policy(observations):
    return np.array(list(map(choose, observations["observation"], observations["action_mask"])))


class Visit(NamedTuple):
    """What `last()` shows an agent."""

    board: Any
    reward: float
    terminated: bool
    truncated: bool


def plain_loop(make, seed, moves, games=None):
    """For each agent, its visits in that many moves or games, with a reset after each game."""
    env = make()
    env.reset(seed=seed)
    visits = {agent: [] for agent in env.possible_agents}
    while games != 0:
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            board = observation["observation"].astype(env.observation_space(agent)["observation"].dtype)
            visits[agent].append(Visit(board.tolist(), reward, terminated, truncated))
            if terminated or truncated:
                env.step(None)
                continue
            if moves == 0:
                return list(visits.values())
            env.step(choose(board, observation["action_mask"]))
            moves -= 1
        env.reset()
        games = games and games - 1
    return list(visits.values())
