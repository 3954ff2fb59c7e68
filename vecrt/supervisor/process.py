"""The caller's handle on one worker process."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import psutil

from vecrt.board.protocol import LEAVE, Reply, lanes_of
from vecrt.supervisor.launching import Process, identify, is_running
from vecrt.supervisor.watching import Watchdog
from vecrt.system import native
from vecrt.worker import progress
from vecrt.worker.errors import Deadlock, WaitTimeout, WorkerError, name_envs
from vecrt.worker.life import WorkerSpec, end_processes

_CUT_SECONDS = 0.5  # For a worker to go on after an env's `close` was interrupted.
_DEADLOCK_SECONDS = 2.0
_HAND_OVER_SECONDS = 0.1
_MOST_LOG_BYTES = 1 << 18


class WorkerProcess:
    """Explains a process's death or its silence, and ends it."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._lanes = lanes_of(spec.worker)
        self._tree = native.Tree()
        self.process: Any = None
        self._identity: psutil.Process | None = None
        self._loss: Reply | None = None
        self._is_ended = False
        size = progress.size_for(len(spec.span))
        native.grow_file(spec.log, size)
        self._log_start = os.lseek(spec.log.fd, 0, os.SEEK_END)
        status = progress.Progress(native.map_file(spec.log, size))
        status.page[:] = 0
        self._cells = status.cells
        self._watch = Watchdog(spec.span, status, spec.assignment.step_timeout)

    def start(self, start: Callable[[int, Any], Process]) -> None:
        for lane in self._lanes:
            self._spec.signals.forget(lane)
        self.process = start(self._spec.worker, self._tree.lifeline)
        self.process.on_terminate = self._allow_leaving
        self._tree.started(self.process.pid)

    def identify(self) -> None:
        """Call after `start`, so that a later process with the same id is not mistaken for the worker."""
        if self.process is not None:
            self._identity = identify(self.process.pid)

    def _allow_leaving(self) -> None:
        self._cells[progress.LEAVE] = 1

    @property
    def is_gone(self) -> bool:
        # A caller that ignores SIGCHLD never learns an exit code.
        return self.process is None or self.process.exitcode is not None or not is_running(self._identity)

    def diagnose(self, now: float, may_deadlock: bool) -> Reply | None:
        """Return the loss, if the worker is dead or has been in one env's call for too long."""
        if self._loss is None:
            self._loss = self._find_loss(now, may_deadlock)
        return self._loss

    def _find_loss(self, now: float, may_deadlock: bool) -> Reply | None:
        if self.is_gone:
            join_all([self], 0.2, lambda worker: worker.process.exitcode is not None)
            code = self.process.exitcode
            return self._lose(WorkerError, "is gone" if code is None else native.describe_exit(code))
        orders_done = [self._spec.signals.orders_done(lane) for lane in self._lanes]
        waited = self._watch.seconds_in_place(now, orders_done)
        if hang := self._watch.find_hang(now, waited):
            self._ask_for_stacks()
            return self._lose(WaitTimeout, hang)
        if may_deadlock and waited >= _DEADLOCK_SECONDS and native.is_deadlocked(self.process.pid):
            self._ask_for_stacks()
            advice = (
                "A fork has none of the caller's other threads, and the locks that they held stay locked. "
                'If that is the cause, pass context="forkserver".'
            )
            return self._lose(Deadlock, "is deadlocked", advice)
        return None

    def _ask_for_stacks(self) -> None:
        """Have the worker write its stacks to its log, and wait until the log stops growing."""
        native.ask_for_stack(self.process.pid)
        size = self._log_start
        for _ in range(25):
            time.sleep(0.02)
            before, size = size, os.fstat(self._spec.log.fd).st_size
            if size == before > self._log_start:
                return

    def _lose(self, kind: type[Exception], how: str, advice: str = "") -> Reply:
        """End the worker, and return the reply that explains why."""
        spec, cells = self._spec, self._cells
        log = native.map_file(spec.log, os.fstat(spec.log.fd).st_size)[self._log_start :]
        stacks = log[:_MOST_LOG_BYTES].tobytes().decode(errors="replace").strip()
        suspects = self._watch.suspects(stacks)
        lines = [
            f"the worker of {name_envs(spec.span)} (pid {self.process.pid}) {how} "
            + self._watch.describe(suspects),
            self._watch.stacks_of(suspects, stacks),
            advice,
        ]
        self.kill()
        return Reply(
            flags=0,
            message=bytes(spec.mailboxes[cells[progress.LANE]].read(cells[progress.JOURNAL])),
            loss=kind("\n".join(filter(None, lines))),
            was_closing=progress.CLOSE in suspects.values(),
            suspects=tuple(env for env, phase in suspects.items() if phase in progress.IN_EPISODE),
        )

    def memory(self) -> int:
        """The resident bytes that it has gained since it started, or 0 once it is gone."""
        if self._identity:
            with contextlib.suppress(psutil.Error):
                resident = self._identity.memory_info().rss
                return max(0, resident - self._cells[progress.INHERITED])
        return 0

    def ask_to_close(self) -> None:
        """Have the worker close its envs and leave. A busy one is interrupted."""
        spec = self._spec
        if self.process is None or self.process.exitcode is not None:
            return
        lanes = self._lanes
        if self._cells[progress.EXECUTOR]:  # It listens while its env lanes are busy.
            lanes = lanes[:1]
            join_all([self], _HAND_OVER_SECONDS, lambda _: not spec.signals.is_busy(lanes[0]))
        if any(map(spec.signals.is_busy, lanes)):
            self.process.terminate()
        else:
            spec.signals.ring([self._lanes[0]], LEAVE)

    @property
    def closing_place(self) -> tuple[int, int] | None:
        """How far it has got with closing: its phase, and the place of the env."""
        phase = self._cells[progress.PHASE]
        return (phase, self._cells[progress.INDEX]) if phase in progress.CLOSING else None

    def cut_off(self, grace: float) -> bool:
        """End a phase of closing that has taken `grace` seconds. Returns whether the worker goes on."""
        place, span = self.closing_place, self._spec.span
        goes_on = False
        if place is None:
            text = f"the worker of {name_envs(span)} did not stop within {grace:.2g} s"
            text += ", so its envs were not closed"
        else:
            phase, index = place
            if phase == progress.CLOSE:
                self._cells[progress.CUT] = index + 1
                self.process.terminate()
                join_all([self], _CUT_SECONDS, lambda worker: worker.closing_place != place)
                goes_on = self.closing_place != place
                text = f"the `close` of env {span[index]} took more than {grace:.2g} s, so it was cut off"
                later_envs = span[index + 1 :]
                if later_envs and not goes_on:
                    verb = "was" if len(later_envs) == 1 else "were"
                    text += f", and {name_envs(later_envs)} {verb} not closed"
            else:
                what = "threads" if phase == progress.THREADS else "exit handlers"
                text = f"{what} of {name_envs(span)} ran for more than {grace:.2g} s after `close`"
                text += ", so they were cut off"
        logging.getLogger("vecrt").warning(text)
        if not goes_on:
            self.process.kill()
            join_all([self], 1.0)
        return goes_on

    def kill(self) -> None:
        """End the worker and whatever its envs started, and release its descriptors. It can be repeated."""
        if self._identity is not None and not self.is_gone:
            with contextlib.suppress(psutil.Error):
                end_processes([self._identity, *self._identity.children(recursive=True)])
        self._tree.end(self._identity)
        if self.process is not None:
            join_all([self], 1.0)
            join_all([self], 0.2, lambda worker: worker.process.exitcode is not None)
            self.process.release()
        if not self._is_ended:
            self._spec.family.end(self._spec.span, 0)
            self._is_ended = True


def wait_for_closing(workers: Collection[WorkerProcess], grace: float) -> None:
    """Wait until workers that are closing are gone. Each env, and each later phase, gets `grace` seconds."""
    places = {worker: worker.closing_place for worker in workers}
    deadlines = dict.fromkeys(workers, time.monotonic() + grace)
    left, pause = list(workers), 0.0002
    while left := [worker for worker in left if not worker.is_gone]:
        for worker in list(left):
            if (place := worker.closing_place) != places[worker]:
                places[worker], deadlines[worker] = place, time.monotonic() + grace
            elif time.monotonic() >= deadlines[worker] and not worker.is_gone:
                goes_on = worker.cut_off(grace)
                if not goes_on:
                    left.remove(worker)
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)


def join_all(
    workers: Iterable[WorkerProcess],
    timeout: float,
    is_done: Callable[[WorkerProcess], bool] = lambda worker: worker.is_gone,
) -> None:
    """Wait for processes to end. `Process.join` waits on a pipe that an env's children may hold open."""
    deadline = time.monotonic() + timeout
    for worker in workers:
        pause = 0.0002
        while not is_done(worker) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)
