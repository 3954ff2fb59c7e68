"""One part of the observations in a replay buffer, with each frame kept once.

A frame's number counts all frames that were ever added. Its place in the ring is the number modulo the size.
"""

import json
from typing import Any

import numpy as np

from vecrt.batching.graphs import GraphBatch
from vecrt.batching.leaves import Leaf
from vecrt.batching.ragged import codec_for
from vecrt.learning.storage import Storage

_COPIED_AT_ONCE = 4096


class Frames:
    """A ring of arrays in `storage`. An observation is `depth` frames along its `axis`, or just one.

    Attributes:
        head: The number of the next frame.
    """

    def __init__(
        self, storage: Storage, shape: tuple[int, ...], dtype: Any, axis: int | None, depth: int
    ) -> None:
        self.head = self.size = 0
        self.axis = axis
        self.depth = depth
        self._storage = storage
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._frame_shape = self._split(np.empty((0, *shape), dtype)).shape[2:]
        self._ring: Any = None

    @classmethod
    def for_samples(cls, storage: Storage, before: np.ndarray, after: np.ndarray) -> "Frames":
        """In a stack, the observation `after` a step has all but the oldest frame of the one `before`."""
        shape = before.shape[1:]
        end_axes = (0, len(shape) - 1) if len(shape) > 1 else ()
        for axis in end_axes:
            for width in (1, 3):  # Channels-last stacks of colour images move by three.
                if shape[axis] % width:
                    continue
                depth = shape[axis] // width
                frames = cls(storage, shape, before.dtype, axis, depth)
                if 2 <= depth <= 32 and frames.are_shifted(before, after).all():
                    return frames
        return cls(storage, shape, before.dtype, None, 1)

    @property
    def frame_bytes(self) -> int:
        return int(np.prod(self._frame_shape)) * self._dtype.itemsize

    def _split(self, batch: np.ndarray) -> np.ndarray:
        """A view of (rows, depth, ...)."""
        if self.axis is None:
            return batch[:, None]
        front = batch.shape[: self.axis + 1]
        back = batch.shape[self.axis + 2 :]
        parts = batch.reshape(*front, self.depth, self._shape[self.axis] // self.depth, *back)
        return np.moveaxis(parts, self.axis + 1, 1)

    def are_shifted(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        is_equal = self._split(before)[:, 1:] == self._split(after)[:, :-1]
        return is_equal.all(tuple(range(1, is_equal.ndim)))

    def resize(self, size: int) -> None:
        ring = self._storage.empty((size, *self._frame_shape), self._dtype)
        for start in range(max(0, self.head - self.size), self.head, _COPIED_AT_ONCE):
            numbers = np.arange(start, min(start + _COPIED_AT_ONCE, self.head))
            ring[self._storage.put(numbers % size)] = self._ring[self._storage.put(numbers % self.size)]
        self._ring = ring
        self.size = size

    def append(self, batch: Any, rows: np.ndarray, layers: np.ndarray) -> None:
        """Add, for each of `rows`, the frame that has the position `layers` in its stack."""
        places = (self.head + np.arange(len(rows))) % self.size
        self._ring[self._storage.put(places)] = self._storage.put(self._split(batch)[rows, layers])
        self.head += len(rows)

    def gather(self, numbers: np.ndarray) -> Any:
        """The observations whose frames have `numbers`, which is (rows, depth)."""
        frames = self._ring[self._storage.put(numbers % self.size)]
        if self.axis:
            frames = self._storage.module.moveaxis(frames, 1, self.axis + 1)
        return frames.reshape(len(numbers), *self._shape)

    def get_state(self) -> dict[str, np.ndarray]:
        form = [-1 if self.axis is None else self.axis, self.depth, self.head, self.size, *self._shape]
        return {"form": np.array(form), "ring": self._storage.get(self._ring[: min(self.head, self.size)])}

    @classmethod
    def from_state(cls, storage: Storage, state: dict[str, np.ndarray]) -> "Frames":
        axis, depth, head, size, *shape = state["form"].tolist()
        ring = state["ring"]
        frames = cls(storage, tuple(shape), ring.dtype, None if axis < 0 else axis, depth)
        if len(ring) == size:
            frames._ring = storage.put(ring)
            frames.size = size
        else:
            frames.resize(size)
            frames._ring[: len(ring)] = storage.put(ring)
        frames.head = head
        return frames


class RaggedFrames:
    """Like `Frames`, for a leaf that has no fixed size. Its values stay on the host."""

    axis = None
    depth = 1
    frame_bytes = 8

    def __init__(self, leaf: Leaf) -> None:
        self.head = self.size = 0
        self._leaf = leaf
        self._values: list[Any] = []

    def resize(self, size: int) -> None:
        values = [None] * size
        for number in range(max(0, self.head - self.size), self.head):
            values[number % size] = self._values[number % self.size]
        self._values = values
        self.size = size

    def append(self, batch: Any, rows: np.ndarray, layers: np.ndarray) -> None:
        samples = list(batch) if isinstance(batch, GraphBatch) else batch
        for row in rows.tolist():
            self._values[self.head % self.size] = samples[row]
            self.head += 1

    def gather(self, numbers: np.ndarray) -> Any:
        values = [self._values[place] for place in (numbers.ravel() % self.size).tolist()]
        return codec_for(self._leaf, packed=True).batch(values)

    def get_state(self) -> dict[str, np.ndarray]:
        kept = {place: value for place, value in enumerate(self._values) if value is not None}
        text = json.dumps(self._leaf.space.to_jsonable(list(kept.values())))
        places = np.array(list(kept), np.int64)
        return {
            "form": np.array([self.head, self.size]),
            "places": places,
            "json": np.frombuffer(text.encode(), np.uint8),
        }

    @classmethod
    def from_state(cls, leaf: Leaf, state: dict[str, np.ndarray]) -> "RaggedFrames":
        frames = cls(leaf)
        head, size = state["form"].tolist()
        frames.resize(size)
        places = state["places"].tolist()
        values = leaf.space.from_jsonable(json.loads(state["json"].tobytes()))
        for place, value in zip(places, values):
            frames._values[place] = value
        frames.head = head
        return frames
