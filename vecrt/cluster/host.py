"""The actor's side of the Ray backend: local workers, whose orders and results pass through it."""

import dataclasses
import os
import pickle
from collections.abc import Sequence
from time import monotonic
from typing import Any

import ray

from vecrt.board.protocol import FAILED, LaneMap, Order, Reply, lanes_of
from vecrt.cluster import direct
from vecrt.cluster.actors import CLEAN_START, Resident, users_variables
from vecrt.cluster.wire import Wires
from vecrt.supervisor.local import LocalBackend
from vecrt.system.clock import SLICE

_NO_ORDER = Order(observes=False)


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


class Host(Resident):
    """Its workers and lanes count from 0.

    `setup` is unpickled by the first `exchange`, which then has any error.
    """

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._backend: Any = None
        self._wires: Any = None
        self._running: dict[int, Order] = {}  # By lane.
        self._started: set[int] = set()
        self._epoch = 0
        self._next_inspection = 0.0

    def _open(self) -> None:
        shares, options, cores = pickle.loads(self._setup)
        # Only a process of its own can be timed out, recycled, or given threads or variables.
        is_apart = shares[1:] or options.step_timeout or options.recycles or options.threads_per_worker
        is_apart = is_apart or any(share.variables for share in shares)
        options = dataclasses.replace(
            options, num_workers=None if is_apart else 0, context=options.context or CLEAN_START
        )
        context = ray.get_runtime_context()  # The workers can then join this cluster, and no other.
        os.environ.update(RAY_ADDRESS=context.gcs_address, RAY_NAMESPACE=context.namespace)
        with users_variables():
            self._backend = LocalBackend(shares, options, cores, is_dedicated=True)
        self._lanes = LaneMap(self._backend.spans)

    def exchange(self, request: bytes) -> list[Any]:
        """Pass on orders, and return the replies as frames: `every` one or the first, or those within
        `patience`.

        A new `epoch` follows an interrupt in the driver, which then expects one reply from every lane.
        """
        epoch, starts, plan, orders, every, patience = pickle.loads(request)
        if self._backend is None:
            self._open()
        backend, running, replies = self._backend, self._running, {}
        if plan is not None:
            self._wires = Wires(backend.open_board(pickle.loads(plan)), backend.spans)
        for worker in starts:
            backend.start(worker)
            self._started.update(lanes_of(worker))
            for lane in [lane for lane in running if self._lanes.worker_of(lane) == worker]:
                del running[lane]
        if epoch != self._epoch:
            self._epoch, owing = epoch, backend.owing()
            running.clear()
            running.update(dict.fromkeys(self._started, _NO_ORDER))
            replies = dict.fromkeys(running.keys() - owing - {order[0] for order in orders}, 0)
        self._pass_on(orders)
        deadline = monotonic() + patience
        while len(replies) < len(running) and (every or not replies):
            for lane, reply in backend.wait(every, min(SLICE, patience)).items():
                replies[lane] = reply
                every = every and type(reply) is not Reply
            if monotonic() > deadline:
                break
        frames: list[Any] = []
        packed = [self._pack(lane, reply, frames) for lane, reply in replies.items()]
        inspected = None
        if starts or monotonic() > self._next_inspection:
            self._next_inspection = monotonic() + SLICE
            inspected = [backend.inspect(worker) for worker in range(len(backend.spans))]
        return [pickle.dumps((epoch, packed, inspected), pickle.HIGHEST_PROTOCOL), *frames]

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
        has_results = order.observes and not has_failed
        return lane, reply, self._wires.of(lane, order.is_half).pack_results(frames) if has_results else None

    def call(self, request: bytes) -> list[bytes]:
        """`exchange` as a Ray call."""
        return list(map(bytes, self.exchange(request)))

    def listen(self, ports: Sequence[int] | None) -> direct.Invitation | str:
        """Returns the reason, if it cannot."""
        if uses_tls():
            return "Ray's TLS is on"
        try:
            self._listener = direct.Listener(ray.util.get_node_ip_address(), ports)
        except OSError as error:
            return str(error)
        return self._listener.invitation

    def serve(self) -> None:
        self._listener.serve(self.exchange)

    def close(self, grace: float) -> None:
        if self._backend:
            self._backend.close(grace)
