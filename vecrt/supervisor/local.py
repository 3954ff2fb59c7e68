"""Workers on this machine: processes on shared memory, and at most one in the caller itself."""

import functools
import mmap
import os
from time import monotonic
from typing import Any

import psutil

from vecrt.supervisor import process
from vecrt.supervisor import starting as launch
from vecrt.supervisor.process import WorkerProcess
from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor
from vecrt.system.signals import FileBell, SemaphoreBell, Waiter
from vecrt.worker.board import Board, Plan
from vecrt.worker.factories import Factories
from vecrt.worker.progress import Progress
from vecrt.worker.protocol import DONE, KIND_MASK, LOST, SIZE_SHIFT, WORD_MASK, Order, Reply
from vecrt.worker.server import Server

_CHECK_SECONDS = 0.05
_GATHER_SECONDS = 0.005  # For each worker. No worker is checked meanwhile.
_RETIRE_SECONDS = 3.0


class LocalBackend:
    """A `Backend`. With `inline`, the last worker runs in the caller, during `wait`.

    Unless the caller wants replies `first_ready`, it waits for the workers in turn, which is faster.
    """

    scale_option = "num_workers"

    def __init__(
        self,
        spans: list[range],
        inline: bool,
        first_ready: bool,
        context: str | None = None,
        daemon: bool = True,
        step_timeout: float | None = None,
        cores: int | None = None,
    ) -> None:
        system.allow_descriptors(process.DESCRIPTORS * len(spans))
        self.spans = spans
        self.file = Descriptor(system.anonymous_file())
        self._envs = range(spans[0].start, spans[-1].stop)
        self._context = context
        self._daemon = daemon
        self._step_timeout = step_timeout
        self._threads = max(1, (cores or system.usable_cores()) // len(spans))
        self._workers: dict[int, WorkerProcess] = {}
        self._by_bell: dict[int, tuple[int, FileBell]] = {}
        self._waiter = Waiter() if first_ready or not system.is_linux() else None
        self._next_check = 0.0
        self._inline = len(spans) - 1 if inline else None
        self._server: Server | None = None
        self._inline_order: Order | None = None
        self._board: Board | None = None
        allowed = sorted(system.affinity() or ())
        self._homes = allowed if len(spans) == len(allowed) and not inline else []
        self._residents = {core: worker for worker, core in enumerate(self._homes)}

    def start(self, worker: int, factories: Factories) -> None:
        span = self.spans[worker]
        if worker == self._inline:
            if self._server is not None:
                self._server.close()
            self._server = Server(span, factories, self.open_board, Progress())
            return
        if worker in self._workers:
            self._workers[worker].ask_to_close()
            process.join_all([self._workers[worker]], _RETIRE_SECONDS)
            self._remove(worker)
        method = self._context or launch.default_start_method()
        start = functools.partial(
            launch.launch,
            method,
            span,
            self._envs,
            factories,
            threads=self._threads,
            home=self._homes[worker] if self._homes else None,
            daemon=self._daemon,
        )
        bell = FileBell() if self._waiter else SemaphoreBell()
        self._workers[worker] = WorkerProcess(span, self.file, bell, start)
        if self._waiter and isinstance(bell, FileBell):
            self._by_bell[bell.fileno()] = worker, bell
            self._waiter.add(bell)

    def _remove(self, worker: int) -> None:
        handle = self._workers.pop(worker)
        if self._waiter and isinstance(handle.replies, FileBell):
            del self._by_bell[handle.replies.fileno()]
            self._waiter.remove(handle.replies)
        handle.kill()

    def open_board(self, plan: Plan) -> Board:
        if self._board is None:
            board = Board(plan, self._envs)
            system.resize_file(self.file.fd, board.nbytes)
            self._board = board.attach(mmap.mmap(self.file.fd, 0))
        return self._board

    def send(self, orders: dict[int, Order]) -> None:
        # The worker on the caller's core goes last: once woken, it may take the core for its whole step.
        last = self._residents.get(system.current_core()) if self._residents else None
        for worker, order in orders.items():
            if worker == self._inline:
                self._inline_order = order
            elif worker != last:
                self._workers[worker].send(order)
        if last in orders:
            self._workers[last].send(orders[last])

    def gather(self, pending: dict[int, Order], replies: dict[int, Any]) -> Reply | None:
        if self._inline_order is not None:
            worker, word, message = reply = self._run_inline(self._inline_order)
            if word != DONE:
                return reply
            del pending[worker]
            replies[worker] = message
        for worker, handle in self._workers.items():
            if handle.busy:
                word = handle.replies.take(_GATHER_SECONDS)
                if word & WORD_MASK != DONE:
                    return handle.receive(worker, word) if word else None
                handle.busy = False
                del pending[worker]
                replies[worker] = None if word == DONE else handle.mailbox.read(word >> SIZE_SHIFT)
        return None

    def wait(self, timeout: float | None) -> list[Reply]:
        if self._inline_order is not None:
            return [self._run_inline(self._inline_order)]
        patience = _CHECK_SECONDS if timeout is None else min(timeout, _CHECK_SECONDS)
        replies = []
        if self._waiter:
            for fd, _ in self._waiter.wait(patience):
                worker, bell = self._by_bell[fd]
                replies.append(self._workers[worker].receive(worker, bell.read()))
        else:
            deadline = monotonic() + patience
            for worker, handle in self._workers.items():
                if handle.busy:
                    if word := handle.replies.take(patience):
                        replies.append(handle.receive(worker, word))
                    patience = max(0.0, deadline - monotonic()) if word & KIND_MASK == DONE else 0.0
        if monotonic() > self._next_check:
            replies += self._check()
        return replies

    def _run_inline(self, order: Order) -> Reply:
        assert self._server is not None and self._inline is not None
        self._inline_order = None
        word, parts = self._server.handle(order.word, b"".join(order.parts))
        return self._inline, word, b"".join(parts) or None

    def _check(self) -> list[Reply]:
        """Find busy workers that are dead or hung. An idle one that died is found by its next order."""
        replies: list[Reply] = []
        for worker, handle in list(self._workers.items()):
            if not handle.busy:
                continue
            if word := handle.replies.take(0):
                replies.append(handle.receive(worker, word))
            elif (error := handle.diagnose(self._step_timeout)) is not None:
                self._remove(worker)
                replies.append((worker, LOST, error))
        self._next_check = monotonic() + _CHECK_SECONDS
        return replies

    def inspect(self, worker: int) -> tuple[int, int]:
        if worker == self._inline:
            return os.getpid(), psutil.Process().memory_info().rss
        handle = self._workers.get(worker)
        return (handle.process.pid, handle.memory()) if handle else (0, 0)

    def processes(self) -> list[Any]:
        return [self._workers[worker].process for worker in sorted(self._workers)]

    def close(self, grace: float) -> None:
        try:
            if grace:
                for handle in self._workers.values():
                    handle.ask_to_close()
            if self._server is not None:
                self._server.close()
            process.join_all(self._workers.values(), grace)
        finally:
            for worker in list(self._workers):
                self._remove(worker)
            self._server = self._board = None
            self.file.close()
