"""Names the files in the cache of quantized copies, keeps them private, and deletes those used longest ago.

The folder may hold the user's other files too. So a file counts as ours only if both its name and its content say so.
"""

import contextlib
import hashlib
import os
import re
import stat
from pathlib import Path

from filelock import FileLock

from ....checkpoints.permissions import PRIVATE_FILE, belongs_to_user, make_private

PASSED = "passed the probe"  # The name of an entry in a copy.
_NAME = r"[\w.-]*-[0-9a-f]{8}-int[48]-\w+\.(zip|unfinished|lock)"
# A zip file starts with 30 bytes and the name of its first entry, and ends with its comment, which is a hash.
_START = rb"(?s)PK\x03\x04.{26}([\w.]+(/\d+)?/(scales|\d)|%s)" % PASSED.encode()
_END = rb"(?s)PK\x05\x06.{16}\x40\x00[0-9a-f]{64}"
_END_BYTES = 86


def copy_name(source: str, weights: str, instructions: str) -> str:
    title = re.sub(r"[^\w.-]", "_", Path(source).name)[:60]
    mark = hashlib.sha256(os.fsencode(source)).hexdigest()[:8]
    return f"{title}-{mark}-{weights}-{instructions}.zip"


def lock_of(copy: Path, timeout: float = -1) -> FileLock:
    """Returns the lock that a process holds while it reads, writes or deletes a copy."""
    return FileLock(copy.with_suffix(".lock"), timeout, PRIVATE_FILE)


def _is_ours(path: Path) -> bool:
    """Whether this is the user's copy, perhaps cut short or damaged at one end, or the lock of one."""
    try:
        status = path.lstat()
        if not (re.fullmatch(_NAME, path.name) and stat.S_ISREG(status.st_mode) and belongs_to_user(path)):
            return False
        if path.suffix == ".lock" or not status.st_size:
            return not status.st_size
        with path.open("rb") as file:
            start = file.read(1024)
            file.seek(max(0, status.st_size - _END_BYTES))
            return bool(re.match(_START, start) or re.fullmatch(_END, file.read()))
    except OSError:
        return False


def make_all_private(folder: Path) -> None:
    """Makes our files private, and the folder too if it holds those and nothing else."""
    with contextlib.suppress(OSError):  # There is no folder yet.
        paths = list(folder.iterdir())
        ours = list(filter(_is_ours, paths))
        for path in ours:
            with contextlib.suppress(FileNotFoundError):
                make_private(path)
        is_shared = folder.stat().st_mode & stat.S_ISVTX  # As the system's folder for temporary files is.
        if ours and ours == paths and not is_shared:
            make_private(folder)


def evict(folder: Path, room: float, spared: Path) -> list[Path]:
    """Deletes the copies used longest ago, until all but `spared` take at most `room` bytes, and returns those.

    A copy was last used when it was last modified. One that another process is using stays.
    """
    copies: dict[Path, os.stat_result] = {}
    for path in folder.iterdir():
        if path != spared and path.suffix != ".lock" and _is_ours(path):
            with contextlib.suppress(FileNotFoundError):
                copies[path] = path.stat()
    size = sum(status.st_size for status in copies.values())
    deleted = []
    for path in sorted(copies, key=lambda path: copies[path].st_mtime_ns):
        if size <= room:
            break
        with contextlib.suppress(OSError), lock_of(path, timeout=0):
            path.unlink()
            size -= copies[path].st_size
            deleted.append(path)
    return deleted
