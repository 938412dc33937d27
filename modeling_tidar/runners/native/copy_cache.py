"""Keeps quantized copies of a model's weights on disk, since reading them is quicker than making them."""

import contextlib
import functools
import hashlib
import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from filelock import FileLock
from transformers import PreTrainedModel

from ..watch import digest
from .library import cpp
from .packed import PackedWeight
from .pages import MappedFiles

VARIABLE = "TIDAR_CACHE"
_PASSED = "passed the probe"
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
        self._archive, self.arrays, self.is_new = archive, dict[str, np.ndarray](), False

    def read(self, name: str, into: np.ndarray) -> bool:
        """Fills an array. Returns False if it is missing or damaged."""
        memory = into.data.cast("B")
        try:
            if self._archive is None or (entry := self._archive.getinfo(name)).file_size != len(memory):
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
        return not self.is_new and self.read(_PASSED, np.zeros(1, np.uint8))

    def mark_passed(self) -> None:
        self.add(_PASSED, np.ones(1, np.uint8))

    def add(self, name: str, array: np.ndarray) -> None:
        self.arrays[name], self.is_new = array, True


@dataclass(frozen=True)
class CopyCache:
    """A folder with one file for each model, precision and instruction set. `say` tells the user what it does."""

    folder: Path
    say: Callable[[str], None]

    @contextlib.contextmanager
    def open(self, stock: PreTrainedModel, weights: str, instructions: str, files: MappedFiles) -> Iterator[SavedCopy]:
        """Yields what is saved of a model's copy, and then saves it again if anything was added.

        A second process waits meanwhile, and so reads what the first has made.
        """
        source = os.path.abspath(name) if os.path.isdir(name := str(stock.name_or_path)) else name
        title, mark = re.sub(r"[^\w.-]", "_", Path(source).name)[:60], _hash(os.fsencode(source))[:8]
        path = self.folder / f"{title}-{mark}-{weights}-{instructions}.zip"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A folder that cannot be written to may still be read.
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            key, saved = _key_of(stock, files), SavedCopy()
            with contextlib.ExitStack() as reading:  # Windows cannot replace a file that is open.
                with contextlib.suppress(Exception):
                    if (archive := reading.enter_context(zipfile.ZipFile(path))).comment == key:
                        saved = SavedCopy(archive)
                yield saved
            try:
                if saved.is_new:
                    _write(saved, key, path)
                size = f"{path.stat().st_size / 1e9:.2f} GB"
                self.say(f"{'Saved' if saved.is_new else 'Read'} the {weights} copy of the weights: {path}, {size}.")
            except OSError as error:
                self.say(f"Cannot save the {weights} copy in {self.folder}: {error}. {VARIABLE} names another folder.")


def _checksum(*start: Any) -> Any:
    import xxhash  # A model on a GPU has no copies, and runs without this package.

    return xxhash.xxh3_64(*start)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _build() -> str:
    """Returns a hash of the C++ code, which decides how a copy's bytes lie."""
    return _hash(Path(cpp.__file__).read_bytes())


def _key_of(stock: PreTrainedModel, files: MappedFiles) -> bytes:
    """Returns a hash of all that a copy is made from. It reads only the weights that no file vouches for."""
    parts: list[object] = [_build(), transformers.__version__, stock.config.to_json_string()]
    for name, weight in stock.named_parameters():
        if isinstance(weight, PackedWeight):
            parts += name, [digest(torch.from_numpy(matrix.memory())) for matrix in weight.matrices]
        else:
            parts += name, weight.dtype, weight.stride(), files.identity(weight) or digest(weight)
            files.release(weight)
    return _hash(repr(parts).encode()).encode()


def _write(saved: SavedCopy, key: bytes, path: Path) -> None:
    unfinished = path.with_suffix(".unfinished")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            archive.comment = key
            for name, array in saved.arrays.items():
                with archive.open(name, "w", force_zip64=True) as file:
                    file.write(array.data)
                archive.getinfo(name).comment = _checksum(array.data).digest()
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
