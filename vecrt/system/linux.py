"""Linux's own calls. Each optional one has a way round it, since sandboxes such as gVisor refuse some."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import resource
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np

from vecrt.system import cgroups, posix
from vecrt.system.descriptors import Descriptor
from vecrt.system.posix import (  # noqa: F401
    JOB_SIGNALS,
    STOP_SIGNALS,
    Tree,
    allow_descriptors,
    ask_for_stack,
    copy_for_child,
    describe_exit,
    describe_limits,
    give_way,
    has_had_children,
    hold_signals,
    libc,
    map_file,
    offer_stack,
    readable,
    spawn,
    take_signals,
)

START_METHODS = ("fork", "forkserver", "spawn")
HAS_FUTEX = LENDS = True
_MADV_REMOVE = 9
_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_F_SETSIG = 10  # Conda's Python lacks `fcntl.F_SETSIG`.
_FUTEX_CALLS = {"x86_64": "202", "aarch64": "98"}
_FUTEX_PRIVATE = 128
_keeping_gil = ctypes.PyDLL(None)


def usable_cores() -> int:
    """By this process's affinity and its cgroups' quotas."""
    return min([len(affinity() or ()) or posix.usable_cores(), *cgroups.core_limits()])


def usable_memory() -> int:
    return min([posix.usable_memory(), *cgroups.memory_left()])


def resident_bytes() -> int:
    """Reads /proc directly: in a new fork, calling psutil would copy 400 kB of pages."""
    fd = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(fd, 256).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(fd)


def shared_file() -> Descriptor:
    """In memory, and not limited by /dev/shm. Through libc, since conda's Python lacks `os.memfd_create`."""
    fd = libc.memfd_create(b"vecrt", _MFD_CLOEXEC) if hasattr(libc, "memfd_create") else -1
    return Descriptor(fd) if fd >= 0 else posix.shared_file()


def grow_file(file: Descriptor, size: int) -> None:
    if os.fstat(file.fd).st_size < size:
        os.ftruncate(file.fd, size)


def _advise(pages: np.ndarray, advice: int) -> bool:
    return not libc.madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes), advice)


def free_pages(pages: np.ndarray) -> None:
    _advise(pages, _MADV_REMOVE)


def own_pages(pages: np.ndarray) -> bool:
    return _advise(pages, _MADV_POPULATE_WRITE)


class Semaphore:
    """Takes no system call unless one blocks. Named ones would be left in /dev/shm by a killed caller."""

    def __init__(self, file: Descriptor | None = None) -> None:
        self.handles = [file or shared_file()]
        grow_file(self.handles[0], mmap.PAGESIZE)
        self._page = map_file(self.handles[0], mmap.PAGESIZE)
        self._address = ctypes.c_void_p(self._page.ctypes.data)
        if file is None and libc.sem_init(self._address, 1, 0):
            raise OSError("this system has no semaphores that processes can share")
        self.post = functools.partial(_keeping_gil.sem_post, self._address)

    def __reduce__(self) -> tuple[Any, ...]:
        return Semaphore, tuple(self.handles)

    def take(self, timeout: float | None) -> bool:
        if timeout == 0:
            return not _keeping_gil.sem_trywait(self._address)
        if timeout is None:
            return not libc.sem_wait(self._address)
        if hasattr(libc, "sem_clockwait"):
            deadline = _timespec(time.monotonic() + timeout)
            return not libc.sem_clockwait(self._address, time.CLOCK_MONOTONIC, deadline)
        return not libc.sem_timedwait(self._address, _timespec(time.time() + timeout))


def _timespec(seconds: float) -> Any:
    return (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))


def join_tree(lifeline: Descriptor) -> int:
    # The kernel sends the signal, so this works while an env holds the GIL. Unlike PR_SET_PDEATHSIG it
    # follows the caller's process, not the thread that started us, and reaches the env's children.
    posix.lead_group()
    try:
        fcntl.fcntl(lifeline.fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline.fd, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline.fd, fcntl.F_SETFL, os.O_ASYNC)
    except OSError:
        posix.join_tree(lifeline)
    if posix.readable(lifeline, 0):
        os.killpg(0, signal.SIGKILL)
    return lifeline.fd


def handles_sigterm(pid: int) -> bool | None:
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
        if masks := [int(line.split()[1], 16) for line in lines if line.startswith((b"SigIgn", b"SigCgt"))]:
            sigterm_bit = 1 << (signal.SIGTERM - 1)
            return any(mask & sigterm_bit for mask in masks)
    return None


def sleeps() -> int | None:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def affinity() -> set[int] | None:
    with contextlib.suppress(OSError):
        return os.sched_getaffinity(0)
    return None


def set_affinity(cores: set[int] | None) -> None:
    if cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)


def holds_gpu() -> bool:
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")):
                return True
    return False


def is_deadlocked(pid: int) -> bool:
    try:
        calls = [path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/syscall")]
    except OSError:
        return False
    return bool(calls) and all(map(_waits_for_own_thread, calls))


def _waits_for_own_thread(call: list[str]) -> bool:
    """Whether a thread's system call is a wait, with no timeout, on a futex private to its process."""
    if call[0] != _FUTEX_CALLS.get(platform.machine()):
        return False
    _number, _word, operation, _value, timeout = call[:5]
    return bool(int(operation, 16) & _FUTEX_PRIVATE) and timeout == "0x0"
