"""Shared files, wake-ups and process trees: all that differs between platforms.

`native` is this platform's module. `posix`, `linux` and `windows` offer the same names, and `posix` documents
them. The tests set `_VECRT_PORTABLE` to take, on Linux, the path that macOS takes.
"""

import os
import sys

if sys.platform == "win32":
    from vecrt.system import windows as native
elif sys.platform == "linux" and not os.environ.get("_VECRT_PORTABLE"):
    from vecrt.system import linux as native
else:
    from vecrt.system import posix as native  # type: ignore[no-redef]

__all__ = ["native"]
