"""The one way from the vector classes to the workers: tasks out, and batches back."""

from collections import deque
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from vecrt.batching.batch import Batch, RowIndex, StepResult, row_numbers
from vecrt.batching.records import Block
from vecrt.board.protocol import LANES, STEP, Order
from vecrt.board.reading import Reader
from vecrt.supervisor.supervisor import Supervisor
from vecrt.system.clock import RunningClock
from vecrt.vector import arrivals
from vecrt.vector.arrivals import Arrival
from vecrt.vector.lending import Lender
from vecrt.vector.queues import OTHER_TASKS, EnvLanesQueue, HalvesQueue, Payloads, Question, order_for

if TYPE_CHECKING:
    from vecrt.tensors.pinned import PinnedBoard


class Dispatcher:
    """Gives envs their tasks, chooses the slots for their results, and delivers those.

    An env is with the caller until it gets a task, and again once its result has been handed out. In between
    its task is queued, or its worker has it, or its result has arrived.

    `send_all` gives each worker one order, and puts all results into one slot. `send` goes through the lanes,
    and each env then alternates between two slots at its own pace.

    Args:
        is_pool: Then no env waits for another if that can be helped, so `send_all` uses env lanes too.

    Attributes:
        count: Of the envs.
        arrived: The rows that are ready to be handed out.
        is_whole: Every worker has an order of `send_all`, and no reply has been taken.
        with_caller: For each row, whether its env is with the caller.
        sends: How often tasks have been given.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        lender: Lender,
        pinned: "PinnedBoard | None",
        lists_infos: bool,
        is_pool: bool,
    ) -> None:
        board = supervisor.board
        self._supervisor = supervisor
        self._board = board
        self._lender = lender
        self._pinned = pinned
        self._reader = Reader(board, lists_infos)
        self._may_read_usual = self._reader.is_usual and not lender.is_needed
        self.count = len(board.plan.edges) - 1
        self._all_rows = slice(0, board.size)
        self._has_single_rows = self.count == board.size
        self.env_of_row = np.repeat(np.arange(self.count), np.diff(board.plan.edges))
        self.sends = 0

        self.has_env_lanes = board.plan.executor is not None
        self._is_never_whole = is_pool and self.has_env_lanes
        queue_class = EnvLanesQueue if self.has_env_lanes else HalvesQueue
        self._queue = queue_class(board, supervisor.spans)
        self.halves = [self._make_half(parity) for parity in range(min(LANES, self.count))]

        self._sizes_of_halves = [len(row_numbers(rows)) for rows in self.halves]
        self._lanes_of_halves = [
            frozenset(lane for lane in self._queue.lanes if lane % LANES == parity) for parity in range(LANES)
        ]

        # The cells of the board for a step of all envs, by the last slot and the next.
        slots = range(board.plan.slots)
        self._step_cells = [
            [np.array([STEP, slot, last], np.uint8).repeat(self.count).tobytes() for slot in slots]
            for last in slots
        ]
        self._slot = 0  # Of every env, unless there is a `_next_slots`.
        self._next_slots: bytes | None = None  # While envs go at their own pace: the slot after each slot.

        # Bytes take a whole-array write or a strided slice several times as fast as NumPy does.
        self._caller_bytes = bytearray(board.size)
        self._all_rows_back, self._all_rows_away = b"\1" * board.size, bytes(board.size)
        self.with_caller = np.frombuffer(self._caller_bytes, np.bool_)
        self._task_cells, self._slot_cells = board.tasks.data, board.slots.data
        self._forget_tasks()

    def _make_half(self, parity: int) -> RowIndex:
        envs = slice(parity, self.count, LANES)
        return envs if self._has_single_rows else self._board.rows_of(row_numbers(envs))

    def _forget_tasks(self) -> None:
        self._caller_bytes[:] = self._all_rows_back
        self._queue.clear()
        self._arrivals: deque[Arrival] = deque()
        self.arrived = 0
        self.is_whole = False

    def envs_of(self, rows: RowIndex) -> RowIndex:
        """The envs that own `rows`, in their order. An env's rows must lie together."""
        if self._has_single_rows:
            return rows
        owners = self.env_of_row[rows]
        return owners[np.diff(owners, prepend=-1) != 0]

    def slots_of(self, rows: RowIndex) -> np.ndarray:
        return self._board.slots[rows if self._has_single_rows else self.env_of_row[rows]]

    def latest(self, column: str | int, rows: RowIndex) -> np.ndarray:
        """A column of the last results of rows that are with the caller."""
        if self._next_slots is None:
            return self._board.columns[column][self._slot, rows]
        return self._board.columns[column][self.slots_of(rows), row_numbers(rows)]

    @property
    def rows_away(self) -> int:
        return self._caller_bytes.count(0)

    @property
    def is_aligned(self) -> bool:
        """Whether all envs have their last results in one slot."""
        return self._next_slots is None or len(set(self._slot_cells)) == 1

    def put_actions(self, actions: Any, rows: RowIndex, count: int) -> Payloads:
        """Put the actions of `count` rows on the board, and return those that do not fit there."""
        sent = self._board.actions.put(actions, rows, count)
        if not sent:
            return {}
        return self._board.actions.divide_sent(sent, row_numbers(self.envs_of(rows)).tolist())

    def send_all(
        self,
        tasks: np.ndarray | int,
        payloads: Payloads,
        activity: str | None = None,
        renews_all: bool = False,
        orders: dict[int, Order] | None = None,
    ) -> None:
        """Give every env a task. All must be with the caller, and aligned unless this `renews_all`.

        Args:
            activity: What the supervisor says is pending, until the results are received.
            renews_all: Every task is a reset or a restore.
            orders: By lane, in place of the orders to do the tasks.
        """
        supervisor = self._supervisor
        if self._is_never_whole:
            supervisor.is_mid_call = True
            if renews_all:
                supervisor.needs_reset = None
            self.send(slice(0, self.count), tasks, payloads)
            return
        if self._pinned:
            self._pinned.wait()
        supervisor.is_mid_call = True
        if self._next_slots is not None:
            self._slot, self._next_slots = self._slot_cells[0], None
        last = self._slot
        self._slot = self._lender.slot_after(last)
        self._board.cells[:] = self._step_cells[last][self._slot]
        self._caller_bytes[:] = self._all_rows_away
        self.is_whole = True
        self.sends += 1
        if tasks is not STEP or payloads:
            self._board.tasks[:] = tasks
            orders = orders or self._orders_for_all(payloads)
        supervisor.submit(orders or supervisor.usual_orders, activity, renews_all)

    def step_all(self, actions: Any) -> StepResult | Batch:
        """`put_actions`, `send_all` and `receive_all` in one, with no books kept in between.

        If there is nothing to add to the results, they come as the user gets them.
        """
        board, rows = self._board, self._all_rows
        sent = board.actions.put(actions, rows, board.size)
        if sent or self._pinned or self._next_slots:
            self.send_all(STEP, board.actions.divide_sent(sent, range(self.count)))
            return self._read_all(self.wait_for_all() or {})
        self._supervisor.is_mid_call = True
        last = self._slot
        # With nothing lent, slots 0 and 1 alternate. Knowing that here saves a call.
        self._slot = slot = self._lender.slot_after(last) if self._lender.lends else last ^ 1
        board.cells[:] = self._step_cells[last][slot]
        self.sends += 1
        replies = self._supervisor.step_all()
        if replies is None and self._may_read_usual:
            return self._reader.read_usual(slot, rows) or self._read_all({})
        return self._read_all(replies or {})

    def _orders_for_all(self, payloads: Payloads) -> dict[int, Order]:
        step_tasks = self._task_cells.tobytes().translate(None, delete=OTHER_TASKS)
        steps = 1 if step_tasks else 0
        orders = {}
        for worker, span in enumerate(self._supervisor.spans):
            own = {env: payloads[env] for env in span if env in payloads} if payloads else {}
            orders[LANES * worker] = order_for(own, steps, is_half=False)
        return orders

    def wait_for_all(self, timeout: float | None = None) -> dict[int, Any] | None:
        """After `send_all`, return the replies by lane, or None if `timeout` seconds pass first."""
        replies = self._supervisor.wait(True, timeout)
        if replies is not None:
            self._caller_bytes[:] = self._all_rows_back
            self.is_whole = False
        return replies

    def receive_all(self, timeout: float | None = None, copies: bool = False) -> Batch | None:
        """After `send_all`, return the batch, or None if `timeout` seconds pass first.

        With `copies` the observations are neither lent nor views.
        """
        replies = self.wait_for_all(timeout)
        return None if replies is None else self._read_all(replies, copies)

    def _read_all(self, replies: dict[int, Any], copies: bool = False) -> Batch:
        leaves: list[Any] | None = None
        if self._pinned:
            leaves = self._pinned.take(self._slot, self._all_rows)
        elif self._lender.is_needed and not copies:
            leaves = self._lender.leaves(self._slot)
        if not any(replies.values()):
            return self._reader.read(self._slot, self._all_rows, (), (), leaves)
        messages = [message for _, message in sorted(replies.items()) if message]
        return self._reader.read_replies(self._slot, self._all_rows, messages, leaves)

    def send(self, envs: RowIndex, tasks: np.ndarray | int, payloads: Payloads) -> None:
        """Give tasks to envs that are with the caller. Each goes out as soon as its lane is free."""
        if self._pinned:
            self._pinned.wait()
        self._supervisor.is_mid_call = True
        if self._next_slots is None:
            first = self._lender.slot_after(self._slot)
            second = self._lender.slot_after(first)
            self._next_slots = bytes(second if slot == first else first for slot in range(256))
        rows = envs if self._has_single_rows else self._board.rows_of(row_numbers(envs))
        self.with_caller[rows] = False
        queue = self._queue
        queue.tasks[envs] = tasks
        queue.payloads.update(payloads)
        self.sends += 1
        self._send_queued()
        if queue.has_unsent:
            self.collect(0)  # A lane that has finished can take its new tasks now.

    def ask(self, orders: dict[int, Order]) -> Question:
        """Send calls to env lanes, each as soon as it is free. `collect` brings the answers."""
        assert isinstance(self._queue, EnvLanesQueue)
        self._supervisor.is_mid_call = True
        question = self._queue.ask(orders)
        self._send_queued()
        return question

    def _send_queued(self) -> None:
        if orders := self._queue.take_orders(self._next_slots or b""):
            self._supervisor.submit(orders)

    def collect(self, timeout: float | None, once: bool = False) -> bool:
        """Take in the replies that are there, after waiting up to `timeout` for one. Returns if any was.

        With `once` it may return earlier, and does when the backend is woken.
        """
        replies = self._supervisor.wait(False, timeout, once=once) or {}
        lanes = list(replies)
        if len(lanes) > 2 and not self.has_env_lanes:
            # One lane of each worker comes first. A batch with both would leave that worker idle.
            lanes.sort(key=lambda lane: lane % LANES and lane - 1 in replies)
        for lane in lanes:
            self._take_in(lane, replies[lane])
        if self._queue.has_unsent:
            self._send_queued()
        return bool(replies)

    def _take_in(self, lane: int, message: Any) -> None:
        queue = self._queue
        rows = queue.rows_sent.pop(lane, None)
        if rows is None and isinstance(queue, EnvLanesQueue) and lane in queue.asked:
            queue.asked.pop(lane).answers[lane] = message
            return
        if rows is None:  # The order came from `send_all`, and covers the whole worker.
            rows = row_numbers(self._board.rows(self._supervisor.spans[lane // LANES]))
        arrival = Arrival(lane, rows)
        if message:
            # A copy, since the lane may get another order before these rows are handed out.
            arrival.pieces, arrival.groups = self._board.open_reply(bytes(message))
        self._arrivals.append(arrival)
        self.arrived += len(rows)
        self.is_whole = False

    def receive(self, count: int, timeout: float | None = None) -> Batch | None:
        """Return the first `count` rows that are ready, or None if `timeout` seconds pass first."""
        if self.is_whole and count == self._board.size:
            return self.receive_all(timeout, copies=True)
        self._supervisor.is_mid_call = True
        clock = None if timeout is None else RunningClock(longest=timeout)
        if self.arrived >= count and self._queue.has_unsent:
            self.collect(0)
        while self.arrived < count:
            left = None if clock is None or timeout is None else max(0.0, timeout - clock())
            if not self.collect(left):
                return None
        taken = self._take(count)
        if self.has_env_lanes and count == self._board.size:
            taken.sort(key=attrgetter("lane"))
        rows = np.concatenate([each.rows for each in taken]) if len(taken) > 1 else taken[0].rows
        pieces, blocks = arrivals.contents(taken, rows, self._board.size)
        self.arrived -= count
        self.with_caller[rows] = True
        return self._reader.read(self.slots_of(rows), rows, pieces, blocks)

    def receive_half(self, parity: int) -> Batch:
        """Return the rows of `halves[parity]` in their order, after a `send` to all of them."""
        self._supervisor.is_mid_call = True
        while not self._lanes_of_halves[parity].isdisjoint(self._queue.rows_sent):
            self.collect(None)
        own = []
        others: deque[Arrival] = deque()
        has_messages = False
        for arrival in self._arrivals:
            if arrival.lane % LANES == parity:
                own.append(arrival)
                has_messages = has_messages or bool(arrival.pieces or arrival.groups)
            else:
                others.append(arrival)
        self._arrivals = others
        rows, count = self.halves[parity], self._sizes_of_halves[parity]
        pieces: list[Any] = []
        blocks: list[Block] = []
        if has_messages:
            own.sort(key=attrgetter("lane"))
            pieces, blocks = arrivals.contents(own, row_numbers(rows), self._board.size)
        self.arrived -= count
        self.with_caller[rows] = True
        if not isinstance(rows, slice):
            return self._reader.read(self.slots_of(rows), rows, pieces, blocks)
        slot = self._slot_cells[parity]
        leaves = self._pinned.take(slot, rows) if self._pinned else None
        return self._reader.read(slot, rows, pieces, blocks, leaves)

    def _take(self, count: int) -> list[Arrival]:
        """Remove the first `count` rows from the arrivals."""
        taken = []
        while count:
            arrival = self._arrivals.popleft()
            if len(arrival.rows) > count:
                arrival, rest = arrival.split(count, self._board.codecs)
                self._arrivals.appendleft(rest)
            taken.append(arrival)
            count -= len(arrival.rows)
        return taken

    def finish_tasks(self) -> None:
        """Wait until every worker is at rest. The results are kept for `receive`."""
        self._supervisor.is_mid_call = True
        while not self._supervisor.is_idle:
            self.collect(None)

    def drop_tasks(self, timeout: float | None = None) -> bool:
        """Wait until every worker is at rest, and throw the results away. Returns False on a timeout."""
        if not self._supervisor.drain(timeout):
            return False
        self._forget_tasks()
        return True
