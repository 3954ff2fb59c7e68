"""What a worker is doing, kept where the caller can read it after a crash or during a hang."""

import struct
from typing import Any

START, BUILD, CALL, IDLE, STEP, RESET, OBSERVE = range(7)
NAMES = ("start-up", "its constructor", "a call", "between calls", "step", "reset", "its observation")
FORMAT = struct.Struct("qq")


class Progress:
    """Two shared integers: the phase, and the index of the env in its group."""

    def __init__(self, buffer: Any = None) -> None:
        self.cells = memoryview(bytearray(FORMAT.size) if buffer is None else buffer).cast("q")

    def mark(self, phase: int, index: int) -> None:
        self.cells[0] = phase
        self.cells[1] = index
