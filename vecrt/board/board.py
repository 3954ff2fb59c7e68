"""The fixed-size part of what the caller and the workers exchange, in one buffer."""

import math
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecrt.batching import columns, pickling
from vecrt.batching.actions import checked_leaves
from vecrt.batching.compiled import core
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.padding import PaddingPlan
from vecrt.batching.ragged import codec_for
from vecrt.batching.records import SHARED_INFO

# Actions keep the dtype that the caller gave them, as under `SyncVectorEnv`. A row's code is its position
# here, or `SENT` for a value that travels in the order's message.
ACTION_DTYPES = tuple(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
SENT = 255
_CODES = {dtype: code for code, dtype in enumerate(ACTION_DTYPES)}
_CACHE_LINE = 64
_AGENT_COLUMNS = {"rows": ["alive"], "dict": ["alive", "agent terminated", "agent truncated"]}


@dataclass(frozen=True)
class Plan:
    """What a worker needs to know once the envs' spaces are settled. The spaces are those of one row."""

    kind: str  # As in `kinds`.
    edges: tuple[int, ...]  # Env i owns the rows from `edges[i]` to `edges[i + 1]`.
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    reward_space: spaces.Box | None
    agents: tuple[Any, ...]
    autoreset_mode: AutoresetMode
    packed: bool
    slots: int
    replaces: bool
    takes_turns: bool = False  # The rows are agents, of which one acts at a time.
    padding: PaddingPlan | None = None
    executor: str | None = None  # "threads" or "loop", if a worker's envs wait at the same time.
    most_at_once: int | None = None  # Then, how many of a worker's envs may step or reset at one time.

    @property
    def marks_autoreset(self) -> bool:
        """Then the flags alone do not tell that an env was reset, since agents also end in mid-episode."""
        return self.kind == "rows" and self.autoreset_mode is AutoresetMode.SAME_STEP


class Rows(NamedTuple):
    """A copy of some rows of one slot: an array for each column, and a list for each ragged leaf."""

    columns: dict[Any, np.ndarray]
    ragged: list[list[Any]]

    def part(self, rows: slice) -> "Rows":
        return Rows({name: each[rows] for name, each in self.columns.items()}, [x[rows] for x in self.ragged])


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
        self.size = n = plan.edges[-1]
        self._first_rows, self._sizes = np.array(plan.edges[:-1]), np.diff(plan.edges)
        self.is_plain = plan.kind == "single" and plan.reward_space is None
        per_agent = (len(plan.agents),) if plan.kind == "dict" else ()
        reward_shape = plan.reward_space.shape if plan.reward_space else per_agent
        forms: dict[Any, tuple[Any, tuple[int, ...]]] = {"rewards": ("f8", reward_shape)}
        forms |= dict.fromkeys(["terminated", "truncated", "ended"], ("?", ()))
        forms["events"] = ("u1", ())
        self.extra_columns = ["scalar"] if plan.reward_space else _AGENT_COLUMNS.get(plan.kind, [])
        forms |= dict.fromkeys(self.extra_columns, ("?", per_agent))
        forms |= {number: (leaf.dtype, leaf.shape) for number, leaf in enumerate(self.layout.fixed)}
        self._forms = forms | {"infos": (np.uint8, (SHARED_INFO.itemsize * self.is_plain,))}
        sizes = [n * np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self._forms.values()]
        *offsets, end = _starts(sizes)
        self.offsets = dict(zip(self._forms, offsets))
        self.slot_bytes = _align(end, mmap.ALLOCATIONGRANULARITY)
        envs = len(plan.edges) - 1
        self._shapes = [
            leaf.shape if isinstance(leaf, ArrayLeaf) else None for leaf in self.action_layout.leaves
        ]
        self._widths = [0 if shape is None else 8 * math.prod(shape) for shape in self._shapes]
        self._head = _starts(
            [8 * envs, 3 * envs + 1, len(self._widths) * n, *[n * each for each in self._widths]]
        )
        self.nbytes = self.slot_start(plan.slots)

    def slot_start(self, slot: int) -> int:
        return _align(self._head[-1], mmap.ALLOCATIONGRANULARITY) + slot * self.slot_bytes

    def attach(self, buffer: np.ndarray) -> "Board":
        """Lay the board over `nbytes` bytes."""
        n, envs, head = self.size, len(self.plan.edges) - 1, self._head
        self.buffer = buffer
        self.seconds = np.ndarray(envs, np.float64, buffer, head[0])
        self.tasks, self.slots, self.previous = np.ndarray((3, envs), np.uint8, buffer, head[1])
        self.cells = buffer.data[head[1] : head[1] + 3 * envs]  # The three together.
        self.reward_form = np.ndarray(1, np.uint8, buffer, head[1] + 3 * envs)
        self.action_codes = list(np.ndarray((len(self._widths), n), np.uint8, buffer, head[2]))
        self.action_cells = [
            np.ndarray((n, x), np.uint8, buffer, at) for x, at in zip(self._widths, head[3:])
        ]
        self._places = [
            [] if shape is None else [_as_actions(cells, dtype, shape) for dtype in ACTION_DTYPES]
            for cells, shape in zip(self.action_cells, self._shapes)
        ]
        self._only_leaf = (*self._places, *self.action_codes)
        self.columns = {}
        for name, (dtype, shape) in self._forms.items():
            start = self.slot_start(0) + self.offsets[name]
            strides = self.slot_bytes, *np.ndarray((n, *shape), dtype, buffer, start).strides
            self.columns[name] = np.ndarray((self.plan.slots, n, *shape), dtype, buffer, start, strides)
        self.infos = self.columns.pop("infos")
        self.shared_infos = self.infos.view(SHARED_INFO)[..., 0] if self.is_plain else self.infos
        self.info_sizes = self.shared_infos["size"] if self.is_plain else None
        self.leaves = [self.columns[number] for number in range(len(self.layout.fixed))]
        return self

    def rows(self, envs: range) -> slice:
        return slice(self.plan.edges[envs.start], self.plan.edges[envs.stop])

    def rows_of(self, envs: np.ndarray) -> np.ndarray:
        """The rows of these envs, in their order."""
        starts, sizes = self._first_rows[envs], self._sizes[envs]
        places = sizes.cumsum() - sizes
        return np.arange(sizes.sum()) + np.repeat(starts - places, sizes)

    def put_actions(self, actions: Any, rows: slice | np.ndarray, count: int) -> dict[int, Any]:
        """Store the actions of `count` rows. Returns the leaves that have to be sent, by their position."""
        sent, layout = {}, self.action_layout
        if core and not layout.is_nested and core.scatter(actions, rows, count, *self._only_leaf):
            return {}
        parts = checked_leaves(layout, actions, count)
        for position, part in enumerate(parts):
            code = SENT
            if type(part) is np.ndarray and part.shape[1:] == self._shapes[position]:
                code = _CODES.get(part.dtype, SENT)
            if code == SENT:
                sent[position] = part
            else:
                self._places[position][code][rows] = part
            self.action_codes[position][rows] = code
        return sent

    def divide_sent(self, sent: dict[int, Any], envs: Iterable[int]) -> dict[int, bytes]:
        """Give each of `envs`, whose rows `put_actions` got in this order, its part of `sent`."""
        payloads, stop, edges = {}, 0, self.plan.edges
        for env in envs if sent else ():
            start, stop = stop, stop + edges[env + 1] - edges[env]
            own = {position: part[start:stop] for position, part in sent.items()}
            payloads[env] = _pickle_actions(own)
        return payloads

    def pack_action(self, action: Any) -> bytes:
        """Return the payload with which an env of one row gets `action` just as it is."""
        parts = self.action_layout.split(action)
        return _pickle_actions({position: [part] for position, part in enumerate(parts)})

    def mark_packed(self, row: int) -> None:
        """The row's next action is in a payload from `pack_action`."""
        for codes in self.action_codes:
            codes[row] = SENT

    def get_actions(self, rows: slice, sent: bytes | None) -> list[Any]:
        """Return a copy of each leaf of these rows' actions, since an env may keep or edit its own."""
        parts = pickling.loads(sent) if sent else {}
        return [
            parts[position] if position in parts else self._places[position][codes[rows.start]][rows].copy()
            for position, codes in enumerate(self.action_codes)
        ]

    def get_like_actions(self, rows: slice) -> list[Any]:
        """`get_actions` for several envs at once, or nothing if they differ in dtype, as in a pool."""
        codes = [own[rows].tobytes() for own in self.action_codes]
        is_alike = all(own[0] != SENT and own == own[:1] * len(own) for own in codes)
        if not is_alike or None in self._shapes:
            return []
        # By the codes that were compared: the caller may be writing those of the other lane.
        return [places[own[0]][rows].copy() for places, own in zip(self._places, codes)]

    def save(self, slot: int, rows: slice, ragged: list[list[Any]]) -> Rows:
        return Rows({name: column[slot, rows].copy() for name, column in self.columns.items()}, ragged)

    def open_reply(self, message: Any) -> tuple[list[Any], list[Any]]:
        """Return a piece of each ragged leaf, which may refer to `message`, and the records of infos."""
        found, records = columns.read_header(message)
        return [codec.decode(column, message) for codec, column in zip(self.codecs, found)], records


def _pickle_actions(leaves: dict[int, Any]) -> bytes:
    is_simple = all(type(value) in (int, float, str) for part in leaves.values() for value in part)
    return pickling.dumps_reply(leaves) if is_simple else pickling.dumps(leaves)


def _align(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where each of these parts starts, followed by the total size."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + _align(size, _CACHE_LINE))
    return starts


def _as_actions(cells: np.ndarray, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    """A row's action starts at the same byte whatever its dtype, so rows may differ in that."""
    return cells.view(dtype)[:, : math.prod(shape)].reshape(len(cells), *shape)
