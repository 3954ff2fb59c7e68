"""What any POSIX system offers. macOS runs on this, and `linux` improves on parts of it."""

import contextlib
import ctypes
import faulthandler
import functools
import mmap
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil

from vecrt.system.descriptors import Descriptor
from vecrt.system.pages import Pages

START_METHODS = ("spawn", "fork", "forkserver")  # The default comes first.
HAS_FUTEX = False
LENDS = False  # Whether a new private mapping is known to show a file's current contents.
# What schedulers and terminals send to a whole job. It is for the caller to act on them.
JOB_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
STOP_SIGNALS = JOB_SIGNALS[1:]
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def copy_for_child(number: int) -> Descriptor:
    """Duplicate a descriptor or handle of `multiprocessing`'s, as one that `spawn` can pass on."""
    return Descriptor(os.dup(number))


def usable_cores() -> int:
    return os.cpu_count() or 1


def usable_memory() -> int:
    """The bytes that this process could still get."""
    return psutil.virtual_memory().available


def resident_bytes() -> int:
    """The resident memory of this process."""
    return psutil.Process().memory_info().rss


def shared_file() -> Descriptor:
    """Open a file with no name, which vanishes with its last user."""
    with tempfile.TemporaryFile() as file:
        return Descriptor(os.dup(file.fileno()))


def grow_file(file: Descriptor, size: int) -> None:
    """Claim the blocks now: on a full disk this raises, where a write through a mapping is a SIGBUS."""
    for start in range(os.fstat(file.fd).st_size, size, 1 << 20):
        os.pwrite(file.fd, bytes(min(1 << 20, size - start)), start)


def map_file(file: Descriptor, size: int, offset: int = 0, private: bool = False) -> np.ndarray:
    """Map bytes until their last view is gone. Unlike Python's `mmap`, this holds no descriptor."""
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(Pages(address, size, functools.partial(libc.munmap, address, size)))


def free_pages(pages: np.ndarray) -> None:
    """Give whole pages of a shared file back to the system, where it can take them."""


def own_pages(pages: np.ndarray) -> bool:
    """Turn a private mapping into a real copy, without writing to it. Returns whether that worked."""
    return False


class Semaphore:
    """Shared with the children that get its `handles`."""

    def __init__(self) -> None:
        self.handles = [Descriptor(fd) for fd in os.pipe()]
        os.set_blocking(self.handles[1].fd, False)

    def post(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes its reader all the same.
            os.write(self.handles[1].fd, b"!")

    def take(self, timeout: float | None) -> bool:
        """Returns False if `timeout` seconds pass first, and perhaps when a signal arrives."""
        return readable(self.handles[0], timeout) and bool(os.read(self.handles[0].fd, 1))


def readable(end: Descriptor, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(end.fd, select.POLLIN)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


def give_way() -> None:
    """Let another thread have this core, if one wants it."""
    os.sched_yield()


class Tree:
    """The caller's hold on a worker and all that it starts. They end when it is closed, or the caller dies.

    The worker gets `lifeline`, and passes it to `join_tree`.
    """

    def __init__(self) -> None:
        self.lifeline, self._held = map(Descriptor, os.pipe())

    def started(self, pid: int) -> None:
        self.lifeline.close()

    def end(self, leader: psutil.Process | None) -> None:
        # A group's id is not given out again while it has members, unless a new process has taken the pid.
        if leader is not None and (leader.is_running() or not psutil.pid_exists(leader.pid)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)
        self.lifeline.close()
        self._held.close()


def lead_group() -> None:
    """In a group of its own, a worker misses the terminal's Ctrl-C and can be killed with its children."""
    os.setpgid(0, 0)
    # The terminal would stop this group when a program such as ffmpeg touches it. Programs inherit SIG_IGN.
    for number in (signal.SIGTTOU, signal.SIGTTIN):
        signal.signal(number, signal.SIG_IGN)


def join_tree(lifeline: Descriptor) -> int:
    """In the worker. Returns what `multiprocessing` can wait on for the caller's death."""
    lead_group()

    def watch() -> None:
        readable(lifeline, None)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    return lifeline.fd


def has_had_children() -> bool:
    """Whether this process has started others, as far as the system tells."""
    if resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt:
        return True
    if not hasattr(os, "waitid"):
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def hold_signals(numbers: Sequence[int] = JOB_SIGNALS) -> Callable[[], Any]:
    """Block signals in this thread and in the children that it starts.

    Returns the function that undoes it.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    return lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before)


def take_signals(terminated: Callable[[], None]) -> None:
    """Outlive `JOB_SIGNALS`, and call `terminated` on SIGTERM. Programs do not inherit a handler."""
    signal.set_wakeup_fd(-1)
    for number in JOB_SIGNALS:
        signal.signal(number, lambda number, _: terminated() if number == signal.SIGTERM else None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def handles_sigterm(pid: int) -> bool | None:
    """Whether a process catches or ignores SIGTERM at present, or None if the system does not tell."""
    return None


def offer_stack(log: Descriptor) -> None:
    """Write this process's stack to `log` on `ask_for_stack`, which is only called just before a kill."""
    faulthandler.register(_STACK_SIGNAL, log.fd)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _STACK_SIGNAL)


def describe_exit(code: int) -> str:
    # A worker leaves with 128 plus the signal's number when it is told to terminate.
    number = signal.SIGTERM if code == 128 + signal.SIGTERM else -code
    known = number in signal.Signals.__members__.values()
    return f"was killed by {signal.Signals(number).name}" if known else f"exited with code {code}"


def spawn(
    arguments: list[str], environment: dict[str, str], folder: str | None, handles: Sequence[Any]
) -> "subprocess.Popen[bytes]":
    """Start a new Python that inherits `handles`."""
    fds = [handle.fd for handle in handles]
    return subprocess.Popen([sys.executable, *arguments], env=environment, cwd=folder, pass_fds=fds)


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files, if needed, so that `count` more fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = psutil.Process().num_fds() + count + 128
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard < 0 else min(wanted, hard)  # A negative limit is no limit.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def describe_limits() -> str:
    """The limits that are set on this process, as `ulimit` names them."""
    kinds = {
        "open files (ulimit -n)": resource.RLIMIT_NOFILE,
        "processes (ulimit -u)": resource.RLIMIT_NPROC,
        "bytes of address space (ulimit -v)": resource.RLIMIT_AS,
        "bytes in a file (ulimit -f)": resource.RLIMIT_FSIZE,
    }
    limits = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return ", ".join(f"{limit} {name}" for name, limit in limits.items() if limit != resource.RLIM_INFINITY)


def sleeps() -> int | None:
    """How often this process has blocked, if the system counts that."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def affinity() -> set[int] | None:
    return None


def set_affinity(cores: set[int] | None) -> None:
    pass


def holds_gpu() -> bool:
    """Whether this process has opened a GPU, which a forked child then cannot use."""
    return False


def is_deadlocked(pid: int) -> bool:
    """Whether every thread of a process waits, with no timeout, for another of its own threads."""
    return False
