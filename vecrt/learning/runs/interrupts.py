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
    """Yield a list of the stop signals that arrive, and raise them again when the block ends.

    A second Ctrl-C takes effect at once.
    """
    before: dict[int, Any] = {}  # The handlers to put back.
    if is_wanted and threading.current_thread() is threading.main_thread():
        for stop_signal in (signal.SIGINT, *native.STOP_SIGNALS):
            handler = signal.getsignal(stop_signal)
            if handler not in (signal.SIG_IGN, None):
                before[stop_signal] = handler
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
