"""The compiled core, or None if it was not built or `VECRT_NO_CORE` is set."""

import importlib
import importlib.util
import os
from typing import Any

_is_used = not os.environ.get("VECRT_NO_CORE") and importlib.util.find_spec("vecrt._core")
core: Any = importlib.import_module("vecrt._core") if _is_used else None
