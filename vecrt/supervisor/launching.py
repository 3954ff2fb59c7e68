"""Three ways to get a running `multiprocess.Process`: a fork, a new Python, and a fork of a template."""

import base64
import contextlib
import json
import os
import pickle
import socket
import subprocess
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import multiprocess.process
import multiprocess.util
import psutil

from vecrt.system import descriptors, native, openmp
from vecrt.system.descriptors import Descriptor
from vecrt.system.mailbox import Mailbox
from vecrt.worker import template
from vecrt.worker.errors import WorkerError
from vecrt.worker.origin import Origin

_BOOT = """import base64, json, pickle, sys
sys.path[:] = json.loads(sys.argv[1])
mailbox, size = pickle.loads(base64.b64decode(sys.argv[2]))
target, args = pickle.loads(mailbox.read(size))
mailbox.close()
target(*args)
"""


def _do_nothing() -> None:
    pass


class Process(multiprocess.process.BaseProcess):
    """Unlike its base class, this can be started by a daemonic process, and never runs `__main__`."""

    _start_method = None
    on_terminate: Callable[[], Any] = staticmethod(_do_nothing)

    def launch(self, start: Callable[["Process"], Any]) -> "Process":
        """`start` returns the object through which `multiprocess` controls a process."""
        release = native.hold_signals()  # Until the child has its own handlers.
        try:
            self._popen = start(self)
        finally:
            release()
        self._sentinel = getattr(self._popen, "sentinel", None)
        del self._target, self._args, self._kwargs
        return self

    def fork(self, handles: Sequence[Any]) -> "Process":
        from multiprocess.popen_fork import Popen  # Windows has none.

        openmp.prepare_fork()
        with descriptors.inherited(handles):
            return self.launch(Popen)

    def spawn(self, handles: Sequence[Any], origin: Origin, variables: dict[str, str]) -> "Process":
        with contextlib.closing(Mailbox()) as mailbox:
            size = mailbox.write([pickle.dumps((self._target, self._args))])
            flags = multiprocess.util._args_from_interpreter_flags()
            import_path = json.dumps(origin.path)
            where_to_read = base64.b64encode(pickle.dumps((mailbox, size))).decode()
            arguments = [*flags, "-c", _BOOT, import_path, where_to_read]
            environment = origin.environment | variables
            inherited = [*handles, mailbox.file]
            return self.launch(
                lambda _: _Spawned(native.spawn(arguments, environment, origin.folder, inherited))
            )

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        """In a forked child. It does little, since a worker also runs the standard library's `_bootstrap`."""
        multiprocess.process._children = set()
        multiprocess.util._finalizer_registry.clear()
        multiprocess.util._run_after_forkers()
        try:
            self._target(*self._args)
        except SystemExit as exit:
            return exit.code if isinstance(exit.code, int) else 1
        except BaseException:
            traceback.print_exc()
        return 1

    def terminate(self) -> None:
        self.on_terminate()
        super().terminate()

    def release(self) -> None:
        """Free its descriptors. After `close`, `is_alive` and `exitcode` would raise."""
        self.on_terminate = _do_nothing
        self._popen.close()


class _Spawned:
    """A new Python, with the methods through which `multiprocess` controls a process."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child
        self.pid = child.pid
        self.poll = child.poll
        self.terminate = child.terminate
        self.kill = child.kill

    def wait(self, timeout: float | None = None) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        return self._child.returncode

    def close(self) -> None:
        pass


class Template:
    """The caller's end of a `worker.template`. `start(process, handles)` launches the template."""

    def __init__(self, specs: Sequence[Any], start: Callable[[Process, list[Any]], Process]) -> None:
        self._requests, far_end = (Descriptor(end.detach()) for end in socket.socketpair())
        self._tree = native.Tree()
        handles = [handle for spec in specs for handle in (*spec.handles, *spec.factories.handles)]
        process = Process(
            target=template.main, args=(specs, far_end, self._tree.lifeline), name="vecrt-template"
        )
        self._process = start(process, [*handles, far_end, self._tree.lifeline])
        self._tree.started(self._process.pid)
        far_end.close()

    def fork(self, worker: int, lifeline: Descriptor) -> "_Forked":
        answers, far_end = map(Descriptor, os.pipe())
        with (
            contextlib.suppress(ConnectionError),
            socket.socket(fileno=os.dup(self._requests.fd)) as connection,
        ):
            socket.send_fds(connection, [template.REQUEST.pack(worker)], [lifeline.fd, far_end.fd])
        far_end.close()
        return _Forked(answers)

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.join()
        self._process.release()
        self._tree.end(None)


class _Forked:
    """A template's child."""

    def __init__(self, answers: Descriptor) -> None:
        self._answers = answers
        self.sentinel = answers.fd
        self._code: int | None = None
        pid = self._read()
        if pid is None:
            raise WorkerError("no worker can be started: the process that they are forked from has died")
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        self.pid = pid
        self._identity = identify(pid)

    def _read(self) -> int | None:
        answer = os.read(self._answers.fd, template.ANSWER.size)
        return template.ANSWER.unpack(answer)[0] if answer else None

    def poll(self) -> int | None:
        if self._code is None and self._answers.fd >= 0 and native.readable(self._answers, 0):
            self._code = self._read()
            if self._code is None and not is_running(self._identity):
                self._code = 255  # The template died first, so the real exit code is lost.
        return self._code

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.poll() is None and self._answers.fd >= 0 and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._code

    def _signal(self, how: str) -> None:
        if self._identity and self.poll() is None:
            with contextlib.suppress(psutil.Error):
                getattr(self._identity, how)()

    def terminate(self) -> None:
        self._signal("terminate")

    def kill(self) -> None:
        self._signal("kill")

    def close(self) -> None:
        self._answers.close()


def identify(pid: int) -> psutil.Process | None:
    """A handle that is never mistaken for a later process with the same id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def is_running(identity: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return identity is not None and identity.is_running() and identity.status() != psutil.STATUS_ZOMBIE
    return False
