"""A number on a process that all its descendants inherit, also those that start a session of their own.

On Linux it is the soft limit on file locks, which the kernel does not enforce and which no program changes.
Elsewhere it is an environment variable.

As a program, this file waits until its input closes, and then kills the processes whose tags lie between its
two arguments. So it imports nothing of vecrt's.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable

IS_LIMIT = sys.platform == "linux" and not os.environ.get("_VECRT_PORTABLE")
_VARIABLE = "_VECRT_TAG"
_RLIMIT_LOCKS = 10
_KILL = 9
_MOST_SECONDS = 2.0


def set_tag(tag: int) -> None:
    if not IS_LIMIT:
        os.environ[_VARIABLE] = str(tag)
    elif sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError):  # A sandbox may refuse. The process group remains.
            resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.RLIM_INFINITY))


def find(is_wanted: Callable[[int], bool]) -> dict[int, int]:
    """The tags of other processes that still run, by process id."""
    found = _find_limits(is_wanted) if IS_LIMIT else _find_variables(is_wanted)
    found.pop(os.getpid(), None)
    return found


def _find_limits(is_wanted: Callable[[int], bool]) -> dict[int, int]:
    found = {}
    if sys.platform == "linux":
        import resource

        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError, ValueError):
                tag = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
                if is_wanted(tag) and not _has_ended(pid):
                    found[pid] = tag
    return found


def _has_ended(pid: int) -> bool:
    """A zombie's other threads may still hold its files."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        state = file.read().rpartition(b")")[2].split()[0]
    return state in (b"Z", b"X") and len(os.listdir(f"/proc/{pid}/task")) <= 1


def _find_variables(is_wanted: Callable[[int], bool]) -> dict[int, int]:
    import psutil

    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            if is_wanted(tag := int(process.environ().get(_VARIABLE, -1))):
                found[process.pid] = tag
    return found


def kill(search: Callable[[], dict[int, int]]) -> None:
    """Kill until `search` finds nothing: a process may start others, and holds its ports until it is gone."""
    deadline = time.monotonic() + _MOST_SECONDS
    while (found := search()) and time.monotonic() < deadline:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, _KILL)
        time.sleep(0.002)


if __name__ == "__main__":
    os.read(0, 1)
    family_tags = range(int(sys.argv[1]), int(sys.argv[2]))
    kill(lambda: find(lambda tag: tag in family_tags))
