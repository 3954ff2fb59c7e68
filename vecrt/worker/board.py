"""The fixed-size part of what the caller and the workers exchange: one row per env, in one buffer."""

import math
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecrt.batching.layout import Layout, align
from vecrt.batching.leaves import ARRAY_SPACES
from vecrt.batching.ragged import codec_for
from vecrt.system import linux as system

# Actions keep the dtype that the caller gave them, as under `SyncVectorEnv`. Orders name it by position.
ACTION_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]


@dataclass(frozen=True)
class Plan:
    """What a worker needs to know once the envs' spaces are settled."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    autoreset_mode: AutoresetMode
    packed: bool
    slots: int


class Board:
    """Rewards, flags, actions and several slots of observations, for the envs `envs`.

    Each step goes to another slot than the last, so the last good observations are never half
    overwritten. Pages that are never touched cost no memory.
    """

    def __init__(self, plan: Plan, envs: range) -> None:
        self.plan = plan
        self.envs = envs
        self.layout = Layout(plan.observation_space)
        self.codecs = [codec_for(leaf, plan.packed) for leaf in self.layout.ragged]
        plain = isinstance(plan.action_space, ARRAY_SPACES)
        self.action_shape = plan.action_space.shape if plain else None
        n = len(envs)
        self._action_bytes = 8 * math.prod(self.action_shape) if self.action_shape is not None else 0
        self._starts = np.cumsum(
            [0] + [align(n * size) for size in (8, 8, 1, 1, self._action_bytes)]
        ).tolist()
        self.slot_bytes = align(self.layout.offsets(n)[-1], mmap.ALLOCATIONGRANULARITY)
        self.nbytes = self.slot_start(plan.slots)

    def slot_start(self, slot: int) -> int:
        return align(self._starts[-1], mmap.ALLOCATIONGRANULARITY) + slot * self.slot_bytes

    def attach(self, buffer: mmap.mmap) -> "Board":
        """Lay the board over `buffer`, of `nbytes` bytes."""
        n = len(self.envs)
        self.buffer = buffer
        self.rewards, self.seconds, self.terminated, self.truncated = (
            np.ndarray(n, dtype, buffer, start) for dtype, start in zip(("f8", "f8", "?", "?"), self._starts)
        )
        self.action_bytes = np.ndarray((n, self._action_bytes), np.uint8, buffer, self._starts[4])
        self.slots = [self.layout.arrays(buffer, n, self.slot_start(slot)) for slot in range(self.plan.slots)]
        return self

    def free(self, slots: Iterable[int]) -> None:
        """Give back the memory of `slots` now: a loan, or any process forked since, keeps the file open."""
        for slot in slots:
            system.free_pages(self.buffer, self.slot_start(slot), self.slot_bytes)

    def actions(self, code: int) -> np.ndarray:
        """The actions, as the dtype `ACTION_DTYPES[code]`. An env's row has one place for every dtype."""
        assert self.action_shape is not None
        values = self.action_bytes.view(ACTION_DTYPES[code])[:, : math.prod(self.action_shape)]
        return values.reshape(len(self.envs), *self.action_shape)

    def rows(self, envs: range) -> slice:
        return slice(envs.start - self.envs.start, envs.stop - self.envs.start)
