"""A rollout of a turn-based game: from the envs' steps to each agent's transitions.

A move *opens* a transition, and the result that next shows its agent *closes* it. A transition that is still
open at the end of a rollout is carried into the next one.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vecrt.acting.rolling import RolloutSpec
from vecrt.acting.state import Carried
from vecrt.batching import events
from vecrt.batching.arrays import map_tree
from vecrt.batching.concatenation import join, join_leaf, take
from vecrt.batching.rollouts import Rollout


class OpenTurns(NamedTuple):
    """For each row its last move, which is of use only where `is_open`."""

    is_open: np.ndarray
    observations: Any
    masks: Any
    moves: dict[str, Any]  # The "actions", "starts" and "extras".


def from_turn_to_turn(
    spec: RolloutSpec, by_step: Rollout, found: np.ndarray, before: Carried
) -> tuple[Rollout, OpenTurns]:
    """`found` has the events of the times 0 to T."""
    steps, size = by_step.valid.shape
    columns = np.arange(size)
    observations, masks = by_step.observations, by_step.masks
    moves = {"actions": by_step.actions, "starts": by_step.starts, "extras": by_step.extras}
    moves = map_tree(lambda array: array.reshape(steps * size, *array.shape[2:]), moves)

    # The moves that were carried over follow the others, as if they had been made at the time T.
    was_open = np.zeros(size, np.bool_)
    carried_rows = columns
    earlier: OpenTurns | None = before.open_turns
    if earlier is not None and earlier.moves["extras"].keys() == by_step.extras.keys():
        was_open = earlier.is_open & ~before.stale
        carried_rows = columns + len(spec.layout.split(observations)[0])
        observations = join(spec.layout, [observations, earlier.observations])
        masks = None if masks is None else join_leaf([masks, earlier.masks])
        moves = map_tree(lambda own, carried: join_leaf([own, carried]), moves, earlier.moves)

    # For each step and row: the time of the row's last move, which is -1 if it came before this rollout.
    times = np.arange(steps)[:, None]
    move_times = np.maximum.accumulate(np.where(events.active(found[:steps]), times, -1))
    is_known = (move_times >= 0) | was_open
    own_places = np.maximum(move_times, 0) * size + columns
    is_carried = (move_times < 0) & was_open
    move_places = np.where(is_carried, steps * size + columns, own_places)
    move_rows = np.where(is_carried, carried_rows, own_places)

    # Each row's closing steps come first, in their order.
    closes = by_step.valid & is_known
    order = np.argsort(~closes, axis=0, kind="stable"), columns
    valid = closes[order]
    rows, next_rows = _observation_rows(move_rows[order], by_step.next_rows[order], valid)

    def only_valid(array: Any) -> Any:
        array[~valid] = 0
        return array

    def at_closings(array: Any) -> Any:
        return only_valid(array[order])

    rollout = dataclasses.replace(
        by_step,
        observations=take(spec.layout, observations, rows),
        masks=None if masks is None else masks[rows],
        next_rows=next_rows,
        rewards=at_closings(by_step.rewards),
        terminated=at_closings(by_step.terminated),
        truncated=at_closings(by_step.truncated),
        valid=valid,
        infos=map_tree(at_closings, by_step.infos),
        **map_tree(lambda array: only_valid(array[move_places[order]]), moves),
    )
    # A game that was lost in a restart has no last transition, so the one before it ends the episode.
    rollout.truncated[:-1] |= valid[1:] & rollout.starts[1:] & ~rollout.terminated[:-1]
    waits_in_mid_episode = found[steps] & events.LASTING == events.IDLE
    still_open = OpenTurns(
        is_open=waits_in_mid_episode & is_known[-1],
        observations=take(spec.layout, observations, move_rows[-1]),
        masks=None if masks is None else masks[move_rows[-1]],
        moves=map_tree(lambda array: array[move_places[-1]], moves),
    )
    return rollout, still_open


def _observation_rows(
    opening: np.ndarray, closing: np.ndarray, valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which observations the new rollout has, and its `next_rows`. The arguments are (T, N).

    An observation at which none of its transitions begins goes to the end, as a final one does.
    """
    steps, size = valid.shape
    standing = steps * size + np.arange(size)  # The observations at which the envs stopped.
    leads_on = np.zeros_like(valid)
    leads_on[:-1] = valid[1:] & (closing[:-1] == opening[1:])
    is_apart = valid & ~leads_on
    next_rows = np.arange(size, (steps + 1) * size).reshape(steps, size)
    next_rows[is_apart] = (steps + 1) * size + np.arange(np.count_nonzero(is_apart))
    beginnings = np.where(valid, opening, standing).ravel()
    rows = np.concatenate([beginnings, standing, closing[is_apart]])
    return rows, next_rows
