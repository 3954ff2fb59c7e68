"""The caller's side of the Ray backend."""

import mmap
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from vecrt.batching import pickling
from vecrt.cluster.host import Host, action_rows, result_rows
from vecrt.cluster.placement import FALSE_STARTS, Needs, Placement, explain_loss, never_ran
from vecrt.supervisor.backend import divide
from vecrt.vector.options import Options
from vecrt.worker.board import Board, Plan
from vecrt.worker.errors import name_envs
from vecrt.worker.factories import Factories
from vecrt.worker.protocol import LOST, Order, Reply

_HOST = ray.remote(Host)
# An actor takes one call at a time, so it answers this often even if its workers do not: then it can be
# closed, or given orders for the workers that are free.
_PATIENCE, _PATIENCE_WITH_FREE_WORKERS = 0.5, 0.005


@dataclass(eq=False)
class _Actor:
    """One bundle, and what its present actor has been told. Workers count from its `first`."""

    index: int
    first: int
    spans: list[range]
    inspected: list[tuple[int, int]]
    handle: Any = None
    birth: Any = None
    false_starts: int = 0
    message: bytes = b""
    call: Any = None
    answered: bool = False
    has_plan: bool = False
    started: set[int] = field(default_factory=set)
    starts: dict[int, Factories] = field(default_factory=dict)
    unsent: list[tuple[int, tuple[Any, ...], bytes | None]] = field(default_factory=list)
    running: dict[int, Order] = field(default_factory=dict)
    loss: Exception | None = None


class RayBackend:
    """A `Backend` with one worker for each CPU of each actor, and one message per actor each way.

    With `hurry` an actor returns each worker's reply at once, where it would wait for all of them.
    """

    scale_option = "num_actors"

    def __init__(self, n: int, needs: Needs, options: Options, hurry: bool) -> None:
        self._placement = Placement(needs, n)
        self._needs, self._options, self._hurry = needs, options, hurry
        self.spans: list[range] = []
        self._actors: list[_Actor] = []
        for index, share in enumerate(divide(range(n), self._placement.count)):
            spans = divide(share, min(needs.cores, len(share)))
            self._actors.append(_Actor(index, len(self.spans), spans, [(0, 0)] * len(spans)))
            self.spans += spans
        self._owners = [actor for actor in self._actors for _ in actor.spans]
        self._board: Board | None = None
        self._losses: list[Reply] = []

    def start(self, worker: int, factories: Factories) -> None:
        actor = self._owners[worker]
        factories.prepare()
        if actor.handle is None:
            self._launch(actor)
        actor.starts[worker - actor.first] = factories
        actor.started.add(worker - actor.first)

    def _launch(self, actor: _Actor) -> None:
        options = self._options
        # Only a process of its own can be timed out or recycled.
        inline = len(actor.spans) == 1 and options.step_timeout is None and not options.recycles
        arguments = actor.spans, inline, self._hurry, options.step_timeout, self._needs.cores
        actor.handle = self._placement.launch(_HOST, actor.index, *arguments)
        actor.birth = actor.handle.__ray_ready__.remote()

    def open_board(self, plan: Plan) -> Board:
        board = Board(plan, range(self.spans[-1].stop))
        self._board = board.attach(mmap.mmap(-1, board.nbytes))
        return board

    def send(self, orders: dict[int, Order]) -> None:
        for worker, order in orders.items():
            self._queue(worker, order)
        self._flush()

    def _queue(self, worker: int, order: Order) -> None:
        actor = self._owners[worker]
        own = worker - actor.first
        if own not in actor.started:  # It was idle when its actor was lost.
            self._losses.append((worker, LOST, actor.loss))
            return
        rows = action_rows(self._board, self.spans[worker], order) if self._board else None
        fields = order.word, [b"".join(order.parts)] if order.parts else (), *order[2:]
        actor.unsent.append((own, fields, None if rows is None else rows.tobytes()))
        actor.running[own] = order

    def _flush(self) -> None:
        if not self._placement.connected:
            raise ConnectionError("the Ray cluster of these envs has been shut down")
        for actor in self._actors:
            if actor.running and actor.call is None:
                plan = self._board.plan if self._board and not actor.has_plan else None
                actor.has_plan = self._board is not None
                free = self._hurry and len(actor.running) < len(actor.spans)
                patience = _PATIENCE_WITH_FREE_WORKERS if free else _PATIENCE
                message = actor.starts, plan, actor.unsent, self._hurry, patience
                # A plan's spaces may be classes from the user's script.
                dumps = pickle.dumps if plan is None else pickling.dumps
                actor.message = dumps(message)
                actor.call = actor.handle.exchange.remote(actor.message)
                actor.starts, actor.unsent = {}, []

    def gather(self, pending: dict[int, Order], replies: dict[int, Any]) -> None:
        return None

    def wait(self, timeout: float | None) -> list[Reply]:
        self._flush()
        replies, self._losses = self._losses, []
        calls = {actor.call: actor for actor in self._actors if actor.call is not None}
        if replies or not calls:
            return replies
        patience = _PATIENCE if timeout is None else min(timeout, _PATIENCE)
        # One wait for all, since Ray's cost for each is about that of a call.
        ready, _ = ray.wait(list(calls), num_returns=1 if self._hurry else len(calls), timeout=patience)
        for call in ready:
            replies += self._receive(calls[call])
        if not ready and not all(actor.answered for actor in calls.values()):
            self._placement.check_room()
        return replies

    def _receive(self, actor: _Actor) -> list[Reply]:
        call, actor.call = actor.call, None
        try:
            packed, inspected = pickle.loads(ray.get(call))
        except ray.exceptions.RayError as error:
            return self._lose(actor, error)
        if not actor.answered:
            actor.answered = True
            self._placement.found_room()
        actor.inspected = inspected or actor.inspected
        for own, _, _, rows in packed:
            order = actor.running.pop(own)
            if rows is not None:
                self._unpack(actor.spans[own], order, rows)
        return [(actor.first + own, word, message) for own, word, message, _ in packed]

    def _unpack(self, span: range, order: Order, rows: bytes) -> None:
        assert self._board is not None
        seconds = np.frombuffer(rows, np.float64, len(span))
        self._board.seconds[span.start : span.stop] += seconds
        start = seconds.nbytes
        for array in result_rows(self._board, span, order):
            array[...] = np.ndarray(array.shape, array.dtype, rows, start)
            start += array.nbytes

    def _lose(self, actor: _Actor, error: BaseException) -> list[Reply]:
        ray.kill(actor.handle)  # It may only be out of reach, and must not hold its bundle.
        if actor.loss and not actor.answered and actor.false_starts < FALSE_STARTS and never_ran(actor.birth):
            actor.false_starts += 1
            self._launch(actor)
            actor.call = actor.handle.exchange.remote(actor.message)
            return []
        envs = range(actor.spans[0].start, actor.spans[-1].stop)
        loss = explain_loss(f"the actor of {name_envs(envs)}", error)
        fresh = _Actor(actor.index, actor.first, actor.spans, [(0, 0)] * len(actor.spans), loss=loss)
        self._actors[actor.index] = fresh
        self._owners[actor.first : actor.first + len(actor.spans)] = [fresh] * len(actor.spans)
        return [(actor.first + own, LOST, loss) for own in actor.running]

    def inspect(self, worker: int) -> tuple[int, int]:
        actor = self._owners[worker]
        return actor.inspected[worker - actor.first]

    def processes(self) -> list[Any]:
        return []

    def close(self, grace: float) -> None:
        actors, self._actors, self._board = self._actors, [], None
        self._placement.release([actor.handle for actor in actors if actor.answered], grace)
