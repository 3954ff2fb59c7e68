"""The actor's side of the Ray backend: local workers, whose orders and results pass through it."""

import dataclasses
import logging.handlers
import os
import pickle
import sys
from collections.abc import Sequence
from time import monotonic
from typing import Any

import ray

from vecrt.board.protocol import FAILED, LaneMap, Order, Reply, lanes_of
from vecrt.cluster import direct
from vecrt.cluster.messages import CLOSED, Request
from vecrt.cluster.variables import users_variables, uses_tls
from vecrt.cluster.wire import Wires
from vecrt.supervisor import inline
from vecrt.supervisor.local import LocalBackend
from vecrt.system import native
from vecrt.system.clock import SLICE

_NO_ORDER = Order(observes=False)
CLEAN_START = "forkserver" if "forkserver" in native.START_METHODS else "spawn"  # An actor has Ray's threads.


class Host:
    """Its workers and lanes count from 0.

    `setup` is unpickled by the first `exchange`, which then has any error.
    """

    _backend: LocalBackend  # From the first request on.
    _wires: Wires  # From the request with the plan on.

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._is_open = False
        self._running: dict[int, Order] = {}  # By lane.
        self._started: set[int] = set()
        self._epoch = 0
        self._next_inspection = 0.0

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def _open(self) -> None:
        inline.InlineWorker.may_use_alarm = True
        shares, options, cores = pickle.loads(self._setup)
        # Only a process of its own can be timed out, recycled, or given threads or variables.
        is_apart = len(shares) > 1 or options.step_timeout or options.recycles or options.threads_per_worker
        is_apart = is_apart or any(share.variables for share in shares)
        options = dataclasses.replace(
            options, num_workers=None if is_apart else 0, context=options.context or CLEAN_START
        )
        context = ray.get_runtime_context()  # The workers can then join this cluster, and no other.
        os.environ.update(RAY_ADDRESS=context.gcs_address, RAY_NAMESPACE=context.namespace)
        with users_variables():
            self._backend = LocalBackend(shares, options, cores, is_dedicated=True)
        self._lanes = LaneMap(self._backend.spans)
        self._is_open = True

    def exchange(self, message: bytes) -> list[Any]:
        """Return the frames of the reply."""
        fields = pickle.loads(message)
        if isinstance(fields, float):  # The request to close, which has only the envs' time for that.
            return [CLOSED, *[warning.encode() for warning in self._close(grace=fields)]]
        request = Request(*fields)
        self._prepare(request)
        replies = self._begin_epoch(request) if request.epoch != self._epoch else {}
        self._pass_on(request.orders)
        self._wait(request, replies)
        frames: list[Any] = []
        packed = [self._pack(lane, reply, frames) for lane, reply in replies.items()]
        inspected = None
        if request.starts or monotonic() > self._next_inspection:
            self._next_inspection = monotonic() + SLICE
            inspected = [self._backend.inspect(worker) for worker in range(len(self._backend.spans))]
        return [pickle.dumps((request.epoch, packed, inspected), pickle.HIGHEST_PROTOCOL), *frames]

    def _prepare(self, request: Request) -> None:
        if not self._is_open:
            self._open()
        if request.plan is not None:
            self._wires = Wires(self._backend.open_board(pickle.loads(request.plan)), self._backend.spans)
        for worker in request.starts:
            self._backend.start(worker)
            self._started.update(lanes_of(worker))
            for lane in [lane for lane in self._running if self._lanes.worker_of(lane) == worker]:
                del self._running[lane]

    def _begin_epoch(self, request: Request) -> dict[int, Any]:
        """Returns an empty reply for each lane that would otherwise give none."""
        self._epoch = request.epoch
        owing = self._backend.owing()
        self._running = dict.fromkeys(self._started, _NO_ORDER)
        ordered = {lane for lane, _, _ in request.orders}
        return dict.fromkeys(self._running.keys() - owing - ordered, 0)

    def _wait(self, request: Request, replies: dict[int, Any]) -> None:
        every, deadline = request.every, monotonic() + request.patience
        while len(replies) < len(self._running) and (every or not replies):
            for lane, reply in self._backend.wait(every, min(SLICE, request.patience)).items():
                replies[lane] = reply
                if type(reply) is Reply:  # The driver should hear of a failure at once.
                    every = False
            if monotonic() > deadline:
                return

    def _pass_on(self, orders: list[tuple[int, tuple[Any, ...], bytes | None]]) -> None:
        new: dict[int, Order] = {}
        for lane, fields, cells in orders:
            order = Order(*fields)
            if order.cancels:
                self._backend.send(new)
                self._backend.send({lane: order})
                new = {}
                continue
            new[lane] = self._running[lane] = order
            if cells:
                self._wires.of(lane, order.is_half).unpack_order(cells)
        self._backend.send(new)

    def _pack(self, lane: int, reply: Any, frames: list[Any]) -> tuple[Any, ...]:
        """Return the lane, its reply and its results, of which the large ones are added to `frames`."""
        order = self._running.pop(lane)
        if type(reply) is Reply:
            has_failed = reply.loss is not None or reply.flags & FAILED
            reply = reply._replace(message=bytes(reply.message))
        else:
            has_failed, reply = False, reply and bytes(reply)
        if order.rolls:
            self._backend.release(lane)
        if has_failed or not order.observes:
            return lane, reply, None
        return lane, reply, self._wires.of(lane, order.is_half).pack_results(frames)

    def call(self, request: bytes) -> list[bytes]:
        """`exchange` as a Ray call."""
        return list(map(bytes, self.exchange(request)))

    def listen(self, ports: Sequence[int] | None, shown: bytes, encrypts: bool) -> direct.Invitation | str:
        """Returns the reason, if it cannot."""
        if uses_tls() and not encrypts:
            return "Ray's TLS is on, and `encrypt` is off"
        try:
            self._listener = direct.Listener(ray.util.get_node_ip_address(), ports, shown, encrypts)
        except OSError as error:
            return str(error)
        return self._listener.invitation

    def serve(self) -> None:
        self._listener.serve(self.exchange)

    def _close(self, grace: float) -> list[str]:
        """Returns the warnings, which belong in the driver's log."""
        logged = logging.handlers.BufferingHandler(capacity=sys.maxsize)
        logging.getLogger("vecrt").addHandler(logged)
        if self._is_open:
            self._is_open = False
            self._backend.close(grace)
        return [record.getMessage() for record in logged.buffer]
