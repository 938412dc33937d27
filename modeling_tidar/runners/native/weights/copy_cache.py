"""Keeps quantized copies of a model's weights on disk, since reading them is quicker than making them."""

import contextlib
import functools
import hashlib
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from ....checkpoints.conversion import loaded_from
from ....checkpoints.permissions import belongs_to_user, create_private_folder, open_privately
from ...watch import digest
from ..library import cpp
from .copy_files import PASSED, copy_name, evict, lock_of, make_all_private
from .deferred import values_of
from .packed import PackedWeight, is_packed
from .pages import MappedFiles

VARIABLE = "TIDAR_CACHE"
SIZE_VARIABLE = "TIDAR_CACHE_GB"
_DEFAULT_GB = 20
_PIECE = 1 << 20  # Reading in pieces of this size stays within the CPU's cache.


def cache_folder() -> Path:
    return Path(os.environ.get(VARIABLE) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tidar")).expanduser()


class SavedCopy:
    """The arrays of one copy, by name. They come from `archive`, a zip file, which has a checksum for each.

    Attributes:
        arrays: Those that have been read or made.
        is_new: Whether any had to be made.
    """

    def __init__(self, archive: zipfile.ZipFile | None = None) -> None:
        self._archive = archive
        self.arrays: dict[str, np.ndarray] = {}
        self.is_new = False

    def read(self, name: str, into: np.ndarray) -> bool:
        """Fills an array. Returns False if it is missing or damaged."""
        memory = into.data.cast("B")
        try:
            if self._archive is None:
                return False
            entry = self._archive.getinfo(name)
            if entry.file_size != len(memory):
                return False
            # Reading through `zipfile` copies each byte once more, and its checksum is slow.
            file: Any = self._archive.fp
            file.seek(entry.header_offset)
            file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
            checksum = _checksum()
            for piece in (memory[start : start + _PIECE] for start in range(0, len(memory), _PIECE)):
                checksum.update(piece[: file.readinto(piece)])
            if checksum.digest() != entry.comment:
                return False
        except Exception:  # Damage raises many kinds of error.
            return False
        self.arrays[name] = into
        return True

    @property
    def has_passed(self) -> bool:
        """Whether the probe has matched a model with these very arrays against its own layers."""
        return not self.is_new and self.read(PASSED, np.zeros(1, np.uint8))

    def mark_passed(self) -> None:
        self.add(PASSED, np.ones(1, np.uint8))

    def add(self, name: str, array: np.ndarray) -> None:
        self.arrays[name] = array
        self.is_new = True


@dataclass(frozen=True)
class CopyCache:
    """A folder with one private file for each model, precision and instruction set.

    Attributes:
        folder: It may hold other files too.
        say: Tells the user what the cache does.
        most_bytes: Past this size, the copies that were used longest ago are deleted.
    """

    folder: Path
    say: Callable[[str], None]
    most_bytes: float = _DEFAULT_GB * 1e9

    @classmethod
    def from_environment(cls, say: Callable[[str], None]) -> Self:
        """Returns the commands' cache. Its files are private from here on, whether or not the command needs one."""
        given = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
        try:
            gigabytes = float(given)
        except ValueError:
            gigabytes = math.nan
        if not gigabytes >= 0:
            raise ValueError(f"{SIZE_VARIABLE} must be a number of gigabytes, such as {_DEFAULT_GB}, got {given!r}.")
        make_all_private(cache_folder())
        return cls(cache_folder(), say, gigabytes * 1e9)

    @contextlib.contextmanager
    def open(self, stock: PreTrainedModel, weights: str, instructions: str, files: MappedFiles) -> Iterator[SavedCopy]:
        """Yields what is saved of a model's copy, and then saves it again if anything was added.

        A second process waits meanwhile, and so reads what the first has made.
        """
        # The copy of a model that is packed in part lacks those parts, and must not replace a whole one.
        kind = f"{instructions}_rest" if is_packed(stock) else instructions
        path = self.folder / copy_name(loaded_from(stock), weights, kind)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A folder that cannot be written to may still be read.
                create_private_folder(self.folder)
                stack.enter_context(lock_of(path))
            make_all_private(self.folder)
            key = key_of(stock, files)
            saved = SavedCopy()
            with contextlib.ExitStack() as reading:  # Windows cannot replace a file that is open.
                with contextlib.suppress(Exception):
                    archive = reading.enter_context(zipfile.ZipFile(path))
                    if archive.comment == key:
                        saved = SavedCopy(archive)
                yield saved
            if saved.is_new:
                self._save(saved, key, path, weights)
            elif saved.arrays:
                self._note_use(path, f"Read the {weights} copy")

    def _save(self, saved: SavedCopy, key: bytes, path: Path, weights: str) -> None:
        size = sum(array.nbytes for array in saved.arrays.values())
        if size > self.most_bytes:
            limit = f"{SIZE_VARIABLE} allows {self.most_bytes / 1e9:g}"
            self.say(f"Not saving the {weights} copy of the weights: it takes {size / 1e9:.2f} GB, and {limit}.")
            return
        try:
            self._make_room(size, path)
            _write(saved, key, path)
        except OSError as error:
            self.say(f"Cannot save the {weights} copy in {self.folder}: {error}. {VARIABLE} names another folder.")
        else:
            self._note_use(path, f"Saved the {weights} copy")

    def _note_use(self, path: Path, done: str) -> None:
        with contextlib.suppress(OSError):
            size = path.stat().st_size
            self.say(f"{done} of the weights: {path}, {size / 1e9:.2f} GB.")
            os.utime(path)
            self._make_room(size, path)

    def _make_room(self, size: int, path: Path) -> None:
        for old in evict(self.folder, self.most_bytes - size, spared=path):
            self.say(f"Deleted the copy that was used longest ago: {old}. {SIZE_VARIABLE} sets the cache's size.")


def _checksum(*start: Any) -> Any:
    import xxhash  # A model on a GPU has no copies, and runs without this package.

    return xxhash.xxh3_64(*start)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _build() -> str:
    """Returns a hash of the C++ code, which decides how a copy's bytes lie."""
    return _hash(Path(cpp.__file__).read_bytes())


def key_of(stock: PreTrainedModel, files: MappedFiles) -> bytes:
    """Returns a hash of all that a copy is made from. It reads only the weights that no file vouches for."""
    parts: list[object] = [_build(), transformers.__version__, stock.config.to_json_string()]
    for name, weight in stock.named_parameters():
        if isinstance(weight, PackedWeight):
            parts += name, [digest(torch.from_numpy(matrix.memory())) for matrix in weight.matrices]
        else:
            parts += name, weight.dtype, weight.stride(), files.identity(weight) or digest(values_of(weight))
            files.release(weight)
    return _hash(repr(parts).encode()).encode()


def _write(saved: SavedCopy, key: bytes, path: Path) -> None:
    if path.exists() and not belongs_to_user(path):
        raise PermissionError(f"{path.name} is another user's")
    unfinished = path.with_suffix(".unfinished")
    unfinished.unlink(missing_ok=True)  # A killed process leaves it behind.
    try:
        with open(unfinished, "xb", opener=open_privately) as output, zipfile.ZipFile(output, "w") as archive:
            archive.comment = key
            for name, array in saved.arrays.items():
                with archive.open(name, "w", force_zip64=True) as file:
                    file.write(array.data)
                archive.getinfo(name).comment = _checksum(array.data).digest()
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
