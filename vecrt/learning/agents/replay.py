"""A replay buffer: a ring of single steps, whose observations lie in rings of frames.

The frames are in the networks' storage. All else is small, and stays on the host, so a draw reads nothing
back from a device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.learning.agents.frames import Frames, RaggedFrames
from vecrt.learning.storage import Storage

_SPARE = 1.05  # An episode has one observation more than it has steps.
_MASKS = "masks"  # The other parts are named by their position among the leaves.
_BEFORE, _AFTER = 0, 1  # A step's two observations, as the second axis of a column of frame numbers.


class Transitions(NamedTuple):
    """A rollout of T steps by N rows, with the fields of a `Rollout`.

    Attributes:
        discounts: The factor on the value of each next observation.
        goes_on: True where the step is valid, and the row's next step belongs to the same episode.
        stream: Identifies the envs that played the rollout.
        number: Counts the stream's rollouts, so that a return can reach from one into the next.
    """

    observations: Any
    masks: np.ndarray | None
    valid: np.ndarray
    starts: np.ndarray
    next_rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    goes_on: np.ndarray
    stream: int
    number: int


class Draw(NamedTuple):
    """Transitions in the storage's arrays. The value of `next_observations` counts `discounts` times."""

    observations: Any
    actions: Any
    rewards: Any
    discounts: Any
    next_observations: Any
    next_masks: Any


class _Tail(NamedTuple):
    """Where a stream's last rollout ended.

    For each row: its last step or -1, and the frames that it led to.
    """

    number: int
    steps: np.ndarray
    frames: dict[str, np.ndarray]


class _Numbering:
    """Gives numbers to the frames of a rollout's observations, and notes which ones the ring must take.

    A layer is a frame's position in its stack.

    Attributes:
        by_row: The frame numbers, (observations, depth). A frame that has none yet is -1.
        count: How many frames are new.
        new_rows, new_layers: Where the new frames lie in the observations, in the order of their numbers.
    """

    def __init__(self, by_row: np.ndarray, first_number: int) -> None:
        self.by_row = by_row
        self.count = 0
        self.new_rows: list[np.ndarray] = []
        self.new_layers: list[np.ndarray] = []
        self._first_number = first_number

    def add(self, rows: np.ndarray, first_layer: int = 0) -> None:
        """Give new numbers to the frames of these observations, from `first_layer` on."""
        depth = self.by_row.shape[1]
        layers = np.arange(first_layer, depth)
        total = len(rows) * len(layers)
        numbers = self._first_number + self.count + np.arange(total)
        self.by_row[rows, first_layer:] = numbers.reshape(len(rows), len(layers))
        self.new_rows.append(rows.repeat(len(layers)))
        self.new_layers.append(np.tile(layers, len(rows)))
        self.count += total

    def add_missing(self, rows: np.ndarray) -> None:
        """`add` those of the observations that have no numbers yet."""
        is_missing = self.by_row[rows, 0] < 0
        self.add(rows[is_missing])

    def add_stacks(self, frames: Frames, part: np.ndarray, rollout: Transitions) -> None:
        """Number stacks in the order of time, since each may share frames with the one before it."""
        rows_per_step = rollout.valid.shape[1]
        for time, is_valid in enumerate(rollout.valid):
            before = time * rows_per_step + np.flatnonzero(is_valid)
            after = rollout.next_rows[time, is_valid]
            self.add_missing(before)
            # A shifted stack shares all but its newest frame with the one before.
            is_shifted = frames.are_shifted(part[before], part[after])
            shifted = after[is_shifted]
            self.by_row[shifted, :-1] = self.by_row[before[is_shifted], 1:]
            self.add(shifted, first_layer=frames.depth - 1)
            self.add(after[~is_shifted])


class Replay:
    """The latest `capacity` steps. `used` has the positions of the leaves that the networks read.

    Its memory is taken with the first rollout, which shows whether the observations are stacks of frames. A
    ring of frames grows only if episodes are shorter than 20 steps, or a stack stops being one.
    """

    def __init__(self, layout: Layout, capacity: int, storage: Storage, used: Sequence[int]) -> None:
        self._layout = layout
        self._capacity = capacity
        self._storage = storage
        self._used = used
        self.added = 0  # A step's number counts all that were ever added.
        self._columns: dict[str, np.ndarray] = {}
        self._frames: dict[str, Any] = {}
        self._oldest: dict[str, int] = {}  # For each part, no step needs a frame before this.
        self.tails: dict[int, _Tail] = {}

    def __len__(self) -> int:
        return min(self.added, self._capacity)

    @property
    def nbytes(self) -> int:
        frames = sum(each.size * each.frame_bytes for each in self._frames.values())
        return frames + sum(column.nbytes for column in self._columns.values())

    def _parts(self, rollout: Transitions) -> dict[str, Any]:
        leaves = self._layout.split(rollout.observations)
        parts = {str(position): leaves[position] for position in self._used}
        return parts if rollout.masks is None else parts | {_MASKS: rollout.masks}

    def _allocate(self, rollout: Transitions) -> None:
        rows = np.flatnonzero(rollout.valid)[:256]
        next_rows = rollout.next_rows[rollout.valid][:256]
        frames: dict[str, Any] = {}
        for name, part in self._parts(rollout).items():
            if name == _MASKS or isinstance(self._layout.leaves[int(name)], ArrayLeaf):
                frames[name] = Frames.for_samples(self._storage, part[rows], part[next_rows])
            else:
                frames[name] = RaggedFrames(self._layout.leaves[int(name)])
        size = math.ceil(_SPARE * self._capacity)
        self._check_fits(size * sum(each.frame_bytes for each in frames.values()))
        self._frames = frames
        self._oldest = dict.fromkeys(frames, 0)
        self._columns = {
            "actions": np.zeros((self._capacity, *rollout.actions.shape[2:]), rollout.actions.dtype),
            "rewards": np.zeros(self._capacity, np.float32),
            "discounts": np.zeros(self._capacity, np.float32),
            "following": np.zeros(self._capacity, np.int64),  # The number of the episode's next step, or -1.
        }
        for name, each in frames.items():
            each.resize(size)
            self._columns[f"frames.{name}"] = np.zeros((self._capacity, 2, each.depth), np.int64)

    def _check_fits(self, needed: int) -> None:
        if needed > (free := self._storage.free_bytes()):
            raise MemoryError(
                f"a replay buffer of {self._capacity:,} steps takes {needed / 2**30:.1f} GiB, and "
                f"{free / 2**30:.1f} GiB are free on the networks' device: lower `buffer_size`"
            )

    def add(self, rollout: Transitions) -> None:
        valid = rollout.valid
        tail = self.tails.pop(rollout.stream, None)
        if not valid.any():
            return
        if not self._columns:
            self._allocate(rollout)
        if tail is not None and tail.number + 1 != rollout.number:
            tail = None
        numbers = np.full(valid.shape, -1)
        numbers[valid] = self.added + np.arange(np.count_nonzero(valid))
        following = np.full(valid.shape, -1)
        following[:-1] = np.where(rollout.goes_on[:-1], numbers[1:], -1)
        new = {
            "actions": rollout.actions[valid],
            "rewards": rollout.rewards[valid],
            "discounts": rollout.discounts[valid],
            "following": following[valid],
        }
        last_frames = {}
        for name, part in self._parts(rollout).items():
            by_row = self._add_frames(name, part, rollout, tail)
            before = by_row[np.flatnonzero(valid)]
            after = by_row[rollout.next_rows[valid]]
            new[f"frames.{name}"] = np.stack([before, after], 1)
            last_frames[name] = by_row[rollout.next_rows[-1]]
        if tail is not None:
            is_linked = self._goes_on_from(tail, rollout)
            self._columns["following"][tail.steps[is_linked] % self._capacity] = numbers[0, is_linked]
        kept = slice(-self._capacity, None)
        for name, values in new.items():
            self._columns[name][numbers[valid][kept] % self._capacity] = values[kept]
        self.added += len(new["rewards"])
        last_steps = np.where(rollout.goes_on[-1], numbers[-1], -1)
        self.tails[rollout.stream] = _Tail(number=rollout.number, steps=last_steps, frames=last_frames)

    def _goes_on_from(self, tail: _Tail, rollout: Transitions) -> np.ndarray:
        """For each row: whether its first step follows one of `tail` that is still in the ring."""
        oldest_step = max(0, self.added - self._capacity)
        return (tail.steps >= oldest_step) & rollout.valid[0] & ~rollout.starts[0]

    def _add_frames(self, name: str, part: Any, rollout: Transitions, tail: _Tail | None) -> np.ndarray:
        """Add the frames that are new. Return each observation's frame numbers, (observations, depth)."""
        frames = self._frames[name]
        valid = rollout.valid
        num_observations = int(rollout.next_rows.max()) + 1
        by_row = np.full((num_observations, frames.depth), -1)
        if tail is not None:
            is_known = self._goes_on_from(tail, rollout)
            by_row[np.flatnonzero(is_known)] = tail.frames[name][is_known]
        first_needed = by_row[by_row >= 0].min(initial=frames.head)

        numbering = _Numbering(by_row, first_number=frames.head)
        if frames.depth == 1:
            used_rows = np.union1d(np.flatnonzero(valid), rollout.next_rows[valid])
            numbering.add_missing(used_rows)
        else:
            numbering.add_stacks(frames, part, rollout)
        self._make_room(name, numbering.count, first_needed, new_steps=int(valid.sum()))
        frames.append(part, np.concatenate(numbering.new_rows), np.concatenate(numbering.new_layers))
        return numbering.by_row

    def _make_room(self, name: str, new_frames: int, first_needed: int, new_steps: int) -> None:
        """Grow the ring if the new frames would overwrite one that a step still needs.

        `first_needed` is the oldest frame of the new steps.
        """
        frames = self._frames[name]
        new_head = frames.head + new_frames
        self._oldest[name] = min(self._oldest[name], first_needed)
        if new_head - self._oldest[name] <= frames.size:
            return
        # `_oldest` is only a lower bound. The true one takes a pass over all steps, so it is found only now.
        first_staying = max(0, self.added + new_steps - self._capacity)
        staying = np.arange(first_staying, self.added) % self._capacity
        first_frames = self._columns[f"frames.{name}"][staying, _BEFORE, 0]
        self._oldest[name] = int(first_frames.min(initial=first_needed))
        needed = new_head - self._oldest[name]
        if needed > frames.size:
            # Growing copies the ring, so take at once what a full buffer would need at this rate.
            steps = len(staying) + new_steps
            at_capacity = needed * max(1, self._capacity / steps)
            size = math.ceil(_SPARE * at_capacity)
            self._check_fits(size * frames.frame_bytes)
            frames.resize(size)

    def sample(self, count: int, return_steps: int, rng: np.random.Generator) -> Draw:
        """Draw uniformly, with replacement.

        Each transition sums `return_steps` rewards, or all up to its episode's end.
        """
        columns = self._columns
        put = self._storage.put
        first = last = rng.integers(len(self), size=count)
        rewards = columns["rewards"][first]
        discounts = columns["discounts"][first]
        for _ in range(return_steps - 1):
            following = columns["following"][last]
            goes_on = following >= 0
            last = np.where(goes_on, following % self._capacity, last)
            rewards = np.where(goes_on, rewards + discounts * columns["rewards"][last], rewards)
            discounts = np.where(goes_on, discounts * columns["discounts"][last], discounts)
        return Draw(
            observations=self._observations(first, _BEFORE),
            actions=put(columns["actions"][first]),
            rewards=put(rewards),
            discounts=put(discounts),
            next_observations=self._observations(last, _AFTER),
            next_masks=self._gather(_MASKS, last, _AFTER) if _MASKS in self._frames else None,
        )

    def _gather(self, name: str, places: np.ndarray, side: int) -> Any:
        return self._frames[name].gather(self._columns[f"frames.{name}"][places, side])

    def _observations(self, places: np.ndarray, side: int) -> Any:
        positions = range(len(self._layout.leaves))
        return self._layout.build(
            [self._gather(str(at), places, side) if at in self._used else None for at in positions]
        )

    def get_state(self) -> dict[str, np.ndarray]:
        """Plain arrays, which are views of its own where they can be."""
        state = {f"steps/{name}": column[: len(self)] for name, column in self._columns.items()}
        for name, frames in self._frames.items():
            state |= {f"{name}/{key}": array for key, array in frames.get_state().items()}
        return state | {"counts": np.array([self.added, self._capacity])}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        added, capacity = state["counts"].tolist()
        if capacity != self._capacity:
            raise ValueError(f"it has room for {capacity} steps, but `buffer_size` is {self._capacity}")
        sections: dict[str, dict[str, np.ndarray]] = {}
        for key in state.keys() - {"counts"}:
            section, _, name = key.partition("/")
            sections.setdefault(section, {})[name] = state[key]
        self.added = added
        self.tails = {}
        self._columns = {}
        self._frames = {}
        for name, values in sections.pop("steps", {}).items():
            self._columns[name] = np.zeros((capacity, *values.shape[1:]), values.dtype)
            self._columns[name][: len(values)] = values
        for name, own in sections.items():
            if "json" in own:
                self._frames[name] = RaggedFrames.from_state(self._layout.leaves[int(name)], own)
            else:
                self._frames[name] = Frames.from_state(self._storage, own)
        self._oldest = dict.fromkeys(self._frames, 0)
