"""The actor's side of the Ray backend: local workers, and the rows that they wrote as bytes."""

import pickle
from time import monotonic
from typing import Any

import numpy as np

from vecrt.supervisor.local import LocalBackend
from vecrt.worker.board import Board
from vecrt.worker.protocol import DONE, DTYPE_SHIFT, KIND_MASK, LOST, STEP_SENT, Order

_INSPECT_SECONDS = 0.05


def action_rows(board: Board, span: range, order: Order) -> np.ndarray | None:
    """The rows of actions that an order may read."""
    if board.action_shape is None or not order.observes or order.word & KIND_MASK == STEP_SENT:
        return None
    return board.actions(order.word >> DTYPE_SHIFT & 0xFF)[board.rows(span)]


def result_rows(board: Board, span: range, order: Order) -> list[np.ndarray]:
    """Views of all that a finished order wrote to the board, in an order that both sides share."""
    if order.envs is None or order.slots is None:
        runs = [(span, order.slot)]
    else:
        runs = [(range(env, env + 1), slot) for env, slot in zip(order.envs, order.slots)]
    return [
        array[board.rows(envs)]
        for envs, slot in runs
        for array in (board.rewards, board.terminated, board.truncated, *board.slots[slot])
    ]


class Host:
    """Runs the workers `spans`, which it numbers from 0."""

    def __init__(
        self, spans: list[range], inline: bool, hurry: bool, step_timeout: float | None, cores: int
    ) -> None:
        self._backend = LocalBackend(spans, inline, hurry, step_timeout=step_timeout, cores=cores)
        self._board: Board | None = None
        self._running: dict[int, Order] = {}
        self._next_inspection = 0.0

    def exchange(self, message: bytes) -> bytes:
        """Pass on orders, and return the replies: all, or the first if `hurry`, or those within `patience`.

        Ray sends bytes as they are, which is faster than its own serializer.
        """
        starts, plan, orders, hurry, patience = pickle.loads(message)
        backend = self._backend
        if plan is not None:
            self._board = backend.open_board(plan)
        for worker, factories in starts.items():
            backend.start(worker, factories)
        for worker, fields, actions in orders:
            order = self._running[worker] = Order(*fields)
            if self._board and (rows := action_rows(self._board, backend.spans[worker], order)) is not None:
                rows[...] = np.ndarray(rows.shape, rows.dtype, actions)
            backend.send({worker: order})
        replies: list[Any] = []
        deadline = monotonic() + patience
        while self._running and not (hurry and replies):
            for reply in backend.wait(max(0.0, deadline - monotonic())):
                replies.append(self._pack(*reply))
                hurry = hurry or reply[1] & KIND_MASK != DONE
            if monotonic() > deadline:
                break
        inspected = None
        if starts or monotonic() > self._next_inspection:
            self._next_inspection = monotonic() + _INSPECT_SECONDS
            inspected = [backend.inspect(worker) for worker in range(len(backend.spans))]
        return pickle.dumps((replies, inspected), pickle.HIGHEST_PROTOCOL)

    def _pack(self, worker: int, word: int, message: Any) -> tuple[int, int, Any, bytes | None]:
        order, span, board = self._running.pop(worker), self._backend.spans[worker], self._board
        if message is not None and word & KIND_MASK != LOST:
            message = bytes(message)
        if word & KIND_MASK != DONE or not order.observes or board is None:
            return worker, word, message, None
        seconds = board.seconds[board.rows(span)]
        rows = b"".join([seconds.data, *[array.data for array in result_rows(board, span, order)]])
        seconds[...] = 0  # The caller keeps the sums, which then outlive this actor.
        return worker, word, message, rows

    def close(self, grace: float) -> None:
        self._backend.close(grace)
