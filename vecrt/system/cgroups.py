"""The limits of this process's control groups and of their ancestors, in versions 1 and 2."""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def core_limits(root: Path = _ROOT, own: Path = _OWN) -> Iterator[int]:
    for folder in _folders("cpu", root, own):
        words = _read(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():
            quota, period = words
            yield math.ceil(int(quota) / int(period))


def memory_left(root: Path = _ROOT, own: Path = _OWN) -> Iterator[int]:
    """Each limit, less what the group uses and the kernel cannot take back."""
    for folder in _folders("memory", root, own):
        limit = _read(folder / "memory.max", folder / "memory.limit_in_bytes").strip()
        if limit.isdigit():
            used = int(_read(folder / "memory.current", folder / "memory.usage_in_bytes") or 0)
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            names = ("active_file", "inactive_file")
            cache = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)
            yield max(0, int(limit) - max(0, used - cache))


def _folders(controller: str, root: Path, own: Path) -> Iterator[Path]:
    for line in _read(own).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            folder = Path(path.lstrip("/"))
            top = root / controller if controllers else root
            yield from (top / level for level in (folder, *folder.parents))


def _read(*paths: Path) -> str:
    """The joined text of the files that exist. Each version of cgroups has its own file names."""
    try:
        return " ".join(path.read_text() for path in paths if path.exists())
    except OSError:
        return ""
