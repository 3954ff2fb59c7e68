"""Tasks that wait for a free lane, when envs go at their own pace."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecrt.board import protocol
from vecrt.board.board import Board
from vecrt.board.protocol import SKIP, STEPS, Order

Payloads = dict[int, bytes]  # By env: what its task needs beside the board.

OTHER_TASKS = bytes(task for task in range(256) if task not in STEPS)


def order_for(payloads: Payloads, steps: float, is_half: bool) -> Order:
    """The order to do the tasks on the board."""
    if payloads or not steps:
        order = protocol.request("advance", payloads, bool(steps), observes=True, steps=steps)
        return order._replace(is_half=is_half)
    return Order(steps=steps, is_half=is_half)


class TaskQueue(abc.ABC):
    """Moves tasks to the board, and makes the orders to do them.

    Attributes:
        lanes: The numbers of all its lanes.
        tasks: Each env's task that has not gone out, or SKIP.
        has_unsent: Something waits for its lane.
        rows_sent: By lane, the rows of its order.
    """

    lanes: list[int]

    def __init__(self, board: Board) -> None:
        self._board = board
        self._task_bytes = bytearray(len(board.tasks))  # Bytes take a strided slice faster than NumPy does.
        self.tasks = np.frombuffer(self._task_bytes, np.uint8)
        self._task_cells = board.tasks.data
        self._slot_cells = board.slots.data
        self._previous_cells = board.previous.data
        self.payloads: Payloads = {}
        self.rows_sent: dict[int, np.ndarray] = {}
        self.has_unsent = False

    def clear(self) -> None:
        self.tasks[:] = SKIP
        self.payloads = {}
        self.rows_sent = {}
        self.has_unsent = False

    @abc.abstractmethod
    def take_orders(self, next_slots: bytes) -> dict[int, Order]:
        """Those of the lanes that are free. `next_slots` has the slot that follows each slot."""


@dataclass(frozen=True, slots=True)
class _Half:
    lane: int
    envs: range
    cells: slice  # The same envs, as an index.
    rows: np.ndarray
    worker_size: int
    no_tasks: bytes
    usual_order: Order


class HalvesQueue(TaskQueue):
    """For workers whose envs take turns. Each of a worker's two lanes has half of them."""

    def __init__(self, board: Board, spans: Sequence[range]) -> None:
        super().__init__(board)
        self._env_of_row = np.repeat(np.arange(len(self.tasks)), np.diff(board.plan.edges))
        self._halves = []
        for worker, span in enumerate(spans):
            for lane in protocol.lanes_of(worker):
                if envs := protocol.covered(span, lane, is_half=True):
                    self._halves.append(self._make_half(lane, envs, len(span)))
        self.lanes = [half.lane for half in self._halves]

    def _make_half(self, lane: int, envs: range, worker_size: int) -> _Half:
        return _Half(
            lane=lane,
            envs=envs,
            cells=protocol.as_slice(envs),
            rows=self._board.rows_of(np.array(envs)),
            worker_size=worker_size,
            no_tasks=bytes(len(envs)),
            usual_order=Order(steps=len(envs) / worker_size, is_half=True),
        )

    def take_orders(self, next_slots: bytes) -> dict[int, Order]:
        orders = {}
        is_left = False
        for half in self._halves:
            tasks = self._task_bytes[half.cells]
            if tasks == half.no_tasks:
                continue
            if half.lane in self.rows_sent:
                is_left = True
            else:
                orders[half.lane] = self._prepare(half, tasks, next_slots)
        self.has_unsent = is_left
        return orders

    def _prepare(self, half: _Half, tasks: bytearray, next_slots: bytes) -> Order:
        last_slots = self._slot_cells[half.cells].tobytes()
        slots, rows = last_slots.translate(next_slots), half.rows
        if SKIP in tasks:
            slots = bytes([new if task else old for task, new, old in zip(tasks, slots, last_slots)])
            rows = rows[self.tasks[self._env_of_row[rows]] != SKIP]
        self._task_cells[half.cells] = tasks
        self._slot_cells[half.cells] = slots
        self._previous_cells[half.cells] = last_slots
        self._task_bytes[half.cells] = half.no_tasks
        self.rows_sent[half.lane] = rows
        stepping = len(tasks.translate(None, OTHER_TASKS))
        if stepping == len(tasks) and not self.payloads:
            return half.usual_order
        own = {env: self.payloads.pop(env) for env in half.envs if env in self.payloads}
        return order_for(own, stepping / half.worker_size, is_half=True)


@dataclass(eq=False)
class Question:
    """A call on some envs, each through its own lane.

    Attributes:
        unsent: The orders whose lanes have been busy so far.
        answers: By lane, a message or an exception.
        is_dropped: All envs have been reset meanwhile, so it will never be answered.
    """

    unsent: dict[int, Order]
    size: int
    answers: dict[int, Any] = field(default_factory=dict)
    is_dropped: bool = False

    def is_over(self) -> bool:
        return len(self.answers) == self.size or self.is_dropped


class EnvLanesQueue(TaskQueue):
    """For workers whose envs wait at the same time. A call on an env goes through its lane too.

    Attributes:
        asked: By lane, the question that its order is part of.
    """

    def __init__(self, board: Board, spans: Sequence[range]) -> None:
        super().__init__(board)
        edges, all_rows = board.plan.edges, np.arange(board.size)
        self.lanes = [protocol.lane_of_env(env) for env in range(len(self.tasks))]
        self.asked: dict[int, Question] = {}
        self._rows = [all_rows[start:stop] for start, stop in zip(edges, edges[1:])]
        self._step_orders: list[Order] = []
        for span in spans:
            self._step_orders += [Order(steps=1 / len(span))] * len(span)
        self._questions: list[Question] = []  # Those with unsent orders.

    def clear(self) -> None:
        super().clear()
        for question in [*self._questions, *self.asked.values()]:
            question.is_dropped = True
        self._questions, self.asked = [], {}

    def ask(self, orders: dict[int, Order]) -> Question:
        question = Question(orders, len(orders))
        self._questions.append(question)
        self.has_unsent = True
        return question

    def take_orders(self, next_slots: bytes) -> dict[int, Order]:
        orders = {}
        is_left = False
        for env in np.flatnonzero(self.tasks).tolist():
            if self.lanes[env] in self.asked:
                is_left = True
            else:
                orders[self.lanes[env]] = self._prepare(env, next_slots)
        for question in self._questions:
            for lane in question.unsent.keys() - self.rows_sent.keys() - self.asked.keys():
                orders[lane] = question.unsent.pop(lane)
                self.asked[lane] = question
        self._questions = [question for question in self._questions if question.unsent]
        self.has_unsent = is_left or bool(self._questions)
        return orders

    def _prepare(self, env: int, next_slots: bytes) -> Order:
        task = self._task_cells[env] = self._task_bytes[env]
        self._task_bytes[env] = SKIP
        last_slot = self._previous_cells[env] = self._slot_cells[env]
        self._slot_cells[env] = next_slots[last_slot]
        self.rows_sent[self.lanes[env]] = self._rows[env]
        step_order = self._step_orders[env]
        payload = self.payloads.pop(env, None)
        if task in STEPS and payload is None:
            return step_order
        own = {} if payload is None else {env: payload}
        return order_for(own, step_order.steps if task in STEPS else 0, is_half=False)
