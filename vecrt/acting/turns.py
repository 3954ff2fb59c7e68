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


class _Moves(NamedTuple):
    """All moves that can open a transition: the rollout's own by step and row, then the carried ones."""

    observations: Any
    masks: Any
    values: dict[str, Any]  # Like `OpenTurns.moves`, each as one batch.
    was_open: np.ndarray  # For each row, whether it has a carried move.
    carried_rows: np.ndarray  # For each row, where that move's observation is in `observations`.


class _LastMoves(NamedTuple):
    """For each step and row, the row's latest move. Each array is (T, N)."""

    is_known: np.ndarray  # There is one.
    places: np.ndarray  # In `_Moves.values`.
    rows: np.ndarray  # In `_Moves.observations` and `_Moves.masks`.


def from_turn_to_turn(
    spec: RolloutSpec, by_step: Rollout, row_events: np.ndarray, before: Carried
) -> tuple[Rollout, OpenTurns]:
    """Return the closed transitions, and those that stay open. `row_events` has the times 0 to T."""
    steps = len(by_step.valid)
    moves = _gather_moves(spec, by_step, before)
    last = _find_last_moves(events.active(row_events[:steps]), moves)
    rollout = _closed_transitions(spec, by_step, moves, last)

    waits_in_mid_episode = (row_events[steps] & events.LASTING) == events.IDLE
    still_open = OpenTurns(
        is_open=waits_in_mid_episode & last.is_known[-1],
        observations=take(spec.layout, moves.observations, last.rows[-1]),
        masks=None if moves.masks is None else moves.masks[last.rows[-1]],
        moves=map_tree(lambda array: array[last.places[-1]], moves.values),
    )
    return rollout, still_open


def _gather_moves(spec: RolloutSpec, by_step: Rollout, before: Carried) -> _Moves:
    steps, size = by_step.valid.shape
    values = {"actions": by_step.actions, "starts": by_step.starts, "extras": by_step.extras}
    values = map_tree(lambda array: array.reshape(steps * size, *array.shape[2:]), values)

    earlier: OpenTurns | None = before.open_turns
    # Moves with other extras cannot join this rollout's.
    if earlier is None or earlier.moves["extras"].keys() != by_step.extras.keys():
        return _Moves(
            observations=by_step.observations,
            masks=by_step.masks,
            values=values,
            was_open=np.zeros(size, np.bool_),
            carried_rows=np.arange(size),
        )

    # The moves that were carried over follow the others, as if they had been made at the time T.
    first_leaf = spec.layout.split(by_step.observations)[0]
    return _Moves(
        observations=join(spec.layout, [by_step.observations, earlier.observations]),
        masks=None if by_step.masks is None else join_leaf([by_step.masks, earlier.masks]),
        values=map_tree(lambda own, carried: join_leaf([own, carried]), values, earlier.moves),
        was_open=earlier.is_open & ~before.stale,
        carried_rows=len(first_leaf) + np.arange(size),
    )


def _find_last_moves(is_moving: np.ndarray, moves: _Moves) -> _LastMoves:
    """`is_moving` is (T, N), and says which rows had their turn in each step."""
    steps, size = is_moving.shape
    columns = np.arange(size)
    times = np.arange(steps)[:, None]
    move_times = np.maximum.accumulate(np.where(is_moving, times, -1))  # -1 until the row's first move.
    has_moved = move_times >= 0
    is_carried = ~has_moved & moves.was_open
    own_places = np.maximum(move_times, 0) * size + columns
    carried_places = steps * size + columns
    return _LastMoves(
        is_known=has_moved | moves.was_open,
        places=np.where(is_carried, carried_places, own_places),
        rows=np.where(is_carried, moves.carried_rows, own_places),
    )


def _closed_transitions(spec: RolloutSpec, by_step: Rollout, moves: _Moves, last: _LastMoves) -> Rollout:
    """Pair each step that closes a transition with the move that opened it."""
    _, size = by_step.valid.shape
    closes = by_step.valid & last.is_known
    # An index into (T, N) arrays that puts each row's closing steps first, in their order.
    order = (np.argsort(~closes, axis=0, kind="stable"), np.arange(size))
    valid = closes[order]
    opening_places = last.places[order]
    rows, next_rows = _observation_rows(last.rows[order], by_step.next_rows[order], valid)

    def only_valid(array: Any) -> Any:
        array[~valid] = 0
        return array

    def at_openings(array: Any) -> Any:
        return only_valid(array[opening_places])

    def at_closings(array: Any) -> Any:
        return only_valid(array[order])

    openings = map_tree(at_openings, moves.values)
    rollout = dataclasses.replace(
        by_step,
        observations=take(spec.layout, moves.observations, rows),
        masks=None if moves.masks is None else moves.masks[rows],
        next_rows=next_rows,
        actions=openings["actions"],
        starts=openings["starts"],
        extras=openings["extras"],
        rewards=at_closings(by_step.rewards),
        terminated=at_closings(by_step.terminated),
        truncated=at_closings(by_step.truncated),
        valid=valid,
        infos=map_tree(at_closings, by_step.infos),
    )
    # A game that was lost in a restart has no last transition, so the one before it ends the episode.
    next_is_a_start = valid[1:] & rollout.starts[1:]
    rollout.truncated[:-1] |= next_is_a_start & ~rollout.terminated[:-1]
    return rollout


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
