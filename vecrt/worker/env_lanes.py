"""The worker's end of its env lanes. `supervisor/env_lanes.py` is the caller's, and explains both."""

import functools
import marshal
import threading
from collections.abc import Callable, Sequence

from vecrt.board.protocol import SIZE_SHIFT
from vecrt.system.mailbox import Mailbox
from vecrt.worker.executors.base import Executor

Answer = Callable[[int], None]  # Gives the word of a reply to the lane that asked.


class EnvLaneServer:
    """`handle(place, message)` carries out an env lane's order, and returns its reply's flags and message."""

    def __init__(
        self,
        span: range,
        executor: Executor,
        mailboxes: Sequence[Mailbox],
        handle: Callable[[int, bytes], tuple[int, bytes]],
    ) -> None:
        self._first_env = span.start
        self._executor = executor
        self._inbox, self._outbox = mailboxes
        self._handle = handle
        self._lock = threading.Lock()
        self._replies: list[tuple[int, int, bytes]] = []
        self._answer_fetch: Answer | None = None

    def take_orders(self, size: int, answer: Answer) -> None:
        orders = marshal.loads(self._inbox.read(size))
        answer(0)
        for env, message in orders:
            index = env - self._first_env
            if message is None:
                self._executor.cancel(index)
            else:
                self._executor.start(index, functools.partial(self._carry_out, message))

    def _carry_out(self, message: bytes, index: int) -> None:
        flags, reply = self._handle(index, message)
        if self._executor.is_closing:  # It was cut short for that, which is no fault of its env.
            return
        with self._lock:
            self._replies.append((self._first_env + index, flags, reply))
            self._deliver()

    def fetch(self, answer: Answer) -> None:
        """`answer` is called once there is a reply, from whichever thread has it."""
        with self._lock:
            self._answer_fetch = answer
            if self._replies:
                self._deliver()

    def _deliver(self) -> None:
        answer, self._answer_fetch = self._answer_fetch, None
        if answer is not None:
            replies, self._replies = self._replies, []
            answer(self._outbox.write([marshal.dumps(replies)]) << SIZE_SHIFT)

    def settle(self) -> None:
        """Before an order for the whole worker. After an interrupt, the caller has given up on the others."""
        self._executor.finish_jobs()
        with self._lock:
            self._replies = []
            self._deliver()
