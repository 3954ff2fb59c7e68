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
class _Stream:
    """One worker's.

    Attributes:
        unsent: Pairs of an env and the message of its order. None in place of that cancels its order.
        running: The envs whose lanes have an order.
        whole: An order for the whole worker that waits for the first lane.
    """

    uses: list[_Use] = field(default_factory=lambda: [_Use.FREE] * LANES)
    unsent: list[tuple[int, bytes | None]] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    whole: Order | None = None


class Streams:
    """Turns the supervisor's orders into those of the workers' lanes, and their replies back.

    Attributes:
        replies: By lane, those that are ready for the supervisor.
    """

    def __init__(self, spans: Sequence[range]) -> None:
        self.replies: dict[int, Any] = {}
        self._lanes = LaneMap(spans)
        self._streams = [_Stream() for _ in spans]

    @property
    def has_unsent(self) -> bool:
        return any(stream.unsent for stream in self._streams)

    @property
    def has_running(self) -> bool:
        return any(stream.running for stream in self._streams)

    def accept(self, orders: dict[int, Order]) -> None:
        for lane, order in orders.items():
            stream = self._streams[self._lanes.worker_of(lane)]
            env = protocol.env_of_lane(lane)
            if not protocol.is_env_lane(lane):
                stream.whole = order
            elif order.cancels:
                stream.unsent.append((env, None))
            else:
                stream.unsent.append((env, order.message))
                stream.running.add(env)

    def next_orders(self) -> dict[int, Order]:
        """Those for the workers' lanes that are free. They must be sent."""
        orders = {}
        for worker, stream in enumerate(self._streams):
            first, second = protocol.lanes_of(worker)
            if stream.uses[0] is _Use.FREE and stream.unsent:
                orders[first] = Order(marshal.dumps(stream.unsent), is_half=True)
                stream.uses[0], stream.unsent = _Use.UNWANTED, []
            elif stream.uses[0] is _Use.FREE and stream.whole:
                orders[first] = stream.whole
                stream.uses[0], stream.whole = _Use.WHOLE, None
            if stream.uses[1] is _Use.FREE and stream.running:
                orders[second] = _FETCH
                stream.uses[1] = _Use.FETCHING
        return orders

    def note_replies(self, replies: dict[int, Any]) -> None:
        """Take in those of the workers' lanes."""
        losses = {}
        for lane, reply in replies.items():
            worker, number = divmod(lane, LANES)
            stream = self._streams[worker]
            use, stream.uses[number] = stream.uses[number], _Use.FREE
            if use is _Use.WHOLE:
                self.replies[lane] = reply
            elif type(reply) is Reply:
                losses[worker] = reply
            elif use is _Use.FETCHING:
                for env, flags, message in marshal.loads(reply):
                    stream.running.remove(env)
                    self.replies[protocol.lane_of_env(env)] = Reply(flags, message) if flags else message
        for worker, loss in losses.items():
            self._lose(worker, loss)

    def _lose(self, worker: int, loss: Reply) -> None:
        stream = self._streams[worker]
        for env in sorted(stream.running):
            self.replies[protocol.lane_of_env(env)] = loss
        if stream.whole:
            self.replies[LANES * worker] = loss
        self._streams[worker] = _Stream(stream.uses)

    def restart(self, worker: int) -> None:
        self._streams[worker] = _Stream()

    def start_over(self, owing: Collection[int]) -> list[int]:
        """After an interrupt, when the workers' lanes `owing` are busy. Returns the lanes that will reply.

        Each worker gets an order of its own, and so finishes all its jobs.
        """
        self.replies = {}
        for worker in range(len(self._streams)):
            uses = [_Use.UNWANTED if lane in owing else _Use.FREE for lane in protocol.lanes_of(worker)]
            self._streams[worker] = _Stream(uses, whole=NOTHING)
        return [LANES * worker for worker in range(len(self._streams))]
