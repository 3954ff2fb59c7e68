"""Asking a policy for the actions of a batch, and checking its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from vecrt.acting.policy import AnyPolicy, Context, Decision, Policy
from vecrt.acting.recording import Recording
from vecrt.acting.state import Carried, States
from vecrt.batching import arrays, events
from vecrt.batching.actions import checked_leaves
from vecrt.batching.batch import Batch
from vecrt.batching.concatenation import take
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, Leaf
from vecrt.batching.masks import MaskReader

if TYPE_CHECKING:
    from vecrt.tensors.device import Device

_NO_EXTRAS: Mapping[str, Any] = {}


@dataclass(slots=True)
class Choice:
    """A policy's answer, checked. `leaves` has each leaf of `actions`, as an array or a sequence."""

    actions: Any
    leaves: list[Any]
    extras: Mapping[str, Any] | None  # None if it was no agent's turn, so that the policy was not asked.


class Actor:
    """A policy, with the states and the masks of its rows.

    Rows count from 0 here. In the vector env they start at `first_row`. With `takes_turns` the policy gets
    only the rows whose turn it is.
    """

    def __init__(
        self,
        policy: AnyPolicy,
        layout: Layout,
        action_layout: Layout,
        carried: Carried,
        device: "Device | None" = None,
        first_row: int = 0,
        takes_turns: bool = False,
    ) -> None:
        self._policy = policy
        self._layout = layout
        self._action_layout = action_layout
        self._carried = carried
        self._device = device
        self._first_row = first_row
        self._takes_turns = takes_turns
        self._rows = np.arange(len(carried.stale))
        self.mask_reader = None
        if carried.mask_key is not None:
            self.mask_reader = MaskReader(
                carried.mask_key, layout.space, action_layout.space, carried.masks, carried.stale
            )
        self._states = self._states_at_turn = None
        initial = policy.initial_state() if isinstance(policy, Policy) else None
        if initial is not None:
            initial = device.tree(initial) if device else initial
            self._states = States(initial, carried.state, carried.stale)
            if takes_turns:
                self._states_at_turn = States(initial, carried.state_at_turn, carried.stale)
        self._before = self.carried()

    def carried(self) -> Carried:
        """A copy of what the next call needs in order to go on from here."""
        return replace(
            self._carried,
            stale=np.zeros(len(self._rows), np.bool_),
            state=_copy_of_values(self._states),
            masks=None if self.mask_reader is None else self.mask_reader.latest.copy(),
            state_at_turn=_copy_of_values(self._states_at_turn),
            open_turns=None,
        )

    def take_up(self, carried: Carried) -> None:
        """Go on from where another actor stood, in the same call."""
        if self._states:
            self._states.values = carried.state
        if self._states_at_turn:
            self._states_at_turn.values = carried.state_at_turn
        if self.mask_reader and carried.masks is not None:
            self.mask_reader.take_up(carried.masks)

    def first_state(self, recording: Recording) -> Any:
        """The state in which each row took the first action of a rollout."""
        if self._states is None:
            return None
        first_events = recording.columns["events",][0]
        state = self._before.state
        if not self._takes_turns:
            return self._states.restarted(state, events.starts(first_events))
        is_waiting = ~events.active(first_events)  # Such a row's first transition began at its last move.

        def choose(now: Any, at_turn: Any) -> Any:
            now = arrays.widened(now, at_turn)
            now[is_waiting] = arrays.widened(at_turn, now)[is_waiting]
            return now

        state = arrays.map_tree(choose, state, self._before.state_at_turn)
        return self._states.restarted(state, events.has(first_events, events.FRESH))

    def observations_for_policy(self, batch: Batch) -> Any:
        if self._device:
            return self._device.observations(self._layout, batch.observations)
        return batch.observations

    def decide(self, batch: Batch, masks: np.ndarray | None, wanted: np.ndarray | None) -> Choice:
        """`wanted` marks the rows whose actions are of use, if not all are."""
        if self._states and batch.agent_flags:  # An agent that is absent at a reset has no start yet.
            self._states.restart(self._rows[batch.rows][events.has(batch.events, events.RESET)])
        if self._takes_turns:
            return self._decide_for_movers(batch, masks, wanted)
        return self._decide_for_all(batch, masks, wanted)

    def _decide_for_movers(self, batch: Batch, masks: np.ndarray | None, wanted: np.ndarray | None) -> Choice:
        """Ask the policy about the rows whose turn it is. The other rows get zeros."""
        is_moving = events.active(batch.events)
        movers = np.flatnonzero(is_moving if wanted is None else is_moving & wanted)
        layout, size = self._action_layout, len(batch.events)
        if not len(movers):
            leaves = [
                np.zeros((size, *leaf.shape), leaf.dtype) if isinstance(leaf, ArrayLeaf) else [None] * size
                for leaf in layout.leaves
            ]
            return Choice(layout.build(leaves), leaves, extras=None)
        movers_masks = None if masks is None else masks[movers]
        choice = self._decide_for_all(self._part_of(batch, movers), movers_masks, wanted=None)
        leaves = [
            _spread(np.asarray(part) if isinstance(leaf, ArrayLeaf) else list(part), movers, size)
            for leaf, part in zip(layout.leaves, choice.leaves)
        ]
        extras = {name: _spread(values, movers, size) for name, values in (choice.extras or {}).items()}
        return Choice(layout.build(leaves), leaves, extras)

    def _part_of(self, batch: Batch, positions: np.ndarray) -> Batch:
        """The rows at `positions`. Only the fields that a decision needs are cut down to them."""
        return replace(
            batch,
            rows=self._rows[batch.rows][positions],
            observations=take(self._layout, batch.observations, positions),
            events=batch.events[positions],
        )

    def _decide_for_all(self, batch: Batch, masks: np.ndarray | None, wanted: np.ndarray | None) -> Choice:
        observations = self.observations_for_policy(batch)
        if isinstance(self._policy, Policy):
            answer = self._ask_with_context(self._policy, observations, batch, masks, wanted)
        else:
            answer = self._policy(observations)
        count = len(batch.events)
        if not isinstance(answer, Decision):
            return self._checked(answer, _NO_EXTRAS, count)
        if answer.state is not None and self._states is None:
            raise ValueError(
                "the policy returned a state, so it must be a vecrt.Policy with an `initial_state`"
            )
        return self._checked(answer.actions, _checked_extras(answer.extras, count), count)

    def _ask_with_context(
        self,
        policy: Policy,
        observations: Any,
        batch: Batch,
        masks: np.ndarray | None,
        wanted: np.ndarray | None,
    ) -> Any:
        rows = self._rows[batch.rows]
        starts = events.starts(batch.events)
        active = events.active(batch.events)
        if wanted is not None:
            active &= wanted
        state = self._states.read(batch.rows, starts) if self._states else None
        if self._states_at_turn:
            self._states_at_turn.write(rows, state, active)
        context = Context(rows + self._first_row, starts, active.copy(), state, masks)
        if self._device:
            context.rows, context.starts, context.active, context.masks = self._device.tree(
                (context.rows, starts, context.active, masks)
            )
        answer = policy.act(observations, context)
        if self._states:
            if not isinstance(answer, Decision) or answer.state is None:
                raise ValueError(
                    "the policy has an `initial_state`, so it must return Decision(actions, state=...)"
                )
            self._states.write(rows, answer.state, active)
        return answer

    def _checked(self, actions: Any, extras: Mapping[str, Any], count: int) -> Choice:
        layout = self._action_layout
        if type(actions) is np.ndarray and not layout.is_nested and actions.shape[:1] == (count,):
            if actions.dtype.kind in "biuf":
                return Choice(actions, [actions], extras)
        try:
            leaves = checked_leaves(layout, actions, count)
            for leaf, part in zip(layout.leaves, leaves):
                if isinstance(part, list | tuple):
                    _check_items(leaf, part)
        except (KeyError, TypeError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(
                f"the policy returned no batch of actions: {error.args[0]}. To return more than the actions, "
                "such as log-probs, return vecrt.Decision(actions, extras={...})"
            ) from None
        return Choice(layout.build(leaves), leaves, extras)


def _copy_of_values(states: States | None) -> Any:
    return None if states is None else arrays.map_tree(arrays.copy_of, states.values)


def _spread(values: Any, positions: np.ndarray, size: int) -> Any:
    """A list, an array or a tensor of `size` rows, which has `values` at `positions`."""
    if isinstance(values, list):
        given = dict(zip(positions.tolist(), values))
        return [given.get(position) for position in range(size)]
    shape = (size, *values.shape[1:])
    spread = values.new_zeros(shape) if arrays.is_tensor(values) else np.zeros(shape, values.dtype)
    spread[positions] = values
    return spread


def _check_items(leaf: Leaf, items: list[Any] | tuple[Any, ...]) -> None:
    """Check each item's form: with two rows, a pair such as (actions, log-probs) has the right length."""
    for item in items:
        if isinstance(leaf, ArrayLeaf):
            shape = np.shape(item)
            is_one_number = shape in ((), (1,)) and leaf.shape in ((), (1,))
            is_wrong = shape != leaf.shape and not is_one_number
        else:
            is_wrong = isinstance(leaf.space, spaces.Text) and not _is_text(item)
        if is_wrong:
            raise ValueError(f"{leaf.name}: expected one sample of {leaf.space} a row, got {item!r:.80}")


def _is_text(item: Any) -> bool:
    """A string, a chat message or a list of messages."""
    if isinstance(item, list):
        return all(isinstance(message, Mapping) for message in item)
    return isinstance(item, str | Mapping)


def _checked_extras(extras: Any, count: int) -> Mapping[str, Any]:
    if extras is None:
        return _NO_EXTRAS
    if not isinstance(extras, Mapping):
        raise TypeError(f"the policy's extras must be a dict of arrays, got {extras!r:.80}")
    checked = {}
    for name, values in extras.items():
        checked[name] = array = values.detach() if arrays.is_tensor(values) else arrays.to_numpy(values)
        if tuple(array.shape[:1]) != (count,):
            raise ValueError(
                f"the policy's extras[{name!r}] must be an array with one entry for each of {count} rows, "
                f"got {values!r:.80}"
            )
    return checked
