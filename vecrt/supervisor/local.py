"""Workers on this machine: processes on shared memory, and at most one in the caller itself."""

import contextlib
import mmap
import os
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np
import psutil

from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.board.protocol import FAILED, LANES, SIZE_SHIFT, Order, Reply, lanes_of
from vecrt.supervisor.backend import Share, divide, shares_of
from vecrt.supervisor.env_lanes import EnvLaneRouter
from vecrt.supervisor.inline import InlineWorker
from vecrt.supervisor.options import Options
from vecrt.supervisor.process import WorkerProcess, wait_for_closing
from vecrt.supervisor.starting import Starter
from vecrt.system import clock, native, offspring
from vecrt.system.mailbox import Mailbox
from vecrt.system.offspring import Family
from vecrt.system.signals import Signals
from vecrt.worker.factories import Factory
from vecrt.worker.life import WorkerSpec
from vecrt.worker.origin import Origin
from vecrt.worker.progress import CLOSE_SECONDS
from vecrt.worker.requests import Assignment

_DESCRIPTORS = 10  # The most that one worker needs in the caller.
_HAND_OVER_SECONDS = 0.02  # How long `send` waits for a worker to take its last list of orders.
_TURN_SECONDS = 0.002  # For async envs in the caller, between two looks at the other workers.


def count_workers(envs: int, options: Options) -> int:
    wanted = options.num_workers
    if wanted is None:
        wanted = min(native.usable_cores(), options.max_concurrency or envs)
    return max(1, min(envs, wanted))  # With 0 workers, the caller is the one.


def local_backend(factories: Sequence[Factory], options: Options) -> "LocalBackend":
    spans = divide(range(len(factories)), count_workers(len(factories), options))
    return LocalBackend(shares_of(factories, spans, options), options, native.usable_cores())


def _assignment(share: Share, options: Options, family: Family | None) -> Assignment:
    return Assignment(
        span=share.span,
        factories=share.factories,
        streams=share.streams,
        family=family,
        threads=options.threads_per_worker,
        step_timeout=options.step_timeout,
    )


class LocalBackend:
    """A `Backend`. If the caller steps, the last worker runs in the caller, during `wait`.

    `is_dedicated` says that this process is vecrt's own, as a Ray actor is, and not the user's.
    """

    scale_option = "num_workers"
    is_remote = False

    def __init__(
        self, shares: Sequence[Share], options: Options, cores: int, is_dedicated: bool = False
    ) -> None:
        native.allow_descriptors(_DESCRIPTORS * len(shares))
        self.spans = [share.span for share in shares]
        self.file = native.shared_file()
        self._family = Family()
        self._router: EnvLaneRouter | None = None
        self._board: Board | None = None
        self._inline = len(shares) - 1 if options.steps_in_caller else -1
        self._inline_assignment = _assignment(shares[-1], options, self._family if is_dedicated else None)
        self._inline_worker: InlineWorker | None = None
        self._mailboxes = [Mailbox() for _ in range(LANES * len(shares))]
        process_shares = shares[:-1] if options.steps_in_caller else shares
        self._signals = Signals(len(process_shares))
        self._first_lanes = [LANES * worker for worker in range(len(process_shares))]
        # What a step usually gets: 0 from every worker, which is success with no message.
        self._all_ok_replies = {LANES * worker: 0 for worker in range(len(shares))}
        allowed = sorted(native.affinity() or ())
        has_core_each = len(process_shares) == len(allowed) == len(shares)
        homes = allowed if has_core_each else [-1] * len(process_shares)
        origin = Origin.capture()
        threads = max(1, cores // len(shares))
        self._specs = [
            WorkerSpec(
                worker=worker,
                assignment=_assignment(share, options, self._family),
                origin=origin,
                family=self._family,
                variables=share.variables,
                math_threads=threads,
                home=home,
                signals=self._signals,
                board=self.file,
                mailboxes=[self._mailboxes[lane] for lane in lanes_of(worker)],
                log=native.shared_file(),
            )
            for worker, (share, home) in enumerate(zip(process_shares, homes))
        ]
        context = options.context if process_shares else native.START_METHODS[0]
        self._starter = Starter(self._specs, context, options.daemon, options.replaces)
        self._workers: dict[int, WorkerProcess] = {}
        self._clock, self._next_check = clock.RunningClock(), 0.0
        self._lock = threading.RLock()  # Another thread may close.

    def start_all(self) -> None:
        """A page that this process writes between two forks is copied for each, so it does little there."""
        with self._lock:
            self._workers = {spec.worker: WorkerProcess(spec) for spec in self._specs}
            try:
                with self._starter.forking_many():
                    for handle in self._workers.values():
                        handle.start(self._starter.start)
            finally:
                for handle in self._workers.values():
                    handle.identify()
        if self._inline >= 0:
            self.start(self._inline)

    def start(self, worker: int) -> None:
        if self._router:
            self._router.restart(worker)
        if worker == self._inline:
            if self._inline_worker:
                self._inline_worker.close(CLOSE_SECONDS)
            mailboxes = self._mailboxes[-LANES:]
            self._inline_worker = InlineWorker(self._inline_assignment, self.open_board, mailboxes)
            return
        with self._lock:
            if old := self._workers.get(worker):
                old.ask_to_close()
                wait_for_closing([old], CLOSE_SECONDS)
                self._family.end(self.spans[worker], CLOSE_SECONDS)
                old.kill()
            # It is noted before it starts, so that it is never forgotten.
            self._workers[worker] = WorkerProcess(self._specs[worker])
            self._workers[worker].start(self._starter.start)
            self._workers[worker].identify()

    def retry_clean(self, worker: int, error: BaseException) -> bool:
        return worker != self._inline and self._starter.retry_clean(worker, error)

    def open_board(self, plan: Plan) -> Board:
        if self._board is None:
            board = Board(plan)
            native.grow_file(self.file, board.nbytes)
            self._board = board.attach(native.map_file(self.file, board.nbytes))
            if plan.executor:
                self._router = EnvLaneRouter(self.spans)
        return self._board

    def send(self, orders: dict[int, Order]) -> None:
        router = self._router
        if router is None:
            self._ring(orders)
            return
        router.accept(orders)
        self._ring(router.next_orders())
        deadline = monotonic() + _HAND_OVER_SECONDS
        while router.has_unsent and (left := deadline - monotonic()) > 0:
            self._exchange(router, every=False, timeout=left)

    def _ring(self, orders: dict[int, Order]) -> None:
        usual: tuple[list[int], list[int]] = [], []  # The lanes whose word is 0, and those whose word is 1.
        for lane, order in orders.items():
            word = int(order.is_half)
            if order.message:
                word |= self._mailboxes[lane].write([order.message]) << 1
            if self._inline_worker and lane // LANES == self._inline:
                self._inline_worker.ring(lane, word)
            elif order.message:
                self._signals.ring([lane], word)
            else:
                usual[word].append(lane)
        if usual[0]:
            self._signals.ring(usual[0], 0)
        if usual[1]:
            self._signals.ring(usual[1], 1)

    def wait(self, every: bool, timeout: float) -> dict[int, Any]:
        router = self._router
        if router is None:
            return self._collect(every, timeout)
        self._ring(router.next_orders())
        self._exchange(router, every and not router.has_running, 0 if router.replies else timeout)
        replies, router.replies = router.replies, {}
        return replies

    def _exchange(self, router: EnvLaneRouter, every: bool, timeout: float) -> None:
        router.note_replies(self._collect(every, timeout))
        self._ring(router.next_orders())
        if monotonic() > self._next_check:  # Only now is a lane busy for as long as any env's is.
            router.note_replies(self._find_losses())

    def _collect(self, every: bool, timeout: float) -> dict[int, Any]:
        inline = self._inline_worker
        if inline and inline.is_busy:
            own = inline.collect(min(timeout, _TURN_SECONDS) if self._specs else timeout)
            may_block = every and not inline.is_busy and not any(word & FAILED for word in own.values())
            replies: dict[int, Any] = self._signals.collect(every, timeout if may_block else 0) | own
        else:
            replies = self._signals.collect(every, timeout)
        if any(replies.values()):
            replies = self._replies(replies)
        if self._router is None and monotonic() > self._next_check:
            replies |= self._find_losses()
        if self._family.flag[0] == offspring.UNWATCHED:
            self._keep_watch()
        return replies

    def wake(self) -> None:
        inline = self._inline_worker
        if inline:
            inline.wake()
        with contextlib.suppress(AttributeError, IndexError, OSError):  # Another thread has closed it.
            self._signals.wake()

    def step_all(self, timeout: float) -> dict[int, Any] | None:
        if self._router:
            self.send(dict.fromkeys(self._all_ok_replies, Order()))
            return self.wait(True, timeout)
        self._signals.ring(self._first_lanes, 0)
        if self._inline_worker:
            self._inline_worker.ring(LANES * self._inline, 0)
            replies = self._collect(True, timeout)
            return None if replies == self._all_ok_replies else replies
        words = self._signals.collect(True, timeout)
        if self._family.flag[0] == offspring.UNWATCHED:
            self._keep_watch()
        return None if words == self._all_ok_replies else self._replies(words)

    def _keep_watch(self) -> None:
        with self._lock:
            self._family.keep_watch()

    def _replies(self, words: dict[int, int]) -> dict[int, Any]:
        return {lane: word and self._reply(lane, word) for lane, word in words.items()}

    def _reply(self, lane: int, word: int) -> Any:
        size, flags = divmod(word, 1 << SIZE_SHIFT)
        message = self._mailboxes[lane].read(size)
        return Reply(flags, message) if flags else message

    def _find_losses(self) -> dict[int, Reply]:
        """Find the busy lanes whose worker has died or hangs. An idle one is found by its next order."""
        losses, now = {}, self._clock()
        with self._lock:
            for worker, handle in self._workers.items():
                busy = list(filter(self._signals.is_busy, lanes_of(worker)))
                if busy and (loss := handle.diagnose(now, self._starter.may_deadlock)):
                    for lane in busy:
                        self._signals.forget(lane)
                        losses[lane] = loss
        self._next_check = monotonic() + clock.SLICE
        return losses

    def owing(self) -> list[int]:
        if self._inline_worker:
            self._inline_worker.forget_orders()
        self._signals.ring_again()
        owing = self._signals.owing()
        return self._router.start_over(owing) if self._router else owing

    def release(self, lane: int, part: np.ndarray | None = None) -> None:
        if part is None:
            self._mailboxes[lane].release()
            return
        memory = part.reshape(-1).view(np.uint8)
        start = -memory.ctypes.data % mmap.PAGESIZE
        whole_pages = max(0, len(memory) - start) // mmap.PAGESIZE
        native.free_pages(memory[start : start + whole_pages * mmap.PAGESIZE])

    def inspect(self, worker: int) -> tuple[int, int]:
        if worker == self._inline:
            return os.getpid(), psutil.Process().memory_info().rss
        handle = self._workers.get(worker)
        return (handle.process.pid, handle.memory()) if handle and handle.process else (0, 0)

    def processes(self) -> list[Any]:
        return [handle.process for _, handle in sorted(self._workers.items()) if handle.process]

    def close(self, grace: float) -> None:
        with self._lock:
            workers, self._workers = self._workers.values(), {}
            specs, self._specs = self._specs, []
            try:
                if grace:
                    for handle in workers:
                        handle.ask_to_close()
                if self._inline_worker:
                    self._inline_worker.close(grace)
                if grace:
                    wait_for_closing(workers, grace)
                    self._family.end(range(self.spans[0].start, self.spans[-1].stop), grace)
            finally:
                for handle in workers:
                    handle.kill()
                self._family.end(range(self.spans[0].start, self.spans[-1].stop), 0)
                self._family.close()
                self._starter.close()
                self._signals.close()
                for mailbox in self._mailboxes:
                    mailbox.close()
                for file in (self.file, *[spec.log for spec in specs]):
                    file.close()
                self._inline_worker = self._board = self._router = None
