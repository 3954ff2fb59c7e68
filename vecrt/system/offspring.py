"""The processes that envs start: whose each is, giving them time, and ending them."""

import contextlib
import gc
import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from vecrt.system import native, tags

# How many tags a family has. Each env takes two: one for the worker whose first env it is, then its own.
_FAMILY_SIZE = 1 << 24

NO_CHILDREN, UNWATCHED, WATCHED = range(3)


class Family:
    """The workers of one vector env, and all that they start. The caller and each worker have a copy.

    `file` is shared memory with one cell, `flag`. While it is NO_CHILDREN nobody searches for processes.
    """

    def __init__(self, first_tag: int | None = None, file: Any = None) -> None:
        self._first_tag = first_tag or (secrets.randbits(37) + 1) * _FAMILY_SIZE
        self.file = file or native.shared_file()
        native.grow_file(self.file, 1)
        self.flag = native.map_file(self.file, 1).data
        self._tag = 0
        self._sweeper: tuple[subprocess.Popen[bytes], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, (self._first_tag, self.file)

    def tag(self, env: int, is_env: bool) -> None:
        """In a worker: processes that start from now on are this env's, or else those of its worker."""
        tag = self._first_tag + 2 * env + (1 if is_env else 0)
        if tag != self._tag:
            tags.set_tag(tag)
            self._tag = tag

    def note_children(self) -> None:
        if self.flag[0] == NO_CHILDREN:
            self.flag[0] = UNWATCHED

    def look_for_children(self) -> None:
        """In a worker. Ask the system, since Python does not report the children of native code."""
        if self.flag[0] == NO_CHILDREN and native.has_had_children():
            self.note_children()

    def end_those_of_env(self, env: int, grace: float, sleep: Callable[[float], None]) -> None:
        """In a worker: end an env's processes, except `multiprocessing`'s helpers, which all envs share."""
        self.look_for_children()
        tag = self._first_tag + 2 * env + 1

        def search() -> dict[int, int]:
            found = self._find(lambda each: each == tag)
            return {pid: each for pid, each in found.items() if pid not in _shared_helpers()}

        self._wait_and_end(search, grace, sleep)

    def end(self, envs: range, grace: float) -> None:
        """In the caller, once the workers of `envs` are gone: end what is left after `grace` seconds."""
        wanted = range(self._first_tag + 2 * envs.start, self._first_tag + 2 * envs.stop)
        self._wait_and_end(lambda: self._find(wanted.__contains__), grace, time.sleep)

    def _find(self, is_wanted: Callable[[int], bool]) -> dict[int, int]:
        """The tags of the wanted processes, by process id."""
        if self.flag[0] == NO_CHILDREN:
            return {}
        found = tags.find(is_wanted)
        if self._sweeper:  # The sweeper has a tag if the caller has one, as a Ray actor does.
            process, _ = self._sweeper
            found.pop(process.pid, None)
        return found

    def _wait_and_end(
        self, search: Callable[[], dict[int, int]], grace: float, sleep: Callable[[float], None]
    ) -> None:
        deadline, pause = time.monotonic() + grace, 0.002
        while (found := search()) and time.monotonic() < deadline:
            sleep(pause)
            pause = min(1.5 * pause, 0.05)
        if not found:
            return
        names = ", ".join(self._describe(pid, tag) for pid, tag in sorted(found.items()))
        tags.kill(search)
        if grace:
            logging.getLogger("vecrt").warning(
                "these processes ran for more than %.2g s after `close`, so they were ended: %s", grace, names
            )

    def _describe(self, pid: int, tag: int) -> str:
        env, is_env = divmod(tag - self._first_tag, 2)
        name = "a process"
        with contextlib.suppress(psutil.Error, OSError):
            name = psutil.Process(pid).name()
        owner = f"env {env}" if is_env else f"the worker of env {env}"
        return f"{name} (pid {pid}) of {owner}"

    def keep_watch(self) -> None:
        """In the caller: start a small process that ends the family if the caller is killed.

        On Windows each worker's job does that.
        """
        self.flag[0] = WATCHED
        if self._sweeper or sys.platform == "win32":
            return
        tree = native.Tree()
        options = ["-I", "-S"] if tags.IS_LIMIT else ["-P"]
        limits = [str(self._first_tag), str(self._first_tag + _FAMILY_SIZE)]
        process = subprocess.Popen(
            [sys.executable, *options, tags.__file__, *limits],
            stdin=tree.lifeline.fd,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=os.sep,
            start_new_session=True,
        )
        tree.started(process.pid)
        self._sweeper = process, tree

    def close(self) -> None:
        sweeper, self._sweeper = self._sweeper, None
        if sweeper:
            process, tree = sweeper
            process.kill()
            process.wait()
            tree.end(None)
        self.flag = memoryview(bytearray(1))
        self.file.close()


@contextlib.contextmanager
def pipes_closed() -> Iterator[None]:
    """Close the inputs of the children whose `Popen` is dropped in this block, as the end of a process would.

    Many programs finish when their input closes. Dropping a `Popen` does not close it, because `subprocess`
    keeps the object in order to reap the child.
    """
    earlier = set(getattr(subprocess, "_active", None) or ())
    yield
    gc.collect()
    for child in set(getattr(subprocess, "_active", None) or ()) - earlier:
        if child.stdin:
            with contextlib.suppress(OSError):
                child.stdin.close()


def _shared_helpers() -> set[int | None]:
    helpers = set()
    for library in ("multiprocessing", "multiprocess"):
        tracker = getattr(sys.modules.get(f"{library}.resource_tracker"), "_resource_tracker", None)
        server = getattr(sys.modules.get(f"{library}.forkserver"), "_forkserver", None)
        helpers |= {getattr(tracker, "_pid", None), getattr(server, "_forkserver_pid", None)}
    return helpers
