"""The kind for a PettingZoo `AECEnv`, whose agents take turns."""

import copy
from typing import Any

import numpy as np

from vecrt.batching import events
from vecrt.batching.layout import Layout
from vecrt.board.board import Rows
from vecrt.worker.agents import AgentRows
from vecrt.worker.kinds import Result, Slot

# PettingZoo's usual wrappers pass each read of these on to the game, which takes a fifth of a move's time.
_FORWARDED = frozenset(
    {"agents", "agent_selection", "_cumulative_rewards", "terminations", "truncations", "infos", "last"}
)
_USUAL_WRAPPERS = {"OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper"}


def _holder_of_state(env: Any) -> Any:
    """The outermost layer that does more than pass the `_FORWARDED` attributes on."""
    while type(env).__name__ in _USUAL_WRAPPERS and type(env).__module__.startswith("pettingzoo."):
        if not vars(env).keys().isdisjoint(_FORWARDED):
            break
        env = env.env
    return env


class TurnRows(AgentRows):
    """A step is one move, and then the last steps of the agents that are done, as under `agent_iter`.

    The rows of those agents, and that of the agent who moves next, get what the env's `last()` returns. The
    other rows have nothing.
    """

    takes_turns = True

    def __init__(self, env: Any, pads: bool) -> None:
        super().__init__(env, pads)
        self._positions = {agent: position for position, agent in enumerate(self.agents)}
        self.last_events = np.zeros(self.size, np.uint8)
        self._mover: int | None = None
        self._empty_leaves: list[Any] | None = None

    @property
    def mover(self) -> int | None:
        return self._positions.get(self.env.agent_selection)

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        self.env.reset(**arguments)
        observations, rewards, terminated, truncated, infos = self._go_to_next_move()
        if any(rewards) or any(terminated) or any(truncated):
            raise ValueError("after a reset, `last()` must have no reward and no flag")
        return observations, infos

    def step(self, layout: Layout, actions: list[Any], at: int) -> Result:
        position = self._positions[_holder_of_state(self.env).agent_selection]
        action = layout.build([leaf[at + position] for leaf in actions])
        self.env.step(self.paddings[position].action(action) if self.paddings else action)
        return self._go_to_next_move()

    def _go_to_next_move(self) -> Result:
        env, size = self.env, self.size
        observations, rewards, infos = list(self._empty), [0.0] * size, self._no_info()
        terminated, truncated = [False] * size, [False] * size
        self._mover = None
        while self._mover is None and (game := _holder_of_state(env)).agents:
            agent = game.agent_selection
            position = self._positions.get(agent)
            if position is None:
                raise ValueError(f"the agent {agent!r} is not in `possible_agents`")
            if terminated[position] or truncated[position]:
                raise ValueError(
                    f"the agent {agent!r} is done, but has not left `agents` after its last step"
                )
            observation, rewards[position], terminated[position], truncated[position], info = self._last(
                game, agent
            )
            is_done = terminated[position] or truncated[position]
            if self.mask_key and not is_done:
                info = self._with_mask(info)
            if self.paddings:
                observation, info = self.paddings[position].result(observation, info)
            if is_done:
                # The env goes on, and may use the same arrays for the next agent.
                observations[position], infos[position] = _copied(observation), _copied(info)
                env.step(None)
            else:
                observations[position], infos[position] = observation, info
                self._mover = position
        return observations, rewards, terminated, truncated, infos

    def _last(self, game: Any, agent: Any) -> Result:
        """What `env.last()` returns. `game` is the holder of the env's state."""
        if game is self.env:
            return game.last()
        observation = self.env.observe(agent)
        reward = game._cumulative_rewards[agent]
        return observation, reward, game.terminations[agent], game.truncations[agent], game.infos[agent]

    def is_over(self, result: Result) -> bool:
        return self._mover is None

    def lost(self, layout: Layout, last: Rows) -> Result:
        """The agents that wait in mid-episode are cut off too."""
        observations, rewards, terminated, is_moving, infos = super().lost(layout, last)
        has_moved = ~events.has(last.columns["events"], events.FRESH)
        return observations, rewards, terminated, (has_moved | is_moving).tolist(), infos

    def store(self, slot: Slot, row: int, result: Result, over: bool, waits: bool) -> None:
        """NumPy's way of writing each column would take a fifth of a move of connect four."""
        mover = None if waits else self._mover
        alive = slot.columns["alive"]
        for position, (observation, reward, terminated, truncated, info) in enumerate(zip(*result)):
            own = row + position
            if type(reward) in (int, float):
                slot.rewards[own] = reward
            else:
                self._store_rewards(slot, own, reward, ())
            slot.terminated[own], slot.truncated[own], slot.ended[own] = terminated, truncated, waits
            alive[own] = position == mover
            if observation is self._empty[position]:
                self._store_nothing(slot, own, position)
            else:
                slot.layout.write(slot.targets, own, observation)
            if info:
                slot.infos.add(own, info)

    def _store_nothing(self, slot: Slot, row: int, position: int) -> None:
        """Most rows wait. Their observation needs no check, and is taken apart only once."""
        if self._empty_leaves is None:
            self._empty_leaves = slot.layout.split(self._empty[position])
        for target, value in zip(slot.targets, self._empty_leaves):
            target[row] = value

    def store_events(self, slot: Slot, row: int, shared: int, waits: bool) -> None:
        """A row's result is a transition if it shows the agent, and that has moved in this episode."""
        mover = None if waits else self._mover
        found = bytearray()
        for position, before in enumerate(self.last_events.tolist()):
            has_ended = slot.terminated[row + position] or slot.truncated[row + position]
            has_not_moved = before & events.LASTING == events.LASTING
            is_shown = has_ended or (position == mover and not shared & events.OVER)
            own = shared
            if has_ended or has_not_moved:
                own |= events.FRESH
            if position != mover:
                own |= events.IDLE
            if has_not_moved or not is_shown:
                own |= events.VOID
            found.append(own)
        slot.events[row : row + self.size] = found
        self.last_events = np.frombuffer(found, np.uint8)


def _copied(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    return copy.deepcopy(value)
