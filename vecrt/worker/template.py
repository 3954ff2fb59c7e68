"""A process that only forks workers, so that a replacement starts from the state that the first one did."""

import contextlib
import os
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

import multiprocess

from vecrt.system import descriptors, native
from vecrt.system.descriptors import Descriptor
from vecrt.worker import life

# A request is a worker's number, with its lifeline and a pipe for the answers: its
# process id or a negative errno, and later its exit code.
REQUEST, ANSWER = struct.Struct("q"), struct.Struct("q")


def main(specs: Sequence[life.WorkerSpec], requests: Descriptor, lifeline: Any) -> None:
    """The job's signals stay blocked here, as the caller blocked them for the start."""
    native.join_tree(lifeline)
    multiprocess.current_process().daemon = False
    children: dict[Any, Descriptor] = {}

    def report_exits(*_: object) -> None:
        for child in list(children):  # This handler may interrupt itself.
            if child.exitcode is not None and (answers := children.pop(child, None)):
                _answer(answers, child.exitcode)

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, report_exits)
    while True:
        with socket.socket(fileno=os.dup(requests.fd)) as connection:
            connection.settimeout(None)
            request, fds, _, _ = socket.recv_fds(connection, REQUEST.size, 2)
        if not request:
            os._exit(0)
        (worker,) = REQUEST.unpack(request)
        own_lifeline, answers = map(descriptors.received, fds)
        release = native.hold_signals([signal.SIGCHLD])
        child = multiprocess.get_context("fork").Process(
            target=_become_worker, args=(specs[worker], own_lifeline, release)
        )
        try:
            with descriptors.inherited([*specs[worker].handles, own_lifeline]):
                child.start()
            children[child] = answers
            _answer(answers, child.pid)
        except OSError as error:
            _answer(answers, -(error.errno or 1))
        del own_lifeline, answers, child
        release()


def _answer(pipe: Descriptor, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe.fd, ANSWER.pack(number))


def _become_worker(spec: life.WorkerSpec, lifeline: Descriptor, release: Callable[[], Any]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    release()
    life.main(spec, lifeline)
