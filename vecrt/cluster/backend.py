"""The driver's side of the Ray backend."""

import contextlib
import dataclasses
import mmap
import pickle
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
import zmq

from vecrt.batching import pickling
from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.board.protocol import LANES, LaneMap, Order, Reply, is_env_lane, lanes_of
from vecrt.cluster import objects
from vecrt.cluster.actors import Actors
from vecrt.cluster.closing import close_envs
from vecrt.cluster.link import Frames, Link, Silence, Waiter
from vecrt.cluster.messages import Request
from vecrt.cluster.placement import Placement
from vecrt.cluster.wire import Wires
from vecrt.supervisor.backend import divide, shares_of
from vecrt.supervisor.options import Options
from vecrt.system.clock import RunningClock
from vecrt.worker.errors import WaitTimeout, WorkerError, name_envs
from vecrt.worker.factories import Factory, pickle_registry

# An actor takes one request at a time, so it answers this often even if its workers do not: then it can be
# closed, or given orders for the workers that are free.
_PATIENCE, _PATIENCE_WITH_FREE_WORKERS = 0.5, 0.002
_LONGEST_SILENCE = 7.0  # After it a direct connection is given up, or sooner with a `step_timeout`.
_SLACK = 1.0  # For the network, beyond `step_timeout`.
_ROOM_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class _Line:
    """What the driver has told one actor. Its workers count from `first`, and its own lanes from 0."""

    index: int
    first: int
    size: int
    loss: Reply | None = None  # That of the actor before it.
    link: Link | None = None
    request: bytes | None = None  # The one that is not answered yet.
    due_at: float | None = None  # When the answer to a Ray call is overdue, by the backend's clock.
    has_answered: bool = False
    has_plan: bool = False
    started: set[int] = field(default_factory=set)
    starts: list[int] = field(default_factory=list)
    unsent: list[tuple[int, tuple[Any, ...], bytes | None]] = field(default_factory=list)
    running: dict[int, bool] = field(default_factory=dict)  # By own lane, whether its order is a half.
    inspected: list[tuple[int, int]] = field(default_factory=list)

    def own_lane(self, lane: int) -> int:
        """Env lanes have the same number on both sides."""
        return lane if is_env_lane(lane) else lane - LANES * self.first

    def drivers_lane(self, own: int) -> int:
        return own if is_env_lane(own) else own + LANES * self.first


class RayBackend:
    """A `Backend` with one worker for each CPU of each actor, and one message per actor each way.

    With `first_ready` an actor returns each worker's reply at once, where it would wait for all of them.

    Attributes:
        needs_room: False lets a replacement wait for a node for as long as it takes.
        names_envs: False names a lost actor by its number, and not by its envs.
    """

    scale_option = "num_actors"
    file = None
    is_remote = True

    def __init__(
        self, placement: Placement, factories: Sequence[Factory], options: Options, first_ready: bool
    ) -> None:
        self.needs_room = True
        self.names_envs = True
        self._placement = placement
        self._setups: list[bytes] = []
        self._actors = Actors(placement, self._setups.__getitem__)
        self._first_ready = first_ready or options.max_concurrency is not None
        self._step_timeout = options.step_timeout
        self._is_direct = placement.needs.direct
        self._context = zmq.Context()
        self._lock = threading.RLock()  # Another thread may close, and a socket is for one at a time.
        self._is_closed = False
        self._waiter = Waiter()
        self._clock = RunningClock()
        self._next_room_check = 0.0
        self._epoch = 0
        self._wires: Wires | None = None
        self._plan: bytes | None = None
        self._losses: dict[int, Reply] = {}
        self._lines: list[_Line] = []
        self._most_envs = 0  # Of one worker.
        try:
            self._divide(factories, options, placement.needs.cores)
            if ray.util.client.ray.is_connected():
                self._fall_back("this is a Ray Client")
        except BaseException:
            self.close(0)
            raise

    def _divide(self, factories: Sequence[Factory], options: Options, cores: int) -> None:
        by_actor = [
            divide(own, min(cores, len(own))) for own in divide(range(len(factories)), self._placement.count)
        ]
        self.spans = [span for spans in by_actor for span in spans]
        self._lanes = LaneMap(self.spans)
        self._most_envs = max(map(len, self.spans))
        shares, specs = shares_of(factories, self.spans, options), pickle_registry()
        self._shares = shares  # They hold what the factories refer to in Ray's store.
        if not ray.util.client.ray.is_connected():
            objects.teach_pickler()
        for share in shares:
            share.factories.freeze(specs, for_child=False)
        options = dataclasses.replace(options, worker_env=None, worker_init=None, observation_mode="same")
        self._owners: list[int] = []
        for index, spans in enumerate(by_actor):
            line = _Line(index, len(self._owners), len(spans))
            self._setups.append(pickle.dumps((shares[line.first : line.first + line.size], options, cores)))
            self._lines.append(line)
            self._owners += [index] * line.size

    def start_all(self) -> None:
        for worker in range(len(self.spans)):
            self.start(worker)

    def start(self, worker: int) -> None:
        line = self._lines[self._owners[worker]]
        line.link = line.link or Link(self._actors.launch(line.index))
        line.starts.append(worker - line.first)
        line.started.add(worker - line.first)
        for lane in lanes_of(worker):
            self._losses.pop(lane, None)
            line.running.pop(lane - LANES * line.first, None)

    def retry_clean(self, worker: int, error: BaseException) -> bool:
        return False

    def open_board(self, plan: Plan) -> Board:
        board = Board(plan)
        board.attach(np.frombuffer(mmap.mmap(-1, board.nbytes), np.uint8))
        self._wires, self._plan = Wires(board, self.spans), pickling.dumps(plan)
        return board

    def send(self, orders: dict[int, Order]) -> None:
        for lane, order in orders.items():
            worker = self._lanes.worker_of(lane)
            line = self._lines[self._owners[worker]]
            own = line.own_lane(lane)
            if order.cancels:
                if own in line.running:
                    line.unsent.append((own, tuple(order), None))
                continue
            if worker - line.first not in line.started:  # It was idle when its actor was lost.
                assert line.loss is not None
                self._losses[lane] = line.loss
                continue
            cells = self._wires.of(lane, order.is_half).pack_order() if self._wires else None
            line.unsent.append((own, tuple(order), cells))
            line.running[own] = order.is_half
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        for line in self._lines:
            if line.running and line.request is None:
                self._transmit(line, self._next_request(line))

    def _next_request(self, line: _Line) -> Request:
        has_env_lanes = is_env_lane(next(iter(line.running)))
        first_ready = self._first_ready or has_env_lanes or any(line.running.values())
        has_free = has_env_lanes or (first_ready and len(line.running) < LANES * line.size)
        request = Request(
            epoch=self._epoch,
            starts=line.starts,
            plan=None if line.has_plan else self._plan,
            orders=line.unsent,
            every=not first_ready,
            patience=_PATIENCE_WITH_FREE_WORKERS if has_free else _PATIENCE,
        )
        line.starts = []
        line.unsent = []
        line.has_plan = self._plan is not None
        return request

    def _transmit(self, line: _Line, request: Request) -> None:
        assert line.link is not None
        line.request = pickle.dumps(tuple(request))
        line.due_at = None
        if line.link.socket is None:
            self._check_cluster()
            # With a timeout the envs are apart from their actor, so only starting a worker can hold that up.
            if self._step_timeout and not request.starts:
                line.due_at = self._clock() + self._step_timeout + request.patience + _SLACK
        line.link.send(line.request)

    def _check_cluster(self) -> None:
        if not self._placement.connected:
            raise ConnectionError("the Ray cluster of these envs has been shut down")

    def wait(self, every: bool, timeout: float) -> dict[int, Reply]:
        if self._is_closed:
            return {}
        with self._lock:
            self._flush()
            replies, self._losses = self._losses, {}
            asked = {line.link: line for line in self._lines if line.link and line.request is not None}
            if replies or not asked:
                return replies
            if any(link.socket is None for link in asked):
                self._watch_ray_calls(list(asked.values()), replies)
                asked = {link: line for link, line in asked.items() if line is self._lines[line.index]}
            for link in self._waiter.wait_for_replies(list(asked), every, timeout):
                try:
                    self._receive(asked[link], link.receive(), replies)
                except ray.exceptions.RayError as error:
                    self._lose(asked[link], error, replies)
            if replies and any(line.unsent for line in self._lines):
                self._flush()  # The other lane then steps while the caller has these results.
            return replies

    def _watch_ray_calls(self, lines: list[_Line], replies: dict[int, Any]) -> None:
        """A Ray call has no heartbeat, and a new actor may have no node."""
        self._check_cluster()
        now = self._clock()
        for line in lines:
            assert line.link is not None
            if line.due_at and now > line.due_at and not ray.wait([line.link.call], timeout=0)[0]:
                self._lose(line, Silence("it does not answer"), replies)
        if not self.needs_room:
            self._placement.found_room()
        elif now > self._next_room_check and not all(line.has_answered for line in lines):
            self._next_room_check = now + _ROOM_CHECK_SECONDS
            self._placement.check_room()

    def wake(self) -> None:
        """An actor that could take a new order answers every few milliseconds anyway."""

    def step_all(self, timeout: float) -> dict[int, Reply]:
        self.send(dict.fromkeys(range(0, LANES * len(self.spans), LANES), Order()))
        return self.wait(True, timeout)

    def _receive(self, line: _Line, frames: Frames, replies: dict[int, Any]) -> None:
        epoch, packed, inspected = pickle.loads(frames[0])
        if epoch != self._epoch:
            return
        line.request = None
        line.inspected = inspected or line.inspected
        rest = iter(frames[1:])
        for own, reply, results in packed:
            if own not in line.running:  # After an interrupt, the idle lane of a worker that was replaced.
                continue
            lane, is_half = line.drivers_lane(own), line.running.pop(own)
            if results and self._wires:
                self._wires.of(lane, is_half).unpack_results(results, rest)
            replies[lane] = reply
        if not line.has_answered:
            self._placement.found_room()
            self._connect(line)

    def _connect(self, line: _Line) -> None:
        assert line.link is not None
        if self._is_direct:
            silence = min(_LONGEST_SILENCE, (self._step_timeout or _LONGEST_SILENCE) + _SLACK)
            try:
                with contextlib.suppress(ray.exceptions.RayError):  # The next call meets that error again.
                    line.link.connect(self._context, self._placement.needs, silence)
            except ConnectionError as error:
                self._fall_back(str(error))
        line.has_answered = True

    def _fall_back(self, reason: str) -> None:
        if self._is_direct:
            self._is_direct = False
            warnings.warn(
                f"vecrt's steps go through Ray calls, which is several times slower than its direct "
                f"connection: {reason}. Pass direct=False to choose that yourself.",
                stacklevel=2,
            )

    def _lose(self, line: _Line, error: BaseException, replies: dict[int, Any]) -> None:
        assert line.link is not None and line.request is not None
        self._check_cluster()
        line.link.close()
        departure = self._actors.lose(line.link.actor, error)
        if departure.kind == "false start":
            line.link = Link(self._actors.launch(line.index))
            line.link.send(line.request)
            return
        envs = range(self.spans[line.first].start, self.spans[line.first + line.size - 1].stop)
        kind = WaitTimeout if isinstance(error, Silence) and self._step_timeout else WorkerError
        name = f"the actor of {name_envs(envs)}" if self.names_envs else f"actor {line.index}"
        failure = kind(f"{name} was lost: {departure.cause}")
        loss = Reply(0, b"", failure, is_planned=departure.kind == "drain")
        self._lines[line.index] = _Line(line.index, line.first, line.size, loss)
        replies.update({line.drivers_lane(own): loss for own in line.running})

    def owing(self) -> list[int]:
        with self._lock:
            self._epoch += 1
            self._losses = {}
            for line in self._lines:
                if line.link:
                    line.link.drop_partial_reply()
                line.request = None
                line.has_plan = False
                line.unsent = []
                line.running = {own: False for worker in line.started for own in lanes_of(worker)}
            return [LANES * line.first + own for line in self._lines for own in line.running]

    def release(self, lane: int, part: np.ndarray | None = None) -> None:
        """Replies are in the driver's own memory."""

    def inspect(self, worker: int) -> tuple[int, int]:
        line = self._lines[self._owners[worker]]
        return line.inspected[worker - line.first] if line.inspected else (0, 0)

    def processes(self) -> list[Any]:
        return []

    def close(self, grace: float) -> None:
        self._is_closed = True
        with self._lock:
            lines, self._lines = self._lines, []
            self._wires = None
            self._shares = []
            try:
                if grace and self._placement.connected:
                    are_busy = {
                        line.link: line.request is not None
                        for line in lines
                        if line.link and line.has_answered
                    }
                    # After its envs, a worker waits for their threads, exit handlers and processes.
                    close_envs(are_busy, grace, turns=self._most_envs + 3)
            finally:
                self._actors.end()
                self._context.destroy(0)
