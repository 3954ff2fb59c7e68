"""The caller's handle on one worker process."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor
from vecrt.system.mailbox import Mailbox
from vecrt.system.signals import Bell, FileBell, SemaphoreBell
from vecrt.worker import progress
from vecrt.worker.errors import WaitTimeout, WorkerError, name_envs
from vecrt.worker.life import STACK_SIGNAL, Channel, end_processes
from vecrt.worker.protocol import CLOSE, SIZE_SHIFT, Order, Reply

DESCRIPTORS = 10  # The most that one worker needs in the caller.


class WorkerProcess:
    """Sends orders to a process, and explains its death or its silence."""

    def __init__(
        self, span: range, board: Descriptor, replies: Bell, start: Callable[[Channel], Any]
    ) -> None:
        self.span = span
        self.orders = SemaphoreBell() if system.is_linux() else FileBell()
        self.replies = replies
        self.mailbox = Mailbox(Descriptor(system.anonymous_file()))
        self._log = Descriptor(system.anonymous_file())
        os.write(self._log.fd, bytes(progress.FORMAT.size))
        far_end, self._lifeline = map(Descriptor, os.pipe())
        self.process = start(Channel(self.orders, self.replies, self.mailbox.file, self._log, far_end, board))
        far_end.close()
        self._identity: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._identity = psutil.Process(self.process.pid)
        self.busy = False
        self._sent = 0
        self._seen: tuple[Any, float] = (None, 0.0)

    def send(self, order: Order) -> None:
        self.busy = True
        self._sent += 1
        self.orders.ring(
            order.word | self.mailbox.write(order.parts) << SIZE_SHIFT if order.parts else order.word
        )

    def receive(self, worker: int, word: int) -> Reply:
        """Return the reply whose `word` the bell has passed."""
        self.busy = False
        size = word >> SIZE_SHIFT
        return worker, word, self.mailbox.read(size) if size else None

    def diagnose(self, step_timeout: float | None) -> Exception | None:
        """Return the error to report if the worker is dead, or has been in one env's call for too long."""
        code = self.process.exitcode
        phase, index = progress.FORMAT.unpack(os.pread(self._log.fd, progress.FORMAT.size, 0))
        if code is not None:
            # A worker leaves with 128 plus the signal's number when it is told to terminate.
            number = signal.SIGTERM if code == 128 + signal.SIGTERM else -code
            known = number in signal.Signals.__members__.values()
            how = f"was killed by {signal.Signals(number).name}" if known else f"exited with code {code}"
            return WorkerError(self._report(phase, index, how))
        now = time.monotonic()
        if self._seen[0] != (self._sent, phase, index):
            self._seen = (self._sent, phase, index), now
        if step_timeout is None or phase < progress.IDLE or now - self._seen[1] < step_timeout:
            return None
        self._dump_stack()
        return WaitTimeout(self._report(phase, index, f"hung past step_timeout={step_timeout} s"))

    def _dump_stack(self) -> None:
        self._signal(STACK_SIGNAL)
        size = progress.FORMAT.size
        for _ in range(25):
            time.sleep(0.02)
            size, before = os.fstat(self._log.fd).st_size, size
            if size == before > progress.FORMAT.size:
                return

    def _report(self, phase: int, index: int, how: str) -> str:
        text = f"the worker of {name_envs(self.span)} (pid {self.process.pid}) {how}"
        if phase == progress.IDLE:
            text += f" {progress.NAMES[phase]}"
        elif phase == progress.START:
            text += f" during {progress.NAMES[phase]}"
        else:
            text += f" while env {self.span[index]} was in {progress.NAMES[phase]}"
        stack = os.pread(self._log.fd, 1 << 16, progress.FORMAT.size).decode(errors="replace").strip()
        return f"{text}\n{stack}" if stack else text

    def memory(self) -> int:
        """Resident bytes, or 0 once the process is gone."""
        with contextlib.suppress(psutil.Error):
            return self._identity.memory_info().rss if self._identity else 0
        return 0

    def _signal(self, number: int) -> None:
        if self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def ask_to_close(self) -> None:
        """Have the worker close its envs and leave. A busy one is interrupted."""
        if self.busy:
            self._signal(signal.SIGTERM)
        else:
            self.orders.ring(CLOSE)

    def kill(self) -> None:
        """End the worker and whatever its envs started, and release its descriptors."""
        pid = self.process.pid
        if self._identity is not None and self.process.exitcode is None:
            with contextlib.suppress(psutil.Error):
                end_processes([self._identity, *self._identity.children(recursive=True)])
        # A group's id is not given out again while it has members, unless a new process has taken the pid.
        if not psutil.pid_exists(pid) or (self._identity is not None and self._identity.is_running()):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        join_all([self], 1.0)
        for resource in (self.mailbox, self.orders, self.replies, self._log, self._lifeline):
            resource.close()
        if self.process.exitcode is not None:
            # `Process.close` would also free the pipes, but then `is_alive` and `exitcode` raise.
            self.process.join()
            self.process._popen.close()


def join_all(workers: Iterable[WorkerProcess], timeout: float) -> None:
    """Wait for processes to end. `Process.join` waits on a pipe that an env's children may hold open."""
    deadline = time.monotonic() + timeout
    for worker in workers:
        pause = 0.0002
        while worker.process.exitcode is None and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)
