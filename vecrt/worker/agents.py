"""The kinds for a PettingZoo `ParallelEnv`. PettingZoo itself is never imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.empty import empty_sample
from vecrt.batching.layout import Layout
from vecrt.batching.padding import Padding
from vecrt.batching.spaces import same_space
from vecrt.board.board import Rows
from vecrt.worker.kinds import Kind, Layered, Result, Slot, samples


class AgentRows(Layered):
    """One row for each possible agent. Each part of a result is a list by agent."""

    name = "rows"

    def __init__(self, env: Any, pads: bool) -> None:
        if not hasattr(env, "possible_agents"):
            raise TypeError(
                "a multi-agent env needs `possible_agents`, so that each agent can have its place"
            )
        self.env, self.agents = env, tuple(env.possible_agents)
        self._known = frozenset(self.agents)
        self._spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in self.agents]
        self._pads = pads
        observation_spaces, action_spaces = zip(*self._spaces)
        self._empty = [empty_sample(space) for space in observation_spaces]
        self.observation_space = self._join_spaces(observation_spaces)
        self.action_space = self._join_spaces(action_spaces)

    def _join_spaces(self, found: Sequence[Any]) -> spaces.Space[Any]:
        self.size = len(found)
        for agent, space in zip(self.agents, found):
            if not self._pads and not same_space(found[0], space):
                other_way = "" if self.takes_turns else ', or to step them without a learner agents="dict"'
                raise ValueError(
                    f"agents can be rows only if their spaces are equal, but {self.agents[0]!r} has "
                    f"{found[0]} and {agent!r} has {space}: pass pad=True (--pad){other_way}"
                )
        return found[0]

    @property
    def row_spaces(self) -> list[tuple[Any, Any]]:
        return self._spaces

    def pad(self, paddings: list[Padding], observation_space: spaces.Space[Any]) -> None:
        self.paddings = paddings
        self._empty = [empty_sample(observation_space)] * self.size

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observations, infos = self.env.reset(**arguments)
        observations, _, _, _, infos = self._by_agent(set(self.env.agents), observations, {}, {}, {}, infos)
        return observations, infos

    def step(self, layout: Layout, actions: list[Any], at: int) -> Result:
        alive = set(self.env.agents)
        chosen = self._split_actions(layout, actions, at)
        for agent, padding in zip(self.agents, self.paddings or ()):
            if agent in alive:
                chosen[agent] = padding.action(chosen[agent])
        result = self.env.step({agent: chosen[agent] for agent in self.env.agents})
        return self._by_agent(alive.union(self.env.agents), *result)

    def _split_actions(self, layout: Layout, actions: list[Any], at: int) -> dict[Any, Any]:
        return {
            agent: layout.build([leaf[row] for leaf in actions]) for row, agent in enumerate(self.agents, at)
        }

    def _by_agent(self, present: set[Any], observations: Any, paid: Any, *others: Any) -> Result:
        if not present <= self._known:
            raise ValueError(
                f"the agents {sorted(map(str, present - self._known))} are not in `possible_agents`"
            )
        seen = [
            observations[agent] if agent in present and agent in observations else empty
            for agent, empty in zip(self.agents, self._empty)
        ]
        # An agent that has left may still get its share of a team's reward.
        rewards = [paid.get(agent, 0.0) for agent in self.agents]
        terminated: list[Any]
        truncated: list[Any]
        infos: list[Any]
        terminated, truncated, infos = (
            [values.get(agent, default) if agent in present else default for agent in self.agents]
            for values, default in zip(others, (False, False, None))
        )
        for position, padding in enumerate(self.paddings or ()):
            if seen[position] is self._empty[position]:
                infos[position] = padding.info(infos[position])
            else:
                seen[position], infos[position] = padding.result(seen[position], infos[position])
        return seen, rewards, terminated, truncated, infos

    def _no_info(self) -> list[Any]:
        return [padding.info({}) for padding in self.paddings] if self.paddings else [None] * len(self.agents)

    def is_over(self, result: Result) -> bool:
        return not self.env.agents

    def first(self, observation: Any, info: Any) -> Result:
        nothing = [False] * len(self.agents)
        return observation, [0.0] * len(self.agents), nothing, nothing, info

    def blank(self) -> Result:
        return self.first(self._empty, self._no_info())

    def lost(self, layout: Layout, last: Rows) -> Result:
        alive = last.columns["alive"].ravel().tolist()
        seen = [
            own if lives else empty
            for own, lives, empty in zip(self._last_seen(layout, last), alive, self._empty)
        ]
        return seen, [0.0] * len(alive), [False] * len(alive), alive, self._no_info()

    def _last_seen(self, layout: Layout, last: Rows) -> list[Any]:
        return samples(layout, last)

    def store_final(self, slot: Slot, row: int, result: Result, over: bool) -> None:
        for own, (observation, _, terminated, truncated, info) in enumerate(zip(*result), row):
            if terminated or truncated:
                slot.infos.add(own, {"final_obs": observation, "final_info": info or {}})

    def _alive(self, waits: bool) -> list[bool]:
        alive = () if waits else set(self.env.agents)
        return [agent in alive for agent in self.agents]

    def store(self, slot: Slot, row: int, result: Result, over: bool, waits: bool) -> None:
        observations, rewards, terminated, truncated, infos = result
        rows, columns = slice(row, row + self.size), slot.columns
        self._store_rewards(slot, rows, rewards, (self.size,))
        columns["terminated"][rows], columns["truncated"][rows] = terminated, truncated
        columns["ended"][rows], columns["alive"][rows] = waits, self._alive(waits)
        for own, (observation, info) in enumerate(zip(observations, infos), row):
            slot.layout.write(slot.targets, own, observation)
            if info:
                slot.infos.add(own, info)

    def store_events(self, slot: Slot, row: int, shared: int, waits: bool) -> None:
        rows = slice(row, row + self.size)
        self._store_row_events(slot, rows, shared, idle=~slot.columns["alive"][rows])


class AgentDict(AgentRows):
    """One row, whose observation and action are Dicts by agent."""

    name = "dict"

    def _join_spaces(self, found: Sequence[Any]) -> spaces.Space[Any]:
        return spaces.Dict(list(zip(self.agents, found)))  # A list keeps their order.

    @property
    def row_spaces(self) -> list[tuple[Any, Any]]:
        return [(self.observation_space, self.action_space)]

    def _split_actions(self, layout: Layout, actions: list[Any], at: int) -> dict[Any, Any]:
        return layout.build([leaf[at] for leaf in actions])

    def _last_seen(self, layout: Layout, last: Rows) -> list[Any]:
        return list(samples(layout, last)[0].values())

    def _nest(self, result: Result) -> tuple[dict[Any, Any], dict[Any, Any]]:
        infos = {agent: info for agent, info in zip(self.agents, result[4]) if info}
        return dict(zip(self.agents, result[0])), infos

    def store_final(self, slot: Slot, row: int, result: Result, over: bool) -> None:
        if over:
            observation, info = self._nest(result)
            slot.infos.add(row, {"final_obs": observation, "final_info": info})

    def store(self, slot: Slot, row: int, result: Result, over: bool, waits: bool) -> None:
        _, rewards, terminated, truncated, _ = result
        columns = slot.columns
        columns["rewards"][row] = np.reshape(np.array(rewards, np.float64), len(self.agents))
        columns["agent terminated"][row], columns["agent truncated"][row] = terminated, truncated
        columns["alive"][row] = self._alive(waits)
        is_cut = over and any(truncated)
        slot.truncated[row] = is_cut
        slot.terminated[row] = over and not is_cut
        slot.ended[row] = waits
        observation, info = self._nest(result)
        slot.layout.write(slot.targets, row, observation)
        if info:
            slot.infos.add(row, info)

    def store_events(self, slot: Slot, row: int, shared: int, waits: bool) -> None:
        Kind.store_events(self, slot, row, shared, waits)
