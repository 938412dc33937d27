"""The limits that Linux's control groups, as in a container, put on this process."""

import contextlib
import math
import sys
from pathlib import Path

_ROOT = Path("/")
# In versions 2 and 1: the file with the limit on memory, the one with its use, and how `memory.stat` starts its names.
_MEMORY_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def _folders(controller: str, root: Path) -> list[Path]:
    """Returns those of the process's group and of all groups above it."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kinds, group = line.split(":", 2)
            if not kinds or controller in kinds.split(","):  # In a container, its own group may be the top one.
                innermost = Path(group[1:])
                folders += [root / "sys/fs/cgroup" / kinds / path for path in (innermost, *innermost.parents)]
    return folders


def cpu_quota(root: Path = _ROOT) -> int:
    """Returns for how many cores they allow time, rounded up."""
    quotas = [sys.maxsize]
    for folder in _folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Without a quota it is "max", or -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas)


def memory_left(root: Path = _ROOT) -> int:
    """Returns how many more bytes they allow. Memory that holds a file counts as free, since Linux can take it back."""
    left = [sys.maxsize]
    for folder in _folders("memory", root):
        for limit_name, use_name, total in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # Without a limit it is "max".
                limit = int((folder / limit_name).read_text())
                used = int((folder / use_name).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                files = sum(int(counts.get(f"{total}{kind}_file", 0)) for kind in ("active", "inactive"))
                left.append(max(0, limit - used + files))
    return min(left)
