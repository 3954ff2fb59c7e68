"""The caller's end of the env lanes, which travel through each worker's two lanes.

The first lane *hands over* a list of orders. The worker answers that at once, and starts a job for each.
The second lane *fetches*: the worker answers once a job has finished, with all the replies that it has.
Both are marked as halves. Any other order covers the whole worker, as it does without an executor.
"""

import enum
import marshal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from vecrt.board import protocol
from vecrt.board.protocol import LANES, NOTHING, LaneMap, Order, Reply

_FETCH = Order(is_half=True)


class _Use(enum.Enum):
    """What one of a worker's two lanes is doing."""

    FREE = enum.auto()
    UNWANTED = enum.auto()  # Its reply is that of a hand-over, or one from before an interrupt.
    WHOLE = enum.auto()
    FETCHING = enum.auto()


@dataclass
class _Traffic:
    """What is on its way to and from one worker.

    Attributes:
        unsent: Pairs of an env and the message of its order. None in place of that cancels its order.
        running: The envs whose lanes have an order.
        whole: An order for the whole worker that waits for the first lane.
    """

    uses: list[_Use] = field(default_factory=lambda: [_Use.FREE] * LANES)
    unsent: list[tuple[int, bytes | None]] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    whole: Order | None = None


class EnvLaneRouter:
    """Turns the supervisor's orders into those of the workers' lanes, and their replies back.

    Attributes:
        replies: By lane, those that are ready for the supervisor.
    """

    def __init__(self, spans: Sequence[range]) -> None:
        self.replies: dict[int, Any] = {}
        self._lanes = LaneMap(spans)
        self._traffic = [_Traffic() for _ in spans]

    @property
    def has_unsent(self) -> bool:
        return any(traffic.unsent for traffic in self._traffic)

    @property
    def has_running(self) -> bool:
        return any(traffic.running for traffic in self._traffic)

    def accept(self, orders: dict[int, Order]) -> None:
        for lane, order in orders.items():
            traffic = self._traffic[self._lanes.worker_of(lane)]
            env = protocol.env_of_lane(lane)
            if not protocol.is_env_lane(lane):
                traffic.whole = order
            elif order.cancels:
                traffic.unsent.append((env, None))
            else:
                traffic.unsent.append((env, order.message))
                traffic.running.add(env)

    def next_orders(self) -> dict[int, Order]:
        """Those for the workers' lanes that are free. They must be sent."""
        orders = {}
        for worker, traffic in enumerate(self._traffic):
            first, second = protocol.lanes_of(worker)
            if traffic.uses[0] is _Use.FREE and traffic.unsent:
                orders[first] = Order(marshal.dumps(traffic.unsent), is_half=True)
                traffic.uses[0], traffic.unsent = _Use.UNWANTED, []
            elif traffic.uses[0] is _Use.FREE and traffic.whole:
                orders[first] = traffic.whole
                traffic.uses[0], traffic.whole = _Use.WHOLE, None
            if traffic.uses[1] is _Use.FREE and traffic.running:
                orders[second] = _FETCH
                traffic.uses[1] = _Use.FETCHING
        return orders

    def note_replies(self, replies: dict[int, Any]) -> None:
        """Take in those of the workers' lanes."""
        losses = {}
        for lane, reply in replies.items():
            worker, number = divmod(lane, LANES)
            traffic = self._traffic[worker]
            use, traffic.uses[number] = traffic.uses[number], _Use.FREE
            if use is _Use.WHOLE:
                self.replies[lane] = reply
            elif type(reply) is Reply:
                losses[worker] = reply
            elif use is _Use.FETCHING:
                for env, flags, message in marshal.loads(reply):
                    traffic.running.remove(env)
                    self.replies[protocol.lane_of_env(env)] = Reply(flags, message) if flags else message
        for worker, loss in losses.items():
            self._lose(worker, loss)

    def _lose(self, worker: int, loss: Reply) -> None:
        traffic = self._traffic[worker]
        for env in sorted(traffic.running):
            self.replies[protocol.lane_of_env(env)] = loss
        if traffic.whole:
            self.replies[LANES * worker] = loss
        self._traffic[worker] = _Traffic(traffic.uses)

    def restart(self, worker: int) -> None:
        self._traffic[worker] = _Traffic()

    def start_over(self, owing: Collection[int]) -> list[int]:
        """After an interrupt, when the workers' lanes `owing` are busy. Returns the lanes that will reply.

        Each worker gets an order of its own, and so finishes all its jobs.
        """
        self.replies = {}
        for worker in range(len(self._traffic)):
            uses = [_Use.UNWANTED if lane in owing else _Use.FREE for lane in protocol.lanes_of(worker)]
            self._traffic[worker] = _Traffic(uses, whole=NOTHING)
        return [LANES * worker for worker in range(len(self._traffic))]
