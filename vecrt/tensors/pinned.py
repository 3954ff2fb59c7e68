"""Copying observations to a GPU straight from the board. This is all the code that only a GPU can run."""

import contextlib
import os
import warnings
from typing import Any

import numpy as np
import torch

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU.


class PinnedBoard:
    """Registers the board's memory with CUDA, so that a copy from it needs no stop in between, and no wait.

    It proves itself: its first batch is compared with a plain copy. After an error or a difference there is
    one warning, and `take` returns None for good, so that the plain way takes over.

    Args:
        memory: The whole board.
        leaves: The observation's arrays in it, each (slots, rows, ...).
    """

    def __init__(self, memory: np.ndarray, leaves: list[np.ndarray], device: torch.device) -> None:
        self._memory = memory
        self._leaves = leaves
        self._device = device
        self._owner = os.getpid()
        self._is_registered = False
        self._has_failed = False
        self._last_copy: Any = None  # A CUDA event that follows the last copy on its stream.

    def take(self, slot: int, rows: slice) -> list[torch.Tensor] | None:
        """Start copying these rows of every leaf. No worker may write to them before `wait` has returned."""
        if self._has_failed:
            return None
        if self._is_registered:
            return self._copy(slot, rows)
        try:
            return self._first_take(slot, rows)
        except Exception as error:
            self._has_failed = True
            self.close()
            warnings.warn(
                f"vecrt cannot copy to {self._device} from pinned memory, so it takes a slower way: {error}",
                stacklevel=2,
            )
            return None

    def _first_take(self, slot: int, rows: slice) -> list[torch.Tensor]:
        with torch.cuda.device(self._device):
            status = torch.cuda.cudart().cudaHostRegister(
                self._memory.ctypes.data, self._memory.nbytes, _PORTABLE
            )
        if int(status):
            self._clear_error()
            raise RuntimeError(f"cudaHostRegister returned {status}")
        self._is_registered = True
        tensors = self._copy(slot, rows)
        for tensor, leaf in zip(tensors, self._leaves):
            if tensor.cpu().numpy().tobytes() != leaf[slot, rows].tobytes():
                raise RuntimeError("its first batch differs from a plain copy")
        return tensors

    def _clear_error(self) -> None:
        """CUDA reports a call's error again at the next kernel. Run one, so that the user's is spared."""
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)

    def _copy(self, slot: int, rows: slice) -> list[torch.Tensor]:
        self.wait()  # The user may have changed streams since.
        tensors = []
        for leaf in self._leaves:
            # One block from the first row to the last: torch would gather every other row on the host.
            block = torch.from_numpy(leaf[slot, rows.start : rows.stop]).to(self._device, non_blocking=True)
            tensors.append(block[:: rows.step].contiguous())
        self._last_copy = torch.cuda.current_stream(self._device).record_event()
        return tensors

    def wait(self) -> None:
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None

    def close(self) -> None:
        """This must come before the memory is unmapped. A forked child has nothing to undo."""
        if self._is_registered and os.getpid() == self._owner:
            self._is_registered = False
            self.wait()
            torch.cuda.cudart().cudaHostUnregister(self._memory.ctypes.data)
