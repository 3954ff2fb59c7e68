"""How each kind of env fills its rows of the board. `agents` has the kinds for PettingZoo.

A kind's `step` returns (observation, reward, terminated, truncated, info), each in the kind's own form.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecrt.batching import events
from vecrt.batching.actions import unbatch
from vecrt.batching.empty import empty_sample
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import AnyValue, ArrayLeaf
from vecrt.batching.padding import Padding
from vecrt.batching.records import InfoWriter
from vecrt.board.board import Board, Rows
from vecrt.worker.rewards import find_reward_space
from vecrt.worker.shortcut import follow_changes, shortcut

Result = tuple[Any, Any, Any, Any, Any]


class Slot:
    """Where a group writes: one slot's columns, a target for each leaf of the observation, and the infos."""

    __slots__ = (
        "columns",
        "targets",
        "layout",
        "infos",
        "rewards",
        "terminated",
        "truncated",
        "ended",
        "events",
    )

    def __init__(self, board: Board, slot: int, ragged: list[Any], infos: InfoWriter) -> None:
        self.columns = {name: column[slot] for name, column in board.columns.items()}
        self.targets = board.layout.interleave([leaf[slot] for leaf in board.leaves], ragged)
        self.layout, self.infos = board.layout, infos
        # Memory views take one number several times as fast as arrays do.
        self.rewards, self.terminated, self.truncated, self.ended, self.events = (
            self.columns[name].data for name in ("rewards", "terminated", "truncated", "ended", "events")
        )

    def with_infos(self, infos: InfoWriter) -> "Slot":
        twin = copy.copy(self)
        twin.infos = infos
        return twin


def layers(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and then the env itself."""
    found = [env]
    while _is_wrapper(env):
        env = vars(env).get("aec_env") or env.env
        found.append(env)
    return found


def _is_wrapper(env: Any) -> bool:
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return True
    modules = ("pettingzoo.utils.wrappers", "pettingzoo.utils.conversions")
    return any(base.__module__.startswith(modules) for base in type(env).__mro__)


def _defines(layer: Any, name: str) -> bool:
    """Whether a layer has the attribute itself, and does not just pass it on from the layer below."""
    return name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)


class Kind:
    """The base class of all kinds: single, batched and multi-agent.

    Its methods serve one agent in one row, and the other kinds override what differs for them.
    """

    name: ClassVar[str] = "single"
    takes_turns: ClassVar[bool] = False
    size = 1
    paddings: list[Padding] | None = None  # One for each row.
    mask_key: str | None = None  # The info that gets what `action_masks()` returns.
    agents: tuple[Any, ...] = ()
    reward_space: spaces.Box | None = None
    known_step: Callable[[Any], Any] | None = None  # Whatever may change the wrappers must clear it.
    last_events = np.zeros(1, np.uint8)  # Kept up only by the kinds that have several rows.

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reward_space = find_reward_space(layers(env))

    @property
    def row_spaces(self) -> list[tuple[Any, Any]]:
        """The env's own spaces of observations and actions: those of each agent, or of all its rows."""
        return [(self.observation_space, self.action_space)]

    def pad(self, paddings: list[Padding], observation_space: spaces.Space[Any]) -> None:
        self.paddings = paddings
        self._padded_space = observation_space

    def has_mask_method(self) -> bool:
        one_row_acts = self.name == "single" or self.takes_turns
        return one_row_acts and any(_defines(layer, "action_masks") for layer in layers(self.env))

    def report_masks(self, key: str) -> None:
        self.mask_key = key

    @property
    def mover(self) -> int | None:
        """Which of its rows `action_masks()` is about."""
        return 0

    def present_mask(self, position: int) -> Any:
        assert self.mask_key is not None
        info = self._with_mask({})
        return (self.paddings[position].info(info) if self.paddings else info)[self.mask_key]

    def get(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set(self, name: str, value: Any) -> None:
        self.env.set_wrapper_attr(name, value)

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        result = self.env.reset(**arguments)
        if self.known_step:
            follow_changes(self.known_step)
        if self.paddings or self.mask_key:
            return self._adapt(*result)
        return result

    def _with_mask(self, info: Any) -> Any:
        """The info with what `action_masks()` returns under `mask_key`, unless it has a mask there."""
        if self.mask_key in (info or ()):
            return info
        return {**(info or {}), self.mask_key: self.get("action_masks")()}

    def _adapt(self, observation: Any, info: Any, is_terminal: bool = False) -> tuple[Any, Any]:
        """Add the mask of `action_masks()`, and pad."""
        if self.mask_key and not is_terminal:
            info = self._with_mask(info)
        if self.paddings:
            return self.paddings[0].result(observation, info)
        return observation, info

    def _adapted_step(self, action: Any) -> Result:
        if self.paddings:
            action = self.paddings[0].action(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._adapt(observation, info, is_terminal=terminated)
        return observation, reward, terminated, truncated, info

    def step(self, layout: Layout, actions: list[Any], at: int) -> Result:
        """`actions` has a batch for each leaf of `layout`, in which this env's rows start `at`."""
        action = layout.build([leaf[at] for leaf in actions]) if layout.is_nested else actions[0][at]
        return (self.known_step or self.find_step() or self.env.step)(action)

    def close(self) -> None:
        self.env.close()

    def find_step(self) -> Callable[[Any], Any] | None:
        self.known_step = self._adapted_step if self.paddings or self.mask_key else shortcut(self.env)
        return self.known_step

    def is_over(self, result: Result) -> Any:
        """Whether the env has to be reset after the step that it has just taken."""
        return result[2] or result[3]

    def first(self, observation: Any, info: Any) -> Result:
        """A reset, as the result of a step."""
        return observation, self._no_reward(), False, False, info

    def lost(self, layout: Layout, last: Rows) -> Result:
        """The result that ends an episode whose env is gone."""
        return samples(layout, last)[0], self._no_reward(), False, True, self._no_info()

    def blank(self) -> Result:
        """The result of an env that has nothing to show."""
        space = self._padded_space if self.paddings else self.observation_space
        return self.first(empty_sample(space), self._no_info())

    def _no_info(self) -> Any:
        return self.paddings[0].info({}) if self.paddings else {}

    def _no_reward(self) -> Any:
        return 0.0 if self.reward_space is None else np.zeros(self.reward_space.shape)

    def store_final(self, slot: Slot, row: int, result: Result, over: bool) -> None:
        """Under same-step autoreset, keep what a reset would overwrite."""
        if over:
            slot.infos.add(row, {"final_obs": result[0], "final_info": result[4]})

    def store(self, slot: Slot, row: int, result: Result, over: bool, waits: bool) -> None:
        """`over` if the episode ended in this step, and `waits` if the env has not been reset since."""
        observation, reward, slot.terminated[row], slot.truncated[row], info = result
        slot.ended[row] = waits
        if type(reward) is float and self.reward_space is None:
            slot.rewards[row] = reward
        else:
            self._store_rewards(slot, row, reward, ())
        if info:
            slot.infos.add(row, info)
        slot.layout.write(slot.targets, row, observation)

    def store_events(self, slot: Slot, row: int, shared: int, waits: bool) -> None:
        """After `store`. `shared` has the events of the env as a whole."""
        slot.events[row] = shared | events.IDLE if waits else shared

    def _store_row_events(self, slot: Slot, rows: slice, shared: int, idle: np.ndarray) -> None:
        ended = slot.columns["terminated"][rows] | slot.columns["truncated"][rows]
        self.last_events = events.after_step(self.last_events, ended, idle) | shared
        slot.columns["events"][rows] = self.last_events

    def _store_rewards(self, slot: Slot, rows: int | slice, reward: Any, count: tuple[int, ...]) -> None:
        """`count` is the shape of the rows: () for one row, and (size,) for a slice."""
        array, space = np.asarray(reward), self.reward_space
        is_vector = space is not None and array.shape == (*count, *space.shape)
        row_count = count[0] if count else 1
        if array.dtype.kind not in "biuf" or not (is_vector or array.size == row_count):
            raise self._reward_error(reward, array, is_batch=bool(count))
        if space is not None:
            slot.columns["scalar"][rows] = not is_vector
        ones = (1,) * len(space.shape) if space else ()  # One number then fills a row's whole vector.
        slot.columns["rewards"][rows] = array if is_vector else array.reshape(count + ones)

    def _reward_error(self, reward: object, array: np.ndarray, is_batch: bool) -> TypeError:
        space = self.reward_space
        wanted = "one number" if space is None else f"the shape {space.shape} of `reward_space`"
        if is_batch:
            wanted += " a row"
        text = f"reward: expected {wanted}, got {reward!r:.80}"
        if space is None and array.dtype.kind in "biuf" and self.name == "single":
            text += f". For several rewards, give the env a `reward_space`, a Box of the shape {array.shape}"
        return TypeError(text)


class Single(Kind):
    """A Gymnasium env: one agent in one row."""


class Layered(Kind):
    """A kind whose wrappers have no `get_wrapper_attr`."""

    def _owner(self, name: str) -> Any:
        found = layers(self.env)
        owners = [layer for layer in found if _defines(layer, name)]
        return (owners or found)[0]

    def get(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)


class Plain(Layered):
    """An object with `reset` and `step` that is no Gymnasium env, or that lacks a space, as GEM's envs do."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _declared_space(env, "observation_space")
        self.action_space = _declared_space(env, "action_space")
        self.reward_space = find_reward_space(layers(env))

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        """Its `reset` need not take the keywords that the user does not give."""
        given = {name: value for name, value in arguments.items() if value is not None}
        result = self.env.reset(**given)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict | None):
            raise TypeError(f"`reset` must return (observation, info), got {result!r:.80}")
        return self._adapt(*result)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _declared_space(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    return AnyValue() if space is None else space


class Batched(Layered):
    """A `gymnasium.vector.VectorEnv`, which resets its own rows."""

    name = "batched"

    def __init__(self, env: Any, mode: AutoresetMode) -> None:
        self.env, self.size, self._mode = env, int(env.num_envs), mode
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.reward_space = find_reward_space(layers(env))
        own = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if own is not mode:
            raise ValueError(
                f"this batched env resets its own rows, in the mode {own.value}, but `autoreset_mode` is "
                f"{mode.value}: give both the same"
            )

    def step(self, layout: Layout, actions: list[Any], at: int) -> Result:
        parts = [part[at : at + self.size] for part in actions]
        parts = [
            np.asarray(x) if isinstance(leaf, ArrayLeaf) else tuple(x)
            for leaf, x in zip(layout.leaves, parts)
        ]
        return self.env.step(layout.build(parts))

    def is_over(self, result: Result) -> bool:
        return False

    def _no_reward(self) -> Any:
        return np.zeros((self.size, *(self.reward_space.shape if self.reward_space else ())))

    def lost(self, layout: Layout, last: Rows) -> Result:
        return _batch(layout, last), self._no_reward(), False, ~last.columns["ended"], {}

    def store_final(self, slot: Slot, row: int, result: Result, over: bool) -> None:
        if over:  # Only after a loss.
            for own, sample in enumerate(unbatch(slot.layout.space, result[0], self.size), row):
                slot.infos.add(own, {"final_obs": sample, "final_info": {}})

    def store(self, slot: Slot, row: int, result: Result, over: bool, waits: bool) -> None:
        observations, rewards, terminated, truncated, infos = result
        rows, columns = slice(row, row + self.size), slot.columns
        self._store_rewards(slot, rows, rewards, (self.size,))
        columns["terminated"][rows], columns["truncated"][rows] = terminated, truncated
        ended = columns["terminated"][rows] | columns["truncated"][rows]
        columns["ended"][rows] = waits or (self._mode is not AutoresetMode.SAME_STEP and ended)
        for leaf, target, part in zip(slot.layout.leaves, slot.targets, slot.layout.split(observations)):
            if isinstance(leaf, ArrayLeaf):
                target[rows] = leaf.cast(part, (self.size, *leaf.shape))
            elif len(part) == self.size:
                target.update(enumerate(part, row))
            else:
                raise ValueError(f"{leaf.name}: expected {self.size} rows, got {len(part)}")
        if infos:
            if "final_obs" in infos and "_final_obs" not in infos:
                infos = {**infos, "_final_obs": ended}
            slot.infos.add_batch(np.arange(row, rows.stop), infos)

    def store_events(self, slot: Slot, row: int, shared: int, waits: bool) -> None:
        rows = slice(row, row + self.size)
        self._store_row_events(slot, rows, shared, idle=slot.columns["ended"][rows])


def _batch(layout: Layout, rows: Rows) -> Any:
    fixed = [rows.columns[number] for number in range(len(layout.fixed))]
    return layout.build(layout.interleave(fixed, rows.ragged))


def samples(layout: Layout, rows: Rows) -> list[Any]:
    """The observation of each row."""
    return list(unbatch(layout.space, _batch(layout, rows), len(rows.columns["ended"])))


def with_observations(layout: Layout, rows: Rows, chosen: np.ndarray, batch: Any) -> Rows:
    """A copy of `rows` in which the `chosen` ones have their observations from `batch`."""
    columns = dict(rows.columns)
    ragged: list[list[Any]] = []
    for leaf, part in zip(layout.leaves, layout.split(batch)):
        if isinstance(leaf, ArrayLeaf):
            number = layout.fixed.index(leaf)
            columns[number] = columns[number].copy()
            columns[number][chosen] = leaf.cast(part, columns[number].shape)[chosen]
        else:
            olds = rows.ragged[len(ragged)]
            ragged.append([new if is_chosen else old for is_chosen, new, old in zip(chosen, part, olds)])
    return Rows(columns, ragged)
