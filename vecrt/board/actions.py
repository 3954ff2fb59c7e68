"""The actions on the board.

An action keeps the dtype that the caller gave it, as under `SyncVectorEnv`. So each row has a *code* for each
leaf: the position of its dtype in `DTYPES`, or `SENT` if it is no such array and travels in the order.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecrt.batching import pickling
from vecrt.batching.actions import checked_leaves
from vecrt.batching.compiled import core
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf

DTYPES = tuple(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
SENT = 255
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_WIDEST = max(dtype.itemsize for dtype in DTYPES)


class ActionArea:
    """Env i has the rows from `edges[i]` to `edges[i + 1]`.

    Attributes:
        sizes: The bytes of its parts: first the codes, and then each leaf's cells.
        codes, cells: After `attach`, an array by row for each leaf.
    """

    def __init__(self, layout: Layout, edges: Sequence[int]) -> None:
        self._layout = layout
        self._edges = edges
        self._rows = edges[-1]
        self._shapes = [leaf.shape if isinstance(leaf, ArrayLeaf) else None for leaf in layout.leaves]
        self._widths = [0 if shape is None else _WIDEST * math.prod(shape) for shape in self._shapes]
        self.sizes = [len(self._widths) * self._rows, *[self._rows * width for width in self._widths]]

    def attach(self, buffer: np.ndarray, starts: Sequence[int]) -> None:
        """`starts` has the place of each part in `buffer`."""
        self.codes = list(np.ndarray((len(self._widths), self._rows), np.uint8, buffer, starts[0]))
        self.cells = [
            np.ndarray((self._rows, width), np.uint8, buffer, start)
            for width, start in zip(self._widths, starts[1:])
        ]
        # For each leaf, its cells as each of the dtypes.
        self._views = [
            [] if shape is None else [_as_actions(cells, dtype, shape) for dtype in DTYPES]
            for cells, shape in zip(self.cells, self._shapes)
        ]

    def put(self, actions: Any, rows: slice | np.ndarray, count: int) -> dict[int, Any]:
        """Store the actions of `count` rows. Returns the leaves that have to be sent, by their position."""
        if core and not self._layout.is_nested:
            if core.scatter(actions, rows, count, self._views[0], self.codes[0]):
                return {}
        sent = {}
        for position, part in enumerate(checked_leaves(self._layout, actions, count)):
            code = SENT
            if type(part) is np.ndarray and part.shape[1:] == self._shapes[position]:
                code = _CODES.get(part.dtype, SENT)
            if code == SENT:
                sent[position] = part
            else:
                self._views[position][code][rows] = part
            self.codes[position][rows] = code
        return sent

    def divide_sent(self, sent: dict[int, Any], envs: Iterable[int]) -> dict[int, bytes]:
        """Give each of `envs`, whose rows `put` got in this order, its part of `sent`."""
        if not sent:
            return {}
        payloads = {}
        start = 0
        for env in envs:
            stop = start + self._edges[env + 1] - self._edges[env]
            payloads[env] = _pickled({position: part[start:stop] for position, part in sent.items()})
            start = stop
        return payloads

    def pack(self, action: Any) -> bytes:
        """Return the payload with which an env of one row gets `action` just as it is."""
        return _pickled({position: [part] for position, part in enumerate(self._layout.split(action))})

    def mark_packed(self, row: int) -> None:
        """The row's next action is in a payload from `pack`."""
        for codes in self.codes:
            codes[row] = SENT

    def get(self, rows: slice, payload: bytes | None) -> list[Any]:
        """Return a copy of each leaf of one env's actions, since the env may keep or edit them."""
        sent = pickling.loads(payload) if payload else {}
        return [
            sent[position] if position in sent else self._views[position][codes[rows.start]][rows].copy()
            for position, codes in enumerate(self.codes)
        ]

    def get_if_alike(self, rows: slice) -> list[Any]:
        """`get` for several envs at once, or nothing if they differ in dtype, as they may in a pool."""
        codes = [own[rows].tobytes() for own in self.codes]
        is_alike = all(own[0] != SENT and own.count(own[0]) == len(own) for own in codes)
        if not is_alike or None in self._shapes:
            return []
        # By the codes that were compared: the caller may be writing those of the other lane.
        return [views[own[0]][rows].copy() for views, own in zip(self._views, codes)]


def _pickled(leaves: dict[int, Any]) -> bytes:
    is_simple = all(type(value) in (int, float, str) for part in leaves.values() for value in part)
    return pickling.dumps_reply(leaves) if is_simple else pickling.dumps(leaves)


def _as_actions(cells: np.ndarray, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    """A row's action starts at the same byte whatever its dtype, so rows may differ in that."""
    return cells.view(dtype)[:, : math.prod(shape)].reshape(len(cells), *shape)
