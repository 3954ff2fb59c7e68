"""One episode of a list: its result, and what is gathered for that while it is played."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecrt.batching import events
from vecrt.batching.batch import Batch
from vecrt.batching.concatenation import join, stack, take
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf

Scenario = tuple[int | None, dict[str, Any] | None]


@dataclass(frozen=True)
class Episode:
    """The result of one scenario of `run_episodes`.

    With agents as rows, `total_reward`, `info`, `last`, `played` and what is recorded have one entry for each
    agent. In a turn-based game `length` counts all moves, and an agent's record has only its own.

    Attributes:
        total_reward: The sum of the episode's rewards.
        length: The number of steps.
        terminated: Whether the episode ended in a terminal state.
        info: The info of the last step.
        seed: The scenario's seed for `reset`.
        options: The scenario's options for `reset`.
        last: The last value that each key of the infos had, from the reset on.
        played: Whether an action was used. It is false for an agent that never took part.
        observations: With `record`, a batch of `length` + 1, from the reset's to the final one.
        actions: With `record`, a batch of `length`. If a step failed, its action follows those.
        rewards: With `record`, an array of `length`.
        valid: With `record`, an array of `length` that is false where an agent was absent.
        error: With on_error="record", what the env failed with. All else is then as far as it got.
    """

    total_reward: Any
    length: int
    terminated: bool
    info: Any
    seed: int | None = None
    options: dict[str, Any] | None = None
    last: Any = None
    observations: Any = field(default=None, repr=False)
    actions: Any = field(default=None, repr=False)
    rewards: Any = field(default=None, repr=False)
    valid: Any = field(default=None, repr=False)
    error: BaseException | None = None
    played: Any = True


class RowLog:
    """The infos of one row in one episode, and with `records` its observations, actions and rewards."""

    def __init__(self, layout: Layout, action_layout: Layout, records: bool, takes_turns: bool) -> None:
        self.info: dict[Any, Any] = {}
        self.last: dict[Any, Any] = {}
        self.played = False
        self._layout = layout
        self._action_layout = action_layout
        self._records = records
        self._takes_turns = takes_turns
        self._observations: list[Any] = []  # Batches of one row.
        self._actions: list[list[Any]] = []
        self._rewards: list[Any] = []
        self._valid: list[bool] = []

    def add_result(self, batch: Batch, position: int, is_step: bool) -> None:
        if self._takes_turns:
            has_ended = batch.terminated[position] or batch.truncated[position]
            if batch.events[position] & events.IDLE and not has_ended:
                return
            is_step = is_step and not batch.events[position] & events.VOID
        self.info = info_of_row(batch.infos, position) if batch.infos else {}
        self.last.update(self.info)
        if is_step and not batch.events[position] & events.VOID:
            self.played = True
        if self._records:
            self._observations.append(
                copy.deepcopy(take(self._layout, batch.observations, np.array([position])))
            )
            if is_step:
                self._rewards.append(batch.rewards[position])
                self._valid.append(not batch.events[position] & events.VOID)

    def add_action(self, batch: Batch, leaves: list[Any], position: int) -> None:
        is_waiting = self._takes_turns and batch.events[position] & events.IDLE
        if self._records and not is_waiting:
            self._actions.append([copy.deepcopy(leaf[position]) for leaf in leaves])

    def recorded(self) -> dict[str, Any]:
        """The fields of an `Episode` that `record` adds."""
        if not self._records:
            return {}
        actions: list[Any] = []
        for position, leaf in enumerate(self._action_layout.leaves):
            values = [step[position] for step in self._actions]
            if not isinstance(leaf, ArrayLeaf):
                actions.append(tuple(values))
            else:
                actions.append(np.array(values) if values else np.zeros((0, *leaf.shape), leaf.dtype))
        if self._observations:
            observations = join(self._layout, self._observations)
        else:
            observations = stack(self._layout, [])
        return {
            "observations": observations,
            "actions": self._action_layout.build(actions),
            "rewards": np.array(self._rewards),
            "valid": np.array(self._valid, np.bool_),
        }


def info_of_row(infos: dict[Any, Any], row: int) -> dict[Any, Any]:
    """One row's info, from infos in Gymnasium's layout."""
    return {
        key: info_of_row(values, row) if isinstance(values, dict) else values[row]
        for key, values in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][row]
    }
