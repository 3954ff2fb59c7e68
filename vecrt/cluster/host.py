"""The actor's side of the Ray backend: local workers, whose orders and results pass through it."""

import dataclasses
import os
import pickle
from collections.abc import Sequence
from time import monotonic
from typing import Any

import ray

from vecrt.board.protocol import FAILED, Order, Reply
from vecrt.cluster import direct
from vecrt.cluster.actors import CLEAN_START, Resident, users_variables
from vecrt.cluster.wire import Wire
from vecrt.supervisor.clock import SLICE
from vecrt.supervisor.local import LocalBackend


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


class Host(Resident):
    """Its workers count from 0. `setup` is unpickled by the first `exchange`, which then has any error."""

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._backend: Any = None
        self._wires: list[Wire] = []
        self._running: dict[int, bool] = {}  # Whether each worker's order observes.
        self._started: set[int] = set()
        self._epoch = 0
        self._next_inspection = 0.0

    def _open(self) -> None:
        shares, options, cores = pickle.loads(self._setup)
        # Only a process of its own can be timed out, recycled or given variables.
        is_apart = shares[1:] or options.step_timeout or options.recycles or any(x.variables for x in shares)
        options = dataclasses.replace(
            options, num_workers=None if is_apart else 0, context=options.context or CLEAN_START
        )
        with users_variables():
            self._backend = LocalBackend(shares, options, cores)

    def exchange(self, request: bytes) -> list[Any]:
        """Pass on orders, and return the replies as frames: `every` one or the first, or those within
        `patience`.

        A new `epoch` follows an interrupt in the driver, which then expects one reply from every worker.
        """
        epoch, starts, plan, orders, every, patience = pickle.loads(request)
        if self._backend is None:
            self._open()
        backend, running, replies = self._backend, self._running, {}
        if epoch != self._epoch:
            self._epoch, owing = epoch, backend.owing()
            running.update(dict.fromkeys(self._started, False))
            replies = dict.fromkeys(running.keys() - owing - {order[0] for order in orders}, 0)
        if plan is not None:
            board = backend.open_board(pickle.loads(plan))
            self._wires = [Wire(board, span) for span in backend.spans]
        for worker in starts:
            backend.start(worker)
            self._started.add(worker)
        for worker, message, observes, cells in orders:
            if cells:
                self._wires[worker].unpack_order(cells)
            running[worker] = observes
            backend.send({worker: Order(message)})
        deadline = monotonic() + patience
        while len(replies) < len(running) and (every or not replies):
            for worker, reply in backend.wait(every, min(SLICE, patience)).items():
                replies[worker] = reply
                every = every and type(reply) is not Reply
            if monotonic() > deadline:
                break
        frames: list[Any] = []
        packed = []
        for worker, reply in replies.items():
            flags, message, loss, was_closing, _ = reply if type(reply) is Reply else Reply(0, reply)
            has_results = running.pop(worker) and not (loss or flags & FAILED)
            results = self._wires[worker].pack_results(frames) if has_results else None
            packed.append((worker, flags, message and bytes(message), loss, was_closing, results))
        inspected = None
        if starts or monotonic() > self._next_inspection:
            self._next_inspection = monotonic() + SLICE
            inspected = [backend.inspect(worker) for worker in range(len(backend.spans))]
        return [pickle.dumps((epoch, packed, inspected), pickle.HIGHEST_PROTOCOL), *frames]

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
