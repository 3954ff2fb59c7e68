"""One stateful policy on every way of running it, against a plain loop over one env.

Each episode follows from a key that its observations show. So the plain loop can play any episode that a
rollout has, also one of an env that was rebuilt with another seed.
"""

import functools
import random
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import vecrt
from tests.envs import fail
from vecrt.learning import Collector

OBSERVATIONS = spaces.Box(-np.inf, np.inf, (4,), np.float64)  # The key, the agent, the step and a position.
ACTIONS = spaces.Discrete(3)

WAYS = {"workers": {}, "caller": {"where": "caller"}, "overlap": {"overlap": True}}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def idle(observations):
    return np.zeros(len(observations), np.int64)


class Fuse:
    """Kills the process at its `steps`th step, once for all that share `marker`."""

    def __init__(self, marker, steps):
        self.marker, self.steps = marker, steps

    def burn(self):
        self.steps -= 1
        if self.steps == 0 and not self.marker.exists():
            self.marker.touch()
            fail("kill")


def legal(key, t):
    return np.arange(3) != (key + t) % 3


class Walk(gymnasium.Env):
    """Lasts 1 to 6 steps, and is truncated if its key is odd."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, fuse=None):
        self.fuse = fuse

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key = options["key"] if options else int(self.np_random.integers(10**6))
        self.t, self.position = 0, 0.0
        return self.observe(), {"legal": legal(self.key, 0)}

    def observe(self):
        return np.array([self.key, 0, self.t, self.position])

    def step(self, action):
        if self.fuse:
            self.fuse.burn()
        assert legal(self.key, self.t)[action]
        self.t += 1
        self.position += 0.1 + action
        ended, is_odd = self.t > self.key // 2 % 6, self.key % 2 == 1
        info = {"legal": legal(self.key, self.t), "t": self.t}
        return self.observe(), self.position / 3, ended and not is_odd, ended and is_odd, info


class Party(ParallelEnv):
    """Agent 0 stays to the end. Agent 1 ends, and comes back for more. Agent 2 sits out with no flag.

    Each is also paid in the step in which it arrives.
    """

    metadata = {"name": "party"}
    possible_agents = [0, 1, 2]
    STAYS = [{0, 1, 2, 3, 4, 5}, {0, 3, 4}, {1, 2, 4, 5}]

    def __init__(self, fuse=None):
        self.fuse, self.rng = fuse, np.random.default_rng()

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def results(self, agents):
        observations = {agent: np.array([self.key, agent, self.t, self.position]) for agent in agents}
        return observations, {agent: {"legal": legal(self.key, self.t), "t": self.t} for agent in agents}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.key = options["key"] if options else int(self.rng.integers(10**6))
        self.t, self.position, self.agents = 0, 0.0, [0, 1]
        return self.results(self.agents)

    def step(self, actions):
        if self.fuse:
            self.fuse.burn()
        assert all(legal(self.key, self.t)[action] for action in actions.values())
        self.t += 1
        self.position += 0.1 + sum(actions.values())
        self.agents = [agent for agent in self.possible_agents if self.t in self.STAYS[agent]]
        present = sorted({*actions, *self.agents})
        observations, infos = self.results(present)
        rewards = {agent: self.position / 3 + agent for agent in present}
        terminated = {agent: agent == 1 and agent not in self.agents for agent in present}
        truncated = dict.fromkeys(present, self.t == 6)
        return observations, rewards, terminated, truncated, infos


def walks(mode, fuse=None):
    return SyncVectorEnv([functools.partial(Walk, fuse), Walk], autoreset_mode=mode)


class Remembers(vecrt.Policy):
    """Its action depends on all that its row has seen in the episode."""

    def initial_state(self):
        return {"trace": np.ones(2), "steps": 0}

    def act(self, observations, context):
        trace = 0.5 * context.state["trace"] + observations[:, 2:] + observations[:, :1] % 7
        scores = (trace.sum(1, keepdims=True) * [1.3, 2.9, 4.7]) % 1
        actions = np.where(context.masks, scores, -1).argmax(1)
        observations[:] = -1  # A policy may edit what it gets.
        extras = {
            "trace": trace,
            "age": context.state["steps"],
            "row": context.rows,
            "active": context.active,
        }
        return vecrt.Decision(actions, {"trace": trace, "steps": context.state["steps"] + 1}, extras)


class Step(NamedTuple):
    observation: list
    action: int
    reward: float
    terminated: bool
    truncated: bool
    next_observation: list
    next_mask: list
    trace: list
    age: int
    t: int


def decide(observation, info, state):
    policy = Remembers()
    state = state or {name: np.array([value]) for name, value in policy.initial_state().items()}
    context = vecrt.Context(np.zeros(1), None, None, state, info["legal"][None])
    return policy.act(observation[None].copy(), context)


def step_of(observation, decision, result):
    next_observation, reward, terminated, truncated, info = result
    return Step(
        observation=observation.tolist(),
        action=int(decision.actions[0]),
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        next_observation=next_observation.tolist(),
        next_mask=info["legal"].tolist(),
        trace=decision.extras["trace"][0].tolist(),
        age=int(decision.extras["age"][0]),
        t=info["t"],
    )


@functools.cache
def play_walk(key):
    """The plain loop. Returns the steps and the return of each episode, by its first observation."""
    env, steps, state, total = Walk(), [], None, 0.0
    observation, info = env.reset(options={"key": key})
    while not steps or not (steps[-1].terminated or steps[-1].truncated):
        decision = decide(observation, info, state)
        result = env.step(decision.actions[0])
        steps.append(step_of(observation, decision, result))
        observation, info, state, total = result[0], result[4], decision.state, total + result[1]
    return {tuple(steps[0].observation): (steps, total)}


@functools.cache
def play_party(key):
    env, episodes, steps, states, totals = Party(), {}, {}, {}, {}
    observations, infos = env.reset(options={"key": key})
    while env.agents:
        decisions = {
            agent: decide(observations[agent], infos[agent], states.get(agent)) for agent in env.agents
        }
        results = env.step({agent: decision.actions[0] for agent, decision in decisions.items()})
        for agent, reward in results[1].items():
            totals[agent] = totals.get(agent, 0.0) + reward
        for agent, decision in decisions.items():
            step = step_of(observations[agent], decision, [part[agent] for part in results])
            steps.setdefault(agent, []).append(step)
            states[agent] = decision.state
            if step.terminated or step.truncated:
                own = steps.pop(agent)
                episodes[tuple(own[0].observation)] = own, totals.pop(agent)
                del states[agent]
        observations, infos = results[0], results[4]
    return episodes


def episodes_of(rollouts, row):
    """The valid steps of one row, cut where `starts` says."""
    episodes = []
    for rollout in rollouts:
        size = rollout.valid.shape[1]
        for t in np.flatnonzero(rollout.valid[:, row]):
            if rollout.starts[t, row]:
                episodes.append([])
            following = rollout.next_rows[t, row]
            step = Step(
                observation=rollout.observations[t * size + row].tolist(),
                action=rollout.actions[t, row],
                reward=rollout.rewards[t, row],
                terminated=rollout.terminated[t, row],
                truncated=rollout.truncated[t, row],
                next_observation=rollout.observations[following].tolist(),
                next_mask=rollout.masks[following].tolist(),
                trace=rollout.extras["trace"][t, row].tolist(),
                age=rollout.extras["age"][t, row],
                t=rollout.infos["t"][t, row],
            )
            episodes[-1].append(step)
            assert rollout.extras["row"][t, row] == row and rollout.extras["active"][t, row]
    return episodes


class Case(NamedTuple):
    kind: str
    mode: AutoresetMode
    count: int
    workers: int
    kills: bool
    lengths: list


def draw_case(seed):
    """Every nine seeds in a row have each kind of env in each mode, as far as that is allowed."""
    rng = random.Random(seed)
    kind, mode = ["single", "agents", "batched"][seed % 3], list(AutoresetMode)[seed // 3 % 3]
    if (kind, mode) == ("batched", AutoresetMode.DISABLED):
        mode = AutoresetMode.SAME_STEP
    lengths = [rng.choice([1, 2, 5, 9]) for _ in range(3)] + [14]
    return Case(kind, mode, rng.randint(1, 6), rng.randint(1, 3), kills=seed % 2 == 1, lengths=lengths)


def roll(way, case, factories, make_envs, make_pool):
    """Return the case's rollouts. `make_envs` and `make_pool` take factories and a number of workers."""
    settings = {"autoreset_mode": case.mode, "max_restarts": int(case.kills)}
    keys = {"mask_key": "legal", "info_keys": ["t"]}
    if way == "pool":
        rows = {"single": 1, "agents": 3, "batched": 2}[case.kind]
        batch_size = rows * max(1, case.count // 2)
        with make_pool(factories, case.workers, batch_size=batch_size, **settings) as pool:
            pool.async_reset(seed=5)
            return [pool.rollout(Remembers(), steps, **keys) for steps in case.lengths]
    with make_envs(factories, case.workers, **settings) as envs:
        if way == "collector":
            collector = Collector(envs, seed=5, mask_key="legal")
            return [collector.collect(Remembers(), steps, info_keys=["t"]) for steps in case.lengths]
        envs.reset(seed=5)
        ways = {"workers": {}, "caller": {"where": "caller"}, "overlap": {"overlap": True}}
        chosen = [way] * 4 if way != "mixed" else ["overlap", "workers", "caller", "workers"]
        return [envs.rollout(Remembers(), steps, **ways[x], **keys) for x, steps in zip(chosen, case.lengths)]


def check_against_a_plain_loop(way, seed, folder, make_envs, make_pool):
    case = draw_case(seed)
    make = {"single": Walk, "agents": Party, "batched": functools.partial(walks, case.mode)}[case.kind]
    factories = [make] * case.count
    if case.kills:
        factories[seed % case.count] = functools.partial(make, Fuse(folder / "died", 3 + seed % 9))
    rollouts = roll(way, case, factories, make_envs, make_pool)
    assert (folder / "died").exists() == case.kills

    play, complete = play_party if case.kind == "agents" else play_walk, []
    for row in range(rollouts[0].valid.shape[1]):
        episodes, cut_short = episodes_of(rollouts, row), 0
        assert len(episodes) >= 3
        for number, steps in enumerate(episodes):
            first = steps[0].observation
            expected, total = play(int(first[0]))[tuple(first)]
            assert steps == expected[: len(steps)]
            if len(steps) == len(expected):
                complete.append((total, len(steps)))
            elif number < len(episodes) - 1:
                cut_short += 1
        assert cut_short <= case.kills
        if not case.kills:  # No episode is missing either.
            rng = np.random.default_rng(5 + (row // 3 if case.kind == "agents" else row))
            keys = list(dict.fromkeys(steps[0].observation[0] for steps in episodes))
            assert keys == [rng.integers(10**6) for _ in keys]
    counted = [pair for each in rollouts for pair in zip(each.episode_returns, each.episode_lengths)]
    assert sorted(counted) == sorted(complete)
    for rollout in rollouts:
        np.testing.assert_array_equal(rollout.first_state["steps"], rollout.extras["age"][0])
