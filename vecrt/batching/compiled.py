"""The compiled core, or None if it was not built or `VECRT_NO_CORE` is set."""

import importlib.util
import os
from typing import TYPE_CHECKING

__all__ = ["core"]

if TYPE_CHECKING:
    from vecrt import _core as core
elif not os.environ.get("VECRT_NO_CORE") and importlib.util.find_spec("vecrt._core"):
    core = importlib.import_module("vecrt._core")
else:
    core = None
