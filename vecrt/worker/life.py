"""The life of a worker process."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from typing import Any, NamedTuple, NoReturn

import multiprocess
import multiprocess.util
import psutil

from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.system import native
from vecrt.system.descriptors import Descriptor
from vecrt.system.mailbox import Mailbox
from vecrt.system.offspring import Family
from vecrt.system.signals import Signals
from vecrt.worker import progress
from vecrt.worker.errors import CutOff
from vecrt.worker.factories import Factories
from vecrt.worker.origin import Origin
from vecrt.worker.requests import Assignment
from vecrt.worker.server import Server


class WorkerSpec(NamedTuple):
    """All that one worker is given. A replacement takes over the spec of the worker that it replaces."""

    worker: int
    assignment: Assignment
    origin: Origin
    family: Family
    variables: dict[str, str]
    math_threads: int
    home: int  # The core that it keeps to, or -1.
    signals: Signals
    board: Descriptor
    mailboxes: list[Mailbox]  # One for each lane.
    log: Descriptor  # Starts with the worker's `Progress`; stack dumps follow.

    @property
    def span(self) -> range:
        return self.assignment.span

    @property
    def factories(self) -> Factories:
        return self.assignment.factories

    @property
    def handles(self) -> list[Any]:
        return [
            *self.signals.handles,
            self.board,
            self.family.file,
            *[mailbox.file for mailbox in self.mailboxes],
            self.log,
        ]


def main(spec: WorkerSpec, lifeline: Any) -> None:
    sentinel = native.join_tree(lifeline)
    multiprocess.current_process().daemon = False  # Lets envs start processes.
    # The standard library's queues, managers and tools count on what it does when a child starts and ends.
    process: Any = multiprocessing.Process(target=_live, args=(spec,), name=f"vecrt-worker-{spec.span.start}")
    process.daemon = False
    process._parent_pid = spec.origin.pid
    sys.exit(process._bootstrap(parent_sentinel=sentinel))


def _live(spec: WorkerSpec) -> None:
    status = _set_up_process(spec)
    server = Server(spec.assignment, functools.partial(_open_board, spec), status, spec.mailboxes)
    code, was_asked = _serve(spec, server)
    native.take_signals(functools.partial(_cut_off_close, status))
    was_asked = was_asked or bool(status.cells[progress.LEAVE])
    server.close(is_watched=was_asked)
    _clean_up(spec, status, was_asked)
    _exit(code, has_executor=server.group.executor is not None)


def _set_up_process(spec: WorkerSpec) -> progress.Progress:
    """Drop what a fork inherits from the caller, and return the page on which the caller watches it."""
    page = native.map_file(spec.log, progress.size_for(len(spec.span)))
    status = progress.Progress(page)
    status.cells[progress.INHERITED] = native.resident_bytes()
    native.take_signals(functools.partial(_on_sigterm, spec.origin, status))
    faulthandler.disable()  # If it is inherited, `enable` would keep a handler that a library has set since.
    faulthandler.enable(spec.log.fd)
    native.offer_stack(spec.log)
    atexit._clear()  # The caller's handlers are the caller's to run.
    spec.origin.adopt(spec.variables, spec.math_threads)
    _forget_event_loop()
    gc.freeze()  # The collector then leaves inherited objects alone, and their pages stay shared.
    return status


def _open_board(spec: WorkerSpec, plan: Plan) -> Board:
    board = Board(plan)
    return board.attach(native.map_file(spec.board, board.nbytes))


def _serve(spec: WorkerSpec, server: Server) -> tuple[int, bool]:
    """Returns the exit code, and whether an order asked the worker to leave."""
    try:
        server.serve(spec.signals, spec.worker, spec.home)
    except SystemExit as exit:
        if isinstance(exit.code, int):
            return exit.code, False
        code = 0 if exit.code is None else 1
        return code, False
    except BaseException as error:
        os.write(spec.log.fd, f"{type(error).__name__}: {error}\n".encode())
        return 1, False
    return 0, True


def _clean_up(spec: WorkerSpec, status: progress.Progress, was_asked: bool) -> None:
    """Deal with the threads, processes and queues that the closed envs have left."""
    spec.family.look_for_children()
    if was_asked:  # Then the caller limits the time.
        _end_as_python_does(status)
    else:  # The caller is waiting for this process to end.
        end_processes(psutil.Process().children(recursive=True))
    for util in (multiprocessing.util, multiprocess.util):
        util._exit_function()  # Queues deliver what they hold.


def _exit(code: int, has_executor: bool) -> NoReturn:
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    if has_executor or any(not thread.daemon for thread in others):
        multiprocess.util._flush_std_streams()
        os._exit(code)  # A thread that an env left running must not keep the worker alive.
    sys.exit(code)


def _forget_event_loop() -> None:
    """A fork inherits the caller's loop, which may be running, as in a notebook. Python 3.12 drops it."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is not None and sys.version_info < (3, 12):
        policy_class = type(asyncio.get_event_loop_policy())
        asyncio.set_event_loop_policy(policy_class())


def _end_as_python_does(status: progress.Progress) -> None:
    status.mark(progress.THREADS, 0)
    threading._shutdown()  # type: ignore[attr-defined]
    status.mark(progress.EXIT, 0)
    atexit._run_exitfuncs()
    gc.collect()
    own = gc.get_objects()  # What the caller made is frozen, and is the caller's to flush.
    for kind in (logging.Handler, io.TextIOWrapper, io.BufferedIOBase):
        streams = [each for each in own if issubclass(type(each), kind)]
        for stream in streams:
            with contextlib.suppress(Exception):  # It may be closed.
                stream.flush()
    for library in (multiprocessing, multiprocess):
        # The caller waits for these with all other children, once this process has closed its pipes.
        library.process._children -= {child for child in library.active_children() if not child.daemon}


def _cut_off_close(status: progress.Progress) -> None:
    cells = status.cells
    if cells[progress.PHASE] == progress.CLOSE and cells[progress.CUT] == cells[progress.INDEX] + 1:
        raise CutOff


def _on_sigterm(origin: Origin, status: progress.Progress) -> None:
    """A scheduler signals the whole job. If the caller handles that, it still needs its workers."""
    caller_handles_it = native.handles_sigterm(origin.pid)
    if caller_handles_it is None:  # The system does not tell, so go by the time when the envs were built.
        caller_handles_it = origin.handles_sigterm
    if status.cells[progress.LEAVE] or not caller_handles_it:
        raise SystemExit(128 + signal.SIGTERM)


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
