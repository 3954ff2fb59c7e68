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
from vecrt.system import native
from vecrt.worker import progress
from vecrt.worker.errors import Deadlock, WaitTimeout, WorkerError, name_envs
from vecrt.worker.life import Post, end_processes
from vecrt.worker.progress import CLOSE_SECONDS

_CUT_SECONDS = 0.5  # For a worker to go on after an env's `close` was interrupted.
_DEADLOCK_SECONDS = 2.0


class WorkerProcess:
    """Explains a process's death or its silence, and ends it."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._lanes = lanes_of(post.worker)
        self._tree = native.Tree()
        self.process: Any = None
        self._identity: psutil.Process | None = None
        self._seen: tuple[Any, float] = None, 0.0
        self._loss: Reply | None = None
        self._is_ended = False
        native.grow_file(post.log, progress.SIZE)
        self._log_start = os.lseek(post.log.fd, 0, os.SEEK_END)
        page = native.map_file(post.log, progress.SIZE)
        page[:] = 0
        self._cells: Any = page.data.cast("q")

    def start(self, start: Callable[[int, Any], Process]) -> None:
        for lane in self._lanes:
            self._post.signals.forget(lane)
        self.process = start(self._post.worker, self._tree.lifeline)
        self.process.on_terminate = self._allow_leaving
        self._tree.started(self.process.pid)

    def identify(self) -> None:
        """After `start`."""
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
        if self._loss is None and (error := self._fault(now, may_deadlock)):
            self.kill()
            cells, phase = self._cells, self._cells[progress.PHASE]
            journal = bytes(self._post.mailboxes[cells[progress.LANE]].read(cells[progress.JOURNAL]))
            is_in_env = phase in (progress.STEP, progress.RESET, progress.RETRY)
            culprit = self._post.span[cells[progress.INDEX]] if is_in_env else None
            self._loss = Reply(0, journal, error, was_closing=phase == progress.CLOSE, culprit=culprit)
        return self._loss

    def _fault(self, now: float, may_deadlock: bool) -> Exception | None:
        if self.is_gone:
            join_all([self], 0.2, lambda worker: worker.process.exitcode is not None)
            code = self.process.exitcode
            return WorkerError(self._report("is gone" if code is None else native.describe_exit(code)))
        done = [self._post.signals.orders_done(lane) for lane in self._lanes]
        place = done, self._cells[: progress.JOURNAL].tolist()
        if self._seen[0] != place:
            self._seen = place, now
        waited, phase, limit = now - self._seen[1], self._cells[progress.PHASE], self._post.step_timeout
        if limit is not None and phase > progress.IDLE and waited >= limit:
            return WaitTimeout(self._report(f"hung past step_timeout={limit} s", ask=True))
        if phase in progress.CLOSING and waited >= CLOSE_SECONDS:
            return WaitTimeout(self._report(f"hung for {CLOSE_SECONDS} s", ask=True))
        if may_deadlock and waited >= _DEADLOCK_SECONDS and native.is_deadlocked(self.process.pid):
            advice = (
                "A fork has none of the caller's other threads, and the locks that they held stay locked. "
            )
            advice += 'If that is the cause, pass context="forkserver".'
            return Deadlock(f"{self._report('is deadlocked', ask=True)}\n{advice}")
        return None

    def _report(self, how: str, ask: bool = False) -> str:
        span, phase = self._post.span, self._cells[progress.PHASE]
        text = f"the worker of {name_envs(span)} (pid {self.process.pid}) {how}"
        if phase == progress.IDLE:
            text += f" {progress.NAMES[phase]}"
        elif phase in (progress.START, progress.POLICY):
            text += f" during {progress.NAMES[phase]}"
        else:
            text += f" while env {span[self._cells[progress.INDEX]]} was in {progress.NAMES[phase]}"
        log, size = self._post.log, self._log_start
        if ask:
            native.ask_for_stack(self.process.pid)
            for _ in range(25):
                time.sleep(0.02)
                size, before = os.fstat(log.fd).st_size, size
                if size == before > self._log_start:
                    break
        written = native.map_file(log, os.fstat(log.fd).st_size)[self._log_start :][: 1 << 16]
        return f"{text}\n{written.tobytes().decode(errors='replace').strip()}".strip()

    def memory(self) -> int:
        """The resident bytes that it has gained since it started, or 0 once it is gone."""
        with contextlib.suppress(psutil.Error):
            return (
                max(0, self._identity.memory_info().rss - self._cells[progress.INHERITED])
                if self._identity
                else 0
            )
        return 0

    def ask_to_close(self) -> None:
        """Have the worker close its envs and leave. A busy one is interrupted."""
        post = self._post
        if self.process is None or self.process.exitcode is not None:
            return
        if any(map(post.signals.is_busy, self._lanes)):
            self.process.terminate()
        else:
            post.signals.ring([self._lanes[0]], LEAVE)

    @property
    def closing_place(self) -> tuple[int, int] | None:
        """How far it has got with closing: its phase, and the place of the env."""
        phase = self._cells[progress.PHASE]
        return (phase, self._cells[progress.INDEX]) if phase in progress.CLOSING else None

    def cut_off(self, grace: float) -> bool:
        """It has been in one place for `grace` seconds. Returns whether it goes on from there."""
        place, span = self.closing_place, self._post.span
        goes_on = False
        if place is None:
            text = f"the worker of {name_envs(span)} did not stop within {grace:.2g} s"
            text += ", so its envs were not closed"
        elif place[0] == progress.CLOSE:
            self._cells[progress.CUT] = place[1] + 1
            self.process.terminate()
            join_all([self], _CUT_SECONDS, lambda worker: worker.closing_place != place)
            goes_on = self.closing_place != place
            text = f"the `close` of env {span[place[1]]} took more than {grace:.2g} s, so it was cut off"
            if not goes_on and (rest := span[place[1] + 1 :]):
                text += f", and {name_envs(rest)} {'was' if len(rest) == 1 else 'were'} not closed"
        else:
            what = "threads" if place[0] == progress.THREADS else "exit handlers"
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
            self._post.family.end(self._post.span, 0)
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
            elif time.monotonic() >= deadlines[worker] and not worker.is_gone and not worker.cut_off(grace):
                left.remove(worker)
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)


def join_all(
    workers: Iterable[WorkerProcess],
    timeout: float,
    is_done: Callable[[Any], bool] = lambda each: each.is_gone,
) -> None:
    """Wait for processes to end. `Process.join` waits on a pipe that an env's children may hold open."""
    deadline = time.monotonic() + timeout
    for worker in workers:
        pause = 0.0002
        while not is_done(worker) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)
