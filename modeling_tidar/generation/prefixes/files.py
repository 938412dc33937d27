"""The format of a file with a stretch of a text's KV cache.

It has `MAGIC`, the size and the checksum of a header in JSON, the header, and then blocks: first pages of the native
runner's KV cache, as they lie in memory, and then states of recurrent layers. The header has a checksum for each.
"""

import contextlib
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from ...checkpoints.permissions import open_privately
from ...engine.prefix_cache.privacy import Privacy
from ...engine.prefix_cache.text import Text

MAGIC = b"TiDAR prefix 1\n"
UNFINISHED = ".unfinished"
_PREAMBLE = struct.Struct(f"<{len(MAGIC)}sQ32s")


class DamagedFileError(Exception):
    """A file is not as it was written, or can no longer be read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path


class SavedState(NamedTuple):
    """What the header says of a `Snapshot`."""

    settled: int
    end: int
    is_fork: bool


def _checksum(data: Any) -> str:
    import xxhash  # A model on a GPU runs without this package.

    return xxhash.xxh3_128_hexdigest(data)


@dataclass(frozen=True, eq=False)
class PrefixFile:
    """What the header of a file says.

    Attributes:
        path: Where the file lies.
        scope: Stands for the model and the owner.
        text: The whole text. Its privacy has no owner.
        length: How many of its tokens have keys and values.
        first_page: The index of its first page. It has all from there on, and other files have those before.
        states: Those of recurrent layers.
        blocks: The offset, the size and the checksum of each page, and then of each state.
    """

    path: Path
    scope: str
    text: Text
    length: int
    first_page: int
    states: Sequence[SavedState]
    blocks: Sequence[tuple[int, int, str]] = ()

    def write(self, blocks: Iterable[Any]) -> None:
        """Makes the file appear whole or not at all, and readable only by its owner."""
        blocks, text = list(blocks), self.text
        edges = text.privacy.message_edges
        fields = {
            "scope": self.scope,
            "tokens": text.tokens.tolist(),
            "ends": text.ends,
            "edges": None if edges is None else sorted(edges),
            "frequencies": text.frequencies,
            "length": self.length,
            "first_page": self.first_page,
            "states": self.states,
            "blocks": [(len(block), _checksum(block)) for block in blocks],
        }
        header = json.dumps(fields).encode()
        unfinished = self.path.with_suffix(UNFINISHED)
        with open(unfinished, "xb", opener=open_privately) as file:
            try:
                file.writelines([_PREAMBLE.pack(MAGIC, len(header), _checksum(header).encode()), header, *blocks])
                file.close()  # Windows cannot rename an open file.
                unfinished.replace(self.path)
            finally:
                unfinished.unlink(missing_ok=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads only the header. Raises `DamagedFileError` or `OSError`."""
        with path.open("rb") as file:
            magic, size, checksum = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size))
            header = file.read(min(size, path.stat().st_size))
        if magic != MAGIC or _checksum(header).encode() != checksum:
            raise DamagedFileError(path)
        fields, offset, blocks = json.loads(header), _PREAMBLE.size + size, []
        for block_size, block_checksum in fields["blocks"]:
            blocks.append((offset, block_size, block_checksum))
            offset += block_size
        privacy = Privacy(message_edges=None if fields["edges"] is None else set(fields["edges"]))
        text = Text(np.array(fields["tokens"], np.int64), privacy, tuple(fields["ends"]), fields["frequencies"])
        states = [SavedState(*state) for state in fields["states"]]
        return cls(path, fields["scope"], text, fields["length"], fields["first_page"], states, blocks)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Yields the file, to read blocks from. Any failure to read it raises `DamagedFileError`."""
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise DamagedFileError(self.path) from error

    def read_page(self, file: BinaryIO, index: int, into: np.ndarray) -> None:
        """Reads the text's page with this `index` from the open `file`."""
        self._read_block(file, index - self.first_page, into.data)

    def read_state(self, file: BinaryIO, index: int) -> bytes:
        index -= len(self.states)
        data = bytearray(self.blocks[index][1])
        self._read_block(file, index, data)
        return bytes(data)

    def _read_block(self, file: Any, index: int, into: Any) -> None:
        offset, size, checksum = self.blocks[index]
        file.seek(offset)
        if len(into) != size or file.readinto(into) != size or _checksum(into) != checksum:
            raise DamagedFileError(self.path)
