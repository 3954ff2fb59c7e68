"""The life of a worker process."""

import contextlib
import faulthandler
import gc
import mmap
import multiprocessing
import os
import signal
import sys
from typing import NamedTuple, NoReturn

import multiprocess
import numpy as np
import psutil
import threadpoolctl

from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor
from vecrt.system.mailbox import Mailbox
from vecrt.system.signals import Bell, SemaphoreBell
from vecrt.worker import progress
from vecrt.worker.board import Board
from vecrt.worker.factories import Factories
from vecrt.worker.protocol import CLOSE, SIZE_SHIFT
from vecrt.worker.server import Server

STACK_SIGNAL = signal.SIGUSR2
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Channel(NamedTuple):
    """A worker's end of its connection to the caller."""

    orders: Bell
    replies: Bell
    mailbox: Descriptor
    log: Descriptor  # Starts with the worker's `Progress`; stack dumps follow.
    lifeline: Descriptor
    board: Descriptor


class Surroundings(NamedTuple):
    """The caller's state at launch, which a fork server that started earlier does not have."""

    environment: dict[str, str]
    cores: set[int] | None
    streams: dict[int, Descriptor]
    threads: int
    home: int | None  # The core that this worker keeps to.


def main(
    span: range, board_envs: range, factories: Factories, channel: Channel, surroundings: Surroundings
) -> NoReturn:
    _detach(channel)
    _adopt(surroundings)
    gc.freeze()  # The collector then leaves inherited objects alone, and their pages stay shared.
    status = progress.Progress(mmap.mmap(channel.log.fd, progress.FORMAT.size))
    server = Server(
        span, factories, lambda plan: Board(plan, board_envs).attach(mmap.mmap(channel.board.fd, 0)), status
    )
    code = 1
    try:
        _serve(server, channel, surroundings.home)
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException as error:
        os.write(channel.log.fd, f"{type(error).__name__}: {error}\n".encode())
    finally:
        try:
            signal.signal(signal.SIGTERM, _ignore)
            server.close()
            end_processes(psutil.Process().children(recursive=True))
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)  # A thread that an env left running must not keep the worker alive.


def _serve(server: Server, channel: Channel, home: int | None) -> None:
    mailbox = Mailbox(channel.mailbox)
    orders, ring, handle = channel.orders, channel.replies.ring, server.handle
    # With the caller, one more process can run than there are cores. The scheduler evens that out by putting
    # two workers on one core, in a fifth of all steps. Pinning would also bind what the envs start.
    # One that blocks is better off where the scheduler wakes it, since its home may be taken.
    go_home = None if home is None else system.homing(home)
    while True:
        word = orders.take(None)
        if not word:
            continue
        if word == CLOSE:
            return
        if go_home and type(orders) is SemaphoreBell and not orders.spinner.skips:
            go_home()
        size = word >> SIZE_SHIFT
        word, parts = handle(word, mailbox.read(size) if size else None)
        ring(word | mailbox.write(parts) << SIZE_SHIFT if parts else word)


def _detach(channel: Channel) -> None:
    # In a group of its own, the worker misses the terminal's Ctrl-C and can be killed with its children.
    os.setpgid(0, 0)
    system.die_with(channel.lifeline.fd)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, _ignore)
    signal.signal(signal.SIGTERM, _leave)
    faulthandler.disable()  # If it is inherited, `enable` would keep a handler that a library has set since.
    faulthandler.enable(channel.log.fd)
    faulthandler.register(STACK_SIGNAL, channel.log.fd)
    for library in (multiprocess, multiprocessing):
        library.current_process()._config["daemon"] = False  # Lets envs start processes.


def _ignore(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that an env starts."""


def _leave(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _adopt(surroundings: Surroundings) -> None:
    # MPI's variables would make a worker that imports it pose as the caller's rank.
    wanted = {k: v for k, v in surroundings.environment.items() if not k.startswith(("OMPI_", "PMI_"))}
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)
    system.set_affinity(surroundings.cores)
    for fd, stream in surroundings.streams.items():
        os.dup2(stream.fd, fd)
        stream.close()
    np.random.seed()  # A fork would repeat its parent's stream.
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(surroundings.threads)))
        threadpoolctl.threadpool_limits(surroundings.threads)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(surroundings.threads)


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
