"""The quick way from one env's surroundings to the next one's, where there is no core.

`core/switch.c` does the same. It takes a tenth of the time of the general way in `surroundings`, which on a
cheap env takes as long as the step.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

OWNER, ALERT = range(2)  # The cells of a switch. After an alert, the next switch takes the general way.
NOBODY = -1  # The owner during a switch, which Ctrl-C may interrupt.


class Switch:
    """Swaps the memory of the global generators between two owners that have the usual settings.

    Args:
        memories: Pairs of live bytes, and a copy of those for each owner. The list may grow.
        random_attributes: Those of `random`'s generator, which has none in the usual state.
        folder: The usual working folder.
        bit_generator: NumPy's usual one. `get_bit_generator` returns the present one.
    """

    def __init__(
        self,
        memories: list[tuple[np.ndarray, np.ndarray]],
        cells: np.ndarray,
        is_unusual: np.ndarray,
        random_attributes: dict[str, Any],
        folder: bytes,
        get_bit_generator: Callable[[], Any],
        bit_generator: Any,
    ) -> None:
        self._memories = memories
        # Memory views are read and written several times as fast as arrays.
        self._cells = cells.data
        self._is_unusual = is_unusual.data
        self._views: list[tuple[memoryview, list[memoryview]]] = []
        self._random_attributes = random_attributes
        self._folder = folder
        self._get_bit_generator = get_bit_generator
        self._bit_generator = bit_generator

    def to(self, owner: int) -> bool:
        """Returns False if it takes the general way."""
        cells = self._cells
        old = cells[OWNER]
        if old == owner:
            return True
        if cells[ALERT] or old == NOBODY or self._is_unusual[old] or self._is_unusual[owner]:
            return False
        if self._random_attributes or self._get_bit_generator() is not self._bit_generator:
            return False
        if len(self._views) != len(self._memories):
            self._views = [(live.data, [copy.data for copy in copies]) for live, copies in self._memories]
        for live, copies in self._views:
            copies[old][:] = live
        cells[OWNER] = NOBODY
        for live, copies in self._views:
            live[:] = copies[owner]
        cells[OWNER] = owner
        return True

    def check_folder(self) -> None:
        """Native code changes the folder with no audit event."""
        try:
            has_moved = os.getcwdb() != self._folder
        except FileNotFoundError:
            has_moved = True
        if has_moved:
            self._cells[ALERT] = 1
