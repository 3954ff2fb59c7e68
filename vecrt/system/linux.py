"""Everything that differs between Linux and other POSIX systems."""

import ctypes
import fcntl
import functools
import math
import mmap
import os
import resource
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil


def is_linux() -> bool:
    """Whether to use Linux's own calls. The tests set `_VECRT_PORTABLE` to run the path that macOS takes."""
    return sys.platform == "linux" and not os.environ.get("_VECRT_PORTABLE")


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its cgroup's quota."""
    if not is_linux():
        return os.cpu_count() or 1
    quotas = [
        math.ceil(quota / period) for quota, period in _cgroup_values("cpu.max", "cpu/cpu.cfs_quota_us")
    ]
    return min([len(os.sched_getaffinity(0)), *quotas])


def usable_memory() -> int:
    """The bytes that this process could still get, by the machine and its cgroup's limit."""
    limits = _cgroup_values("memory.max", "memory/memory.limit_in_bytes") if is_linux() else []
    return min([psutil.virtual_memory().available, *(limit for limit, _ in limits)])


def _cgroup_values(unified: str, legacy: str, root: Path = Path("/sys/fs/cgroup")) -> list[tuple[int, int]]:
    """The limits of this process's cgroup and its ancestors, each with its period if it has one."""
    own = next((line[3:] for line in _read(Path("/proc/self/cgroup")) if line.startswith("0::")), "/")
    folder = Path(own.lstrip("/"))
    found = [_read(root / level / unified) for level in (folder, *folder.parents)]
    found.append(_read(root / legacy) + _read(root / "cpu/cpu.cfs_period_us"))
    if not (root / legacy).exists():
        found.pop()
    return [(int(words[0]), int(words[-1])) for words in found if words and words[0].isdigit()]


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def anonymous_file() -> int:
    """Open a file with no name, which vanishes with its last user and is not limited by /dev/shm."""
    if is_linux():
        return os.memfd_create("vecrt")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def resize_file(fd: int, size: int) -> None:
    old = os.fstat(fd).st_size
    os.ftruncate(fd, size)
    if not is_linux():
        # Claim the blocks now: on a full disk this raises, where a write through a mapping is a SIGBUS.
        for start in range(old, size, 1 << 20):
            os.pwrite(fd, bytes(min(1 << 20, size - start)), start)


def free_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Give the pages of a shared file back to the system. They then read as zeros."""
    if is_linux() and size:
        mapping.madvise(mmap.MADV_REMOVE, start, size)


def open_bell() -> tuple[int, ...]:
    """Return descriptors to read and write eight-byte words: the first reads, the last writes."""
    return (os.eventfd(0),) if is_linux() else os.pipe()


def semaphore(
    page: mmap.mmap, offset: int, new: bool
) -> tuple[Callable[[], int], Callable[[], int], Callable[[float | None], int]]:
    """Return `post`, `try_wait` and `wait(timeout)` for a semaphore in `page`. Each gives 0 or -1.

    Linux only. Those of `multiprocess` have names in /dev/shm, which a killed caller would leave behind.
    """
    address = ctypes.byref(ctypes.c_char.from_buffer(page, offset))
    keeps_gil, releases_gil = _libc()
    if new and keeps_gil.sem_init(address, 1, 0):
        raise OSError("this system has no semaphores that processes can share")

    def wait(timeout: float | None) -> int:
        if timeout is None:
            return releases_gil.sem_wait(address)
        deadline = divmod(time.time_ns() + int(timeout * 1e9), 10**9)
        return releases_gil.sem_timedwait(address, (ctypes.c_long * 2)(*deadline))

    return (
        functools.partial(keeps_gil.sem_post, address),
        functools.partial(keeps_gil.sem_trywait, address),
        wait,
    )


@functools.cache
def _libc() -> tuple[ctypes.PyDLL, ctypes.CDLL]:
    return ctypes.PyDLL(None), ctypes.CDLL(None)


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files, if needed, so that `count` more fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = psutil.Process().num_fds() + count + 128
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def sleeps() -> int:
    """How often this thread has blocked; on other systems, the whole process."""
    return resource.getrusage(resource.RUSAGE_THREAD if is_linux() else resource.RUSAGE_SELF).ru_nvcsw


def affinity() -> set[int] | None:
    return os.sched_getaffinity(0) if is_linux() else None


def set_affinity(cores: set[int] | None) -> None:
    if cores:
        os.sched_setaffinity(0, cores)


def current_core() -> int:
    """The core that this thread is on. Linux only."""
    return _libc()[0].sched_getcpu()


def homing(core: int) -> Callable[[], None]:
    """Return a function that moves this thread to `core` if it is elsewhere, and does not pin it there."""
    current = _libc()[0].sched_getcpu

    def go_home() -> None:
        if current() != core and core in (allowed := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)

    return go_home


def die_with(lifeline: int) -> None:
    """Kill this process's group when the other end of the pipe `lifeline` closes."""

    def watch(timeout: int | None) -> None:
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        if poller.poll(timeout):
            os.killpg(0, signal.SIGKILL)

    if not is_linux():
        threading.Thread(target=watch, args=(None,), daemon=True).start()
        return
    # The kernel sends the signal, so this works while an env holds the GIL. Unlike PR_SET_PDEATHSIG it
    # follows the caller's process, not the thread that started us, and reaches the env's children.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watch(0)
