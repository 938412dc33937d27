"""Makes files and folders that only their owner may read. Windows has no such modes, and is left to its own rules."""

import contextlib
import os
import stat
from pathlib import Path

PRIVATE_FILE = 0o600
_PRIVATE_FOLDER = 0o700


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open`, under which a new file is private from its first byte on."""
    return os.open(path, flags, PRIVATE_FILE)


def belongs_to_user(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()


def make_private(path: Path) -> None:
    """Takes all rights to one of the user's files or folders from everyone else."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if os.name == "posix" and mode & 0o077 and belongs_to_user(path):
        with contextlib.suppress(OSError):  # Some file systems, such as FAT, have no modes, and some are read-only.
            path.chmod(mode & ~0o077)


def create_private_folder(folder: Path) -> None:
    """Creates a folder if there is none. Its parents get the usual mode."""
    folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
