"""The fixed-size part of what the caller and the workers exchange, in one buffer."""

import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching import columns
from vecrt.batching.layout import Layout
from vecrt.batching.ragged import codec_for
from vecrt.batching.records import SHARED_INFO
from vecrt.board.actions import ActionArea
from vecrt.board.plan import Plan

_CACHE_LINE = 64
_AGENT_COLUMNS = {"rows": ["alive"], "dict": ["alive", "agent terminated", "agent truncated"]}


class Rows(NamedTuple):
    """A copy of some rows of one slot: an array for each column, and a list for each ragged leaf."""

    columns: dict[Any, np.ndarray]
    ragged: list[list[Any]]

    def part(self, rows: slice) -> "Rows":
        parts = {name: column[rows] for name, column in self.columns.items()}
        return Rows(parts, [values[rows] for values in self.ragged])


class _Form(NamedTuple):
    """Of one row of a column."""

    dtype: Any
    shape: tuple[int, ...] = ()

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


class Board:
    """Each env's task and action, and several slots of results.

    An env's step goes to another slot than its last, so its last good results are never half overwritten.
    Pages that are never touched cost no memory.

    Attributes:
        tasks, slots, previous: For each env: what to do, the slot to write, and the slot written before.
        columns: Arrays of shape (slots, rows, ...), by name; the observation's array leaves by number.
            "ended" is true while a row waits for a reset. `batching/events.py` explains "events".
        reward_form: One cell, for envs with a `reward_space`. `reading.py` explains it.
        infos: A column of flat numeric infos, which the compiled core writes. `info_sizes` is 0 for none.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.layout = Layout(plan.observation_space)
        self.action_layout = Layout(plan.action_space, "actions")
        self.codecs = [codec_for(leaf, plan.packed) for leaf in self.layout.ragged]
        self.actions = ActionArea(self.action_layout, plan.edges)
        self.size = plan.edges[-1]
        self.is_plain = plan.kind == "single" and plan.reward_space is None  # The core can step such envs.
        self.extra_columns = ["scalar"] if plan.reward_space else _AGENT_COLUMNS.get(plan.kind, [])
        self._first_rows = np.array(plan.edges[:-1])
        self._sizes = np.diff(plan.edges)

        self._forms = self._column_forms()
        column_bytes = [self.size * form.row_bytes for form in self._forms.values()]
        *offsets, end = _starts(column_bytes)
        self.offsets = dict(zip(self._forms, offsets))
        self.slot_bytes = _align(end, mmap.ALLOCATIONGRANULARITY)

        # Before the slots come each env's seconds, its three cells with `reward_form`, and the actions.
        envs = len(self._sizes)
        self._head = _starts([8 * envs, 3 * envs + 1, *self.actions.sizes])
        self.nbytes = self.slot_start(plan.slots)

    def _column_forms(self) -> dict[Any, _Form]:
        plan = self.plan
        per_agent = (len(plan.agents),) if plan.kind == "dict" else ()
        forms: dict[Any, _Form] = {
            "rewards": _Form(np.float64, plan.reward_space.shape if plan.reward_space else per_agent),
            "terminated": _Form(np.bool_),
            "truncated": _Form(np.bool_),
            "ended": _Form(np.bool_),
            "events": _Form(np.uint8),
        }
        for name in self.extra_columns:
            forms[name] = _Form(np.bool_, per_agent)
        for number, leaf in enumerate(self.layout.fixed):
            forms[number] = _Form(leaf.dtype, leaf.shape)
        forms["infos"] = _Form(np.uint8, (SHARED_INFO.itemsize if self.is_plain else 0,))
        return forms

    def slot_start(self, slot: int) -> int:
        return _align(self._head[-1], mmap.ALLOCATIONGRANULARITY) + slot * self.slot_bytes

    def attach(self, buffer: np.ndarray) -> "Board":
        """Lay the board over `nbytes` bytes."""
        envs = len(self._sizes)
        seconds_start, cells_start, *action_starts = self._head
        cells_end = cells_start + 3 * envs
        self.buffer = buffer
        self.seconds = np.ndarray(envs, np.float64, buffer, seconds_start)
        self.tasks, self.slots, self.previous = np.ndarray((3, envs), np.uint8, buffer, cells_start)
        self.cells = buffer.data[cells_start:cells_end]  # The three together.
        self.reward_form = np.ndarray(1, np.uint8, buffer, cells_end)
        self.actions.attach(buffer, action_starts)
        self.columns = {name: self._column(name) for name in self._forms}
        self.infos = self.columns.pop("infos")
        self.shared_infos = self.infos.view(SHARED_INFO)[..., 0] if self.is_plain else self.infos
        self.info_sizes = self.shared_infos["size"] if self.is_plain else None
        self.leaves = [self.columns[number] for number in range(len(self.layout.fixed))]
        return self

    def _column(self, name: Any) -> np.ndarray:
        dtype, shape = self._forms[name]
        start = self.slot_start(0) + self.offsets[name]
        first_slot = np.ndarray((self.size, *shape), dtype, self.buffer, start)
        strides = self.slot_bytes, *first_slot.strides
        return np.ndarray((self.plan.slots, *first_slot.shape), dtype, self.buffer, start, strides)

    def rows(self, envs: range) -> slice:
        return slice(self.plan.edges[envs.start], self.plan.edges[envs.stop])

    def rows_of(self, envs: np.ndarray) -> np.ndarray:
        """The rows of these envs, in their order."""
        starts, sizes = self._first_rows[envs], self._sizes[envs]
        places = sizes.cumsum() - sizes
        return np.arange(sizes.sum()) + np.repeat(starts - places, sizes)

    def save(self, slot: int, rows: slice, ragged: list[list[Any]]) -> Rows:
        return Rows({name: column[slot, rows].copy() for name, column in self.columns.items()}, ragged)

    def open_reply(self, message: Any) -> tuple[list[Any], list[Any]]:
        """Return a piece of each ragged leaf, which may refer to `message`, and the records of infos."""
        found, records = columns.read_header(message)
        return [codec.decode(column, message) for codec, column in zip(self.codecs, found)], records


def _align(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where each of these parts starts, followed by the total size."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + _align(size, _CACHE_LINE))
    return starts
