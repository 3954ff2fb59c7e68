"""The compiled core, from `core/`. Where a function may return None, that says its input is not usual."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

class Signals:
    """Only on Linux. `system/signals.py` describes the methods."""

    def __init__(self, page: np.ndarray, lanes: int, /) -> None: ...
    def ring(self, lanes: Sequence[int], word: int, /) -> None: ...
    def collect(self, every: bool, timeout: float, /) -> dict[int, int]: ...
    def wake(self) -> None: ...
    def take(self, worker: int, home: int, /) -> tuple[int, int]: ...
    def answer(self, lane: int, word: int, /) -> None: ...

class Switch:
    """`worker/switch.py` describes it, and has the same in Python."""

    def __init__(
        self,
        memories: list[tuple[np.ndarray, np.ndarray]],
        cells: np.ndarray,
        is_unusual: np.ndarray,
        random_attributes: dict[str, Any],
        folder: bytes,
        get_bit_generator: Callable[[], Any],
        bit_generator: Any,
        /,
    ) -> None: ...
    def to(self, owner: int, /) -> bool: ...
    def check_folder(self) -> None: ...

class Stepper:
    def __init__(
        self,
        observation: Any,
        action: Any,
        action_dtypes: tuple[np.dtype[Any], ...],
        rewards: np.ndarray,
        flags: tuple[np.ndarray, ...],
        infos: np.ndarray,
        tasks: np.ndarray,
        slots: np.ndarray,
        seconds: np.ndarray,
        progress: np.ndarray,
        running: object,
        ended: object,
        step_resets: bool,
        switch: object,  # Only the core's own `Switch` is used.
        /,
    ) -> None: ...
    def run(
        self, records: list[Any], start: int, stride: int, general: tuple[Callable[..., Any], ...], /
    ) -> None: ...

def audit(listener: Callable[[str], Any], names: tuple[bytes, ...], /) -> None: ...
def scatter(
    actions: Any, rows: slice | np.ndarray, count: int, views: list[np.ndarray], codes: np.ndarray, /
) -> bool | None: ...
def gather(columns: list[np.ndarray], slots: Any, rows: slice | np.ndarray, /) -> list[np.ndarray]: ...
def gather_infos(column: np.ndarray, slots: Any, rows: slice | np.ndarray, /) -> dict[str, Any] | None: ...
def measure(arrays: Any, /) -> tuple[list[int], int] | None: ...
def cut(block: np.ndarray, lengths: list[int], /) -> list[np.ndarray] | None: ...
def store(target: Any, parts: list[Any], start: int, /) -> int | None: ...
