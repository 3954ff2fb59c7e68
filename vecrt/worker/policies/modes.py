"""The torch modes that are in force around a call, such as `no_grad` and `autocast`."""

import contextlib
import sys
from typing import Any, NamedTuple


class TorchModes(NamedTuple):
    has_gradients: bool
    autocasts: dict[str, Any]  # By the type of device, the dtype.

    @classmethod
    def capture(cls) -> "TorchModes | None":
        """Returns None if the modes are torch's defaults."""
        torch = sys.modules.get("torch")
        if torch is None or not hasattr(torch, "get_autocast_dtype"):
            return None
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        modes = cls(torch.is_grad_enabled(), {kind: torch.get_autocast_dtype(kind) for kind in kinds})
        return None if modes.has_gradients and not kinds else modes

    def enter(self, stack: contextlib.ExitStack) -> None:
        torch = sys.modules.get("torch")
        if torch is None:  # Then the policy does not use it.
            return
        stack.enter_context(torch.set_grad_enabled(self.has_gradients))
        for kind, dtype in self.autocasts.items():
            stack.enter_context(torch.autocast(kind, dtype))
