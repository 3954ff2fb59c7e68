"""Holding back a signal until a run is between two updates."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from vecrt.system import native


@contextlib.contextmanager
def deferred_signals(is_wanted: bool) -> Iterator[list[int]]:
    """Yields a list that gets the first signal to stop.

    It takes effect at the end, and a second Ctrl-C at once.
    """
    defers = is_wanted and threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, *native.STOP_SIGNALS) if defers}
    before = {number: handler for number, handler in before.items() if handler not in (signal.SIG_IGN, None)}
    caught: list[int] = []

    def catch(number: int, _: Any) -> None:
        if number == signal.SIGINT:
            signal.signal(number, before[signal.SIGINT])
            with contextlib.suppress(RuntimeError):  # The handler may have interrupted a write.
                print("saving after this update; Ctrl-C again stops at once", file=sys.stderr)
        caught.append(number)

    for number in before:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    for each in dict.fromkeys(caught):
        signal.raise_signal(each)
