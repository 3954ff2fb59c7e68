"""What a policy's rows keep from one step to the next, and from one call to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecrt.acting.policy import AnyPolicy
from vecrt.batching import arrays
from vecrt.batching.arrays import map_tree
from vecrt.batching.batch import RowIndex


@dataclass
class Carried:
    """What one call that runs a policy leaves to the next.

    Attributes:
        stale: For each row, whether it has moved without the policy, so that it has to start anew.
        owner: The name of the class whose policies share `state`.
        masks: The latest legal actions that the infos have given under `mask_key`.
        state_at_turn: In a turn-based game, the state in which each row made its last move.
        open_turns: The moves whose transitions are not over. `turns.py` keeps them, in the caller alone.
    """

    stale: np.ndarray
    owner: str = ""
    state: Any = None
    mask_key: str | None = None
    masks: np.ndarray | None = None
    state_at_turn: Any = None
    open_turns: Any = None

    @classmethod
    def nothing(cls, size: int) -> "Carried":
        return cls(stale=np.ones(size, np.bool_))

    def for_call(self, policy: AnyPolicy, mask_key: str | None) -> "Carried":
        """What of this is of use to a call with these arguments."""
        owner = f"{type(policy).__module__}.{type(policy).__qualname__}"
        kept = Carried(self.stale, owner, mask_key=mask_key)
        if owner == self.owner:
            kept.state, kept.state_at_turn = self.state, self.state_at_turn
        if mask_key == self.mask_key:
            kept.masks = self.masks
        if owner == self.owner and mask_key == self.mask_key:
            kept.open_turns = self.open_turns
        return kept

    def part(self, rows: slice) -> "Carried":
        state, at_turn = map_tree(lambda array: arrays.copy_of(array[rows]), (self.state, self.state_at_turn))
        masks = None if self.masks is None else self.masks[rows]
        return Carried(
            stale=self.stale[rows],
            owner=self.owner,
            state=state,
            mask_key=self.mask_key,
            masks=masks,
            state_at_turn=at_turn,
        )

    @staticmethod
    def join(parts: Sequence["Carried"]) -> "Carried":
        return Carried(
            stale=np.concatenate([part.stale for part in parts]),
            owner=parts[0].owner,
            state=map_tree(arrays.concatenated, *[part.state for part in parts]),
            mask_key=parts[0].mask_key,
            masks=map_tree(arrays.concatenated, *[part.masks for part in parts]),
            state_at_turn=map_tree(arrays.concatenated, *[part.state_at_turn for part in parts]),
        )


class States:
    """A policy's state for every row. `values` is nested as `initial` is, with a first axis for the rows."""

    def __init__(self, initial: Any, earlier: Any, stale: np.ndarray) -> None:
        """Go on from the `earlier` values if they fit `initial`. Rows that are `stale` start anew."""
        self._initial = map_tree(_checked_initial, initial)
        self._size = size = len(stale)
        if self._fits(earlier):
            values = map_tree(arrays.converted_like, earlier, self._initial)
            self.values = self.restarted(map_tree(arrays.copy_of, values), stale)
        else:
            self.values = map_tree(lambda array: array[None][np.zeros(size, np.intp)], self._initial)

    def _fits(self, state: Any) -> bool:
        if state is None:
            return False
        try:
            shapes = map_tree(lambda _, array: str(tuple(array.shape[1:])), self._initial, state)
        except (AttributeError, ValueError):
            return False
        return shapes == map_tree(lambda array: str(tuple(array.shape)), self._initial)

    def restarted(self, values: Any, rows: np.ndarray) -> Any:
        """Put the initial state into `values` where the mask `rows` is true, and return the result."""

        def restart(array: Any, initial: Any) -> Any:
            array = arrays.widened(array, initial)
            array[rows] = arrays.widened(initial, array)
            return array

        return map_tree(restart, values, self._initial) if rows.any() else values

    def restart(self, rows: np.ndarray) -> None:
        chosen = np.zeros(self._size, np.bool_)
        chosen[rows] = True
        self.values = self.restarted(self.values, chosen)

    def read(self, rows: RowIndex, starts: np.ndarray) -> Any:
        """A copy of the states of `rows`, which the policy may edit."""
        return self.restarted(map_tree(lambda array: arrays.copy_of(array[rows]), self.values), starts)

    def write(self, rows: np.ndarray, state: Any, active: np.ndarray) -> None:
        """Keep the new `state` of those `rows` that are `active`."""
        is_all_active = active.all()

        def write_leaf(kept: Any, new: Any) -> Any:
            new = arrays.converted_like(new, kept)
            wanted = (len(rows), *kept.shape[1:])
            if tuple(new.shape) != wanted:
                raise ValueError(f"expected the shape {wanted}, got {tuple(new.shape)}")
            if new.dtype != kept.dtype:
                kept = arrays.widened(kept, new)
                new = arrays.widened(new, kept)
            if is_all_active:
                kept[rows] = new
            else:
                kept[rows[active]] = new[active]
            return kept

        try:
            self.values = map_tree(write_leaf, self.values, state)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the policy returned a state that does not have the form of its `initial_state()`, with a "
                f"first axis for the rows: {error}"
            ) from None


def _checked_initial(value: Any) -> Any:
    if arrays.is_tensor(value):
        return value.detach()
    array = arrays.to_numpy(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"the policy's `initial_state()` must be made of arrays of numbers, got {value!r:.80}"
        )
    return array
