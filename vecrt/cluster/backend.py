"""The driver's side of the Ray backend."""

import contextlib
import dataclasses
import mmap
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np
import ray
import zmq

from vecrt.batching import pickling
from vecrt.board.board import Board, Plan
from vecrt.board.protocol import LANES, LaneMap, Order, Reply, is_env_lane, lanes_of
from vecrt.cluster import direct, objects
from vecrt.cluster.actors import Actor, Actors, Loss
from vecrt.cluster.host import Host, uses_tls
from vecrt.cluster.placement import Needs
from vecrt.cluster.wire import Wires
from vecrt.supervisor.backend import divide, shares_of
from vecrt.supervisor.options import Options
from vecrt.worker.errors import name_envs
from vecrt.worker.factories import Factory, pickle_registry

# An actor takes one request at a time, so it answers this often even if its workers do not: then it can be
# closed, or given orders for the workers that are free.
_PATIENCE, _PATIENCE_WITH_FREE_WORKERS = 0.5, 0.002
_VERDICT_SECONDS = 60.0  # For Ray to say why a connection ended.


@dataclass(eq=False)
class _Line:
    """What the driver has told one actor. Its workers count from `first`, and its own lanes from 0."""

    index: int
    first: int
    size: int
    loss: Loss | None = None  # Of the actor before it.
    actor: Actor | None = None
    socket: Any = None
    call: Any = None  # The pending Ray call: one exchange, or with a socket the loop that serves it.
    request: bytes | None = None  # The one that is not answered yet.
    cut_at: float | None = None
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
    """

    scale_option, file, is_remote = "num_actors", None, True

    def __init__(
        self,
        factories: Sequence[Factory],
        options: Options,
        needs: Needs,
        first_ready: bool,
        is_direct: bool,
        ports: Sequence[int] | None,
    ) -> None:
        self._setups: list[tuple[bytes]] = []
        self._actors = Actors(Host, self._setups.__getitem__, needs, len(factories))
        self._first_ready, self._ports = first_ready or options.max_concurrency is not None, ports
        self._context: Any = zmq.Context() if is_direct else None
        self._is_direct, self._epoch, self._next_check = is_direct, 0, 0.0
        self._wires: Wires | None = None
        self._plan: bytes | None = None
        self._losses: dict[int, Reply] = {}
        self._lines: list[_Line] = []
        self._most_envs = 0  # Of one worker.
        try:
            self._divide(factories, options, needs.cores)
            if ray.util.client.ray.is_connected() or uses_tls():
                self._fall_back("Ray's TLS is on" if uses_tls() else "this is a Ray Client")
        except BaseException:
            self.close(0)
            raise

    def _divide(self, factories: Sequence[Factory], options: Options, cores: int) -> None:
        by_actor = [
            divide(own, min(cores, len(own))) for own in divide(range(len(factories)), self._actors.count)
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
            self._setups.append(
                (pickle.dumps((shares[line.first : line.first + line.size], options, cores)),)
            )
            self._lines.append(line)
            self._owners += [index] * line.size

    def start_all(self) -> None:
        for worker in range(len(self.spans)):
            self.start(worker)

    def start(self, worker: int) -> None:
        line = self._lines[self._owners[worker]]
        line.actor = line.actor or self._actors.launch(line.index)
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
                self._losses[lane] = _reply_for(line.loss)
                continue
            cells = self._wires.of(lane, order.is_half).pack_order() if self._wires else None
            line.unsent.append((own, tuple(order), cells))
            line.running[own] = order.is_half
        self._flush()

    def _flush(self) -> None:
        for line in self._lines:
            if line.running and line.request is None:
                plan, line.has_plan = None if line.has_plan else self._plan, self._plan is not None
                has_env_lanes = is_env_lane(next(iter(line.running)))
                first_ready = self._first_ready or has_env_lanes or any(line.running.values())
                has_free = has_env_lanes or (first_ready and len(line.running) < LANES * line.size)
                patience = _PATIENCE_WITH_FREE_WORKERS if has_free else _PATIENCE
                line.request = pickle.dumps(
                    (self._epoch, line.starts, plan, line.unsent, not first_ready, patience)
                )
                line.starts, line.unsent = [], []
                self._transmit(line)

    def _transmit(self, line: _Line) -> None:
        assert line.actor is not None
        if line.socket is None:
            self._check_cluster()
            line.call = line.actor.handle.call.remote(line.request)
            return
        try:
            line.socket.send(line.request, zmq.NOBLOCK)
        except zmq.Again:
            pass  # The connection has ended, which `wait` finds.

    def _check_cluster(self) -> None:
        if not self._actors.placement.connected:
            raise ConnectionError("the Ray cluster of these envs has been shut down")

    def wait(self, every: bool, timeout: float) -> dict[int, Reply]:
        self._flush()
        replies, self._losses = self._losses, {}
        lines = [line for line in self._lines if line.request is not None]
        if replies or not lines:
            return replies
        sockets = {line.socket: line for line in lines if line.socket is not None}
        has_calls = len(sockets) < len(lines)
        ready = (
            zmq.zmq_poll([(x, zmq.POLLIN) for x in sockets], 0 if has_calls else int(1000 * timeout))
            if sockets
            else []
        )
        for socket, _ in ready:
            frames = [socket.recv()]
            while socket.rcvmore:
                frames.append(socket.recv(copy=False).buffer)
            self._receive(sockets[socket], frames, replies)
        if has_calls or (not ready and timeout) or monotonic() > self._next_check:
            self._wait_for_ray(every, 0 if ready or not has_calls else timeout, replies)
        if replies and any(line.unsent for line in lines):
            self._flush()  # The other lane then steps while the caller has these results.
        return replies

    def wake(self) -> None:
        """An actor that could take a new order answers every few milliseconds anyway."""

    def step_all(self, timeout: float) -> dict[int, Reply]:
        self.send(dict.fromkeys(range(0, LANES * len(self.spans), LANES), Order()))
        return self.wait(True, timeout)

    def _wait_for_ray(self, every: bool, timeout: float, replies: dict[int, Any]) -> None:
        """For the exchanges that are Ray calls, and for news of actors whose sockets are silent."""
        self._check_cluster()
        self._next_check = monotonic() + _PATIENCE
        calls = {line.call: line for line in self._lines if line.request is not None}
        wanted = sum(line.socket is None for line in calls.values()) if every else 1
        # One wait for all, since Ray's cost for each is about that of a call.
        ready = ray.wait(list(calls), num_returns=max(1, wanted), timeout=timeout)[0] if calls else []
        for call, line in calls.items():
            try:
                if call in ready and line.socket is None:
                    self._receive(line, ray.get(call), replies)
                elif call in ready or self._is_cut_for_good(line):
                    ray.get(call, timeout=0)
                    raise ray.exceptions.RayError("its connection was closed")
            except ray.exceptions.RayError as error:
                self._lose(line, error, replies)
        if not ready and not all(line.has_answered for line in calls.values()):
            self._actors.placement.check_room()

    @staticmethod
    def _is_cut_for_good(line: _Line) -> bool:
        if line.socket is None or direct.is_connected(line.socket):
            return False
        line.cut_at = line.cut_at or monotonic()
        return monotonic() - line.cut_at > _VERDICT_SECONDS

    def _receive(self, line: _Line, frames: list[Any], replies: dict[int, Any]) -> None:
        epoch, packed, inspected = pickle.loads(frames[0])
        if epoch != self._epoch:
            return
        line.request, line.inspected, rest = None, inspected or line.inspected, iter(frames[1:])
        for own, reply, results in packed:
            if own not in line.running:  # After an interrupt, the idle lane of a worker that was replaced.
                continue
            lane, is_half = line.drivers_lane(own), line.running.pop(own)
            if results and self._wires:
                self._wires.of(lane, is_half).unpack_results(results, rest)
            replies[lane] = reply
        if not line.has_answered:
            self._actors.placement.found_room()
            self._connect(line)

    def _connect(self, line: _Line) -> None:
        assert line.actor is not None
        with contextlib.suppress(ray.exceptions.RayError):  # The next call meets that error again.
            invitation = self._is_direct and ray.get(line.actor.handle.listen.remote(self._ports))
            if isinstance(invitation, str):
                self._fall_back(invitation)
            elif invitation:
                line.call = line.actor.handle.serve.remote()
                try:
                    line.socket = direct.connect(self._context, invitation)
                except ConnectionError as error:
                    self._fall_back(f"{error}; open ports in the firewall, and pass them as `ports`")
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
        assert line.actor is not None
        envs = range(self.spans[line.first].start, self.spans[line.first + line.size - 1].stop)
        loss = self._actors.lose(line.actor, f"the actor of {name_envs(envs)}", error)
        if loss.kind == "false start":
            line.actor = self._actors.launch(line.index)
            self._transmit(line)
            return
        self._lines[line.index] = _Line(line.index, line.first, line.size, loss)
        if line.socket is not None:
            line.socket.close()
        replies.update({line.drivers_lane(own): _reply_for(loss) for own in line.running})

    def owing(self) -> list[int]:
        self._epoch += 1
        self._losses = {}
        for line in self._lines:
            while line.socket is not None and line.socket.rcvmore:
                line.socket.recv()
            line.request, line.has_plan, line.unsent = None, False, []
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
        context, self._context, self._lines, self._wires = self._context, None, [], None
        if context:
            context.destroy(0)  # That ends the actors' loops.
        # After its envs, a worker waits for their threads, their exit handlers and their processes.
        self._actors.close(grace, turns=self._most_envs + 3)


def _reply_for(loss: Loss | None) -> Reply:
    assert loss is not None
    return Reply(0, b"", loss.error, is_planned=loss.kind == "drain")
