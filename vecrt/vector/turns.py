"""Several threads and one vector env: a pool lets them take turns, and lockstep refuses the second."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from vecrt.supervisor.supervisor import Supervisor
from vecrt.system.clock import SLICE


class OneThread:
    """Threads may use the envs one after another, but not at the same time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.lock.acquire(False):
            raise self.refusal()
        try:
            return function(*args)
        finally:
            self.lock.release()

    @staticmethod
    def refusal() -> RuntimeError:
        return RuntimeError(
            "another thread is in a call on this vector env, which goes on unharmed. Envs in lockstep take "
            "one thread at a time: use a vecrt.Pool"
        )


class Turns:
    """One thread at a time has the pool. One that waits for the workers steps aside whenever another can act.

    Attributes:
        starved: The threads that wait in `recv` for envs that nobody has sent to yet.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.starved: set[threading.Thread] = set()
        self._supervisor = supervisor
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._arriving: set[int] = set()  # The threads that want the lock.
        self._sleeping: dict[int, Callable[[], bool]] = {}  # By thread, whether it could go on.
        self._is_collecting = False
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._this_thread = threading.local()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not hasattr(self._this_thread, "is_user"):
            self._users.add(threading.current_thread())
            self._this_thread.is_user = True
        me = threading.get_ident()
        try:
            self._arriving.add(me)
            if self._is_collecting:
                self._supervisor.backend.wake()
            with self._lock:
                self._arriving.discard(me)
                try:
                    return function(*args)
                finally:
                    if self._sleeping:
                        self._changed.notify_all()
        finally:
            self._arriving.discard(me)

    def has_other_users(self) -> bool:
        """Whether another thread that has used the pool might still send."""
        others = set(threading.enumerate()) - self.starved - {threading.current_thread()}
        return any(thread in self._users and thread.is_alive() for thread in others)

    def wait_once(self, collect: Callable[..., Any], is_ready: Callable[[], bool], timeout: float) -> None:
        """Within `run`: wait for news from the workers or from another thread, for a short while at most."""
        timeout = min(timeout, SLICE)
        self._is_collecting = True  # First, so that a thread which arrives after the check wakes this one.
        try:
            can_others_go = self._sleeping and any(can_go() for can_go in self._sleeping.values())
            if not (self._arriving or can_others_go or self._supervisor.is_idle):
                collect(timeout, once=True)
                return
        finally:
            self._is_collecting = False
        if can_others_go:
            self._changed.notify_all()
        self._sleep(is_ready, timeout)
        if not self._supervisor.needs_reset:
            collect(0)

    def _sleep(self, is_ready: Callable[[], bool], timeout: float) -> None:
        me, deadline = threading.get_ident(), time.monotonic() + timeout
        self._supervisor.end()
        try:
            self._sleeping[me] = lambda: is_ready() or time.monotonic() >= deadline
            self._changed.wait(timeout)
        finally:
            self._sleeping.pop(me, None)
        self._supervisor.begin()
