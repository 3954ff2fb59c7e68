"""One worker's part of the board, as bytes between the driver's board and an actor's."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vecrt.board.board import Board
from vecrt.board.protocol import SKIP, LaneMap, as_slice, is_env_lane

_OWN_FRAME = 1 << 16  # A column of this many bytes is sent from where it lies. Smaller ones are joined.


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _fill(views: list[memoryview], data: bytes) -> None:
    """Spread `data` over the views, in their order."""
    start = 0
    for view in views:
        stop = start + len(view)
        view[:] = data[start:stop]
        start = stop


class Wire:
    """For the orders that cover `envs`, of the worker that has `span`.

    Both sides derive what a reply holds from the tasks of those envs, which they share.
    """

    def __init__(self, board: Board, span: range, envs: range) -> None:
        self._board = board
        self._rows = board.rows(span)
        self._own_rows = board.rows_of(np.array(envs, np.intp))
        self._is_whole = envs == span
        own = as_slice(envs)
        self._tasks = board.tasks[own]
        self._slots = board.slots[own]
        self._seconds = board.seconds[own]
        self._info_sizes = board.info_sizes
        edges = board.plan.edges
        self._sizes = np.array([edges[env + 1] - edges[env] for env in envs], np.intp)
        # The other lane's cells go along. While it has an order, they are the same on both sides.
        cells = [column[as_slice(span)] for column in (board.tasks, board.slots, board.previous)]
        actions = [column[self._rows] for column in board.actions.codes + board.actions.cells]
        self._order_views = [_bytes(array) for array in cells + actions]
        self._result_views: dict[tuple[int, bool], tuple[list[memoryview], list[memoryview]]] = {}

    def pack_order(self) -> bytes:
        return b"".join(self._order_views)

    def unpack_order(self, data: bytes) -> None:
        _fill(self._order_views, data)

    def _index(self) -> tuple[Any, Any]:
        """Where the results are: one slot and a slice, or in a pool an array of each."""
        slots = self._slots.tobytes()
        all_have_tasks = self._is_whole and SKIP not in self._tasks.tobytes()
        if all_have_tasks and slots.count(slots[0]) == len(slots):
            return slots[0], self._rows
        chosen = np.repeat(self._tasks, self._sizes).nonzero()[0]
        return np.repeat(self._slots, self._sizes)[chosen], self._own_rows[chosen]

    def _columns(self, has_infos: bool) -> list[np.ndarray]:
        columns = list(self._board.columns.values())
        return [*columns, self._board.infos] if has_infos else columns

    def _views(self, slot: int, has_infos: bool) -> tuple[list[memoryview], list[memoryview]]:
        """The small and the large columns of all the worker's rows in one slot."""
        if (slot, has_infos) not in self._result_views:
            views = [_bytes(column[slot, self._rows]) for column in self._columns(has_infos)]
            small = [view for view in views if len(view) < _OWN_FRAME]
            large = [view for view in views if len(view) >= _OWN_FRAME]
            self._result_views[slot, has_infos] = small, large
        return self._result_views[slot, has_infos]

    def pack_results(self, frames: list[Any]) -> tuple[bool, bytes, bytes]:
        """Add the large columns to `frames`. Return whether infos are there, the envs' times and the rest."""
        slots, rows = self._index()
        has_infos = self._info_sizes is not None and any(self._info_sizes[slots, rows].tolist())
        if isinstance(rows, slice):
            small, large = self._views(slots, has_infos)
        else:
            small, large = [], [_bytes(column[slots, rows]) for column in self._columns(has_infos)]
        frames += large
        seconds = self._seconds.tobytes()
        self._seconds.fill(0)  # The driver keeps the sums, which then outlive this actor.
        return has_infos, seconds, b"".join(small)

    def unpack_results(self, packed: tuple[bool, bytes, bytes], frames: Iterator[Any]) -> None:
        has_infos, seconds, data = packed
        slots, rows = self._index()
        self._seconds += np.frombuffer(seconds)
        if not has_infos and self._info_sizes is not None:
            self._info_sizes[slots, rows] = 0
        if isinstance(rows, slice):
            small, large = self._views(slots, has_infos)
            _fill(small, data)
            for view in large:
                view[:] = next(frames)
            return
        for column in self._columns(has_infos):
            values = np.frombuffer(next(frames), column.dtype)
            column[slots, rows] = values.reshape(len(rows), *column.shape[2:])


class Wires:
    """Makes each `Wire` at its first use."""

    def __init__(self, board: Board, spans: list[range]) -> None:
        self._board = board
        self._spans = spans
        self._lanes = LaneMap(spans)
        self._made: dict[tuple[int, bool], Wire] = {}

    def of(self, lane: int, is_half: bool) -> Wire:
        wire = self._made.get((lane, is_half))
        if wire is None:
            envs = self._lanes.envs_of(lane, is_half)
            span = envs if is_env_lane(lane) else self._spans[self._lanes.worker_of(lane)]
            wire = self._made[lane, is_half] = Wire(self._board, span, envs)
        return wire
