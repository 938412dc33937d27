"""Reads the keys and the table of tensors at the start of a GGUF file.

The package `gguf` takes ten seconds over a large vocabulary, and the reader of Transformers refuses common types.
"""

import math
import mmap
import os
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
# The `struct` code of each other type of value.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor lies.

    Attributes:
        path: The file that holds it.
        offset: Where it starts in that file.
        size: How many bytes it has.
        kind: Its type, such as "Q4_K" or "BF16".
        shape: In PyTorch's order.
    """

    path: str
    offset: int
    size: int
    kind: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return self.kind in FLOATS

    def mapped(self) -> Tensor:
        """Maps it into memory. A quantized tensor comes as bytes, with those of each row along the last dimension."""
        content = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, self.size))
        return content.view(FLOATS.get(self.kind, torch.uint8)).view(*self.shape[:-1], -1)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class _Cursor:
    def __init__(self, content: bytes | mmap.mmap, position: int) -> None:
        self.content = content
        self.position = position

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self.content, self.position)
        self.position += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def strings(self, count: int) -> list[str]:
        content, position, texts = self.content, self.position, []
        for _ in range(count):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(content, position)[0]
            if position > len(content):
                raise EOFError
            texts.append(content[start:position].decode(errors="replace"))
        self.position = position
        return texts

    def string(self) -> str:
        return self.strings(1)[0]

    def value(self) -> Any:
        kind = self.number("I")
        is_array = kind == _ARRAY
        count = 1
        if is_array:
            kind = self.number("I")
            count = self.number("Q")
        values = self.strings(count) if kind == _STRING else self.numbers(_NUMBERS[kind], count)
        return list(values) if is_array else values[0]

    def table_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """Returns a tensor's name, shape, number of its type, and offset from the first tensor."""
        name = self.string()
        shape = self.numbers("Q", self.number("I"))[::-1]
        return name, shape, self.number("I"), self.number("Q")


def _tensor_info(path: str, offset: int, type_number: int, shape: tuple[int, ...]) -> TensorInfo:
    import gguf  # Few programs need it.

    try:
        kind = gguf.GGMLQuantizationType(type_number)
        return TensorInfo(path, offset, math.prod(gguf.quant_shape_to_byte_shape(shape, kind)), kind.name, shape)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is damaged, or newer than the installed package `gguf`: {error}") from error


def parse_header(path: str, content: bytes | mmap.mmap) -> Header:
    """Takes the start of a file. Raises `EOFError` if the header goes on past it."""
    cursor = _Cursor(content, len(_MAGIC))
    try:
        version = cursor.number("I")
        if version not in _VERSIONS:
            raise ValueError(f"{path} is GGUF v{version}. TiDAR reads v2 and v3, in little-endian order.")
        tensor_count, key_count = cursor.numbers("Q", 2)
        metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        table = [cursor.table_entry() for _ in range(tensor_count)]
        start = cursor.position + -cursor.position % metadata.get("general.alignment", 32)
    except (struct.error, OverflowError) as error:
        raise EOFError from error
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be read.") from error
    tensors = {name: _tensor_info(path, start + offset, kind, shape) for name, shape, kind, offset in table}
    return Header(metadata, tensors)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Raises `ValueError` for a file that is cut short, damaged or of another kind."""
    path, size = os.fspath(path), os.path.getsize(path)
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{path} is no GGUF file. For another model, give its folder.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                header = parse_header(path, content)
            except EOFError as error:
                raise ValueError(f"{path} is cut short or damaged: its header cannot be read.") from error
    needed = max((tensor.offset + tensor.size for tensor in header.tensors.values()), default=0)
    if size < needed:
        raise ValueError(f"{path} is cut short: it has {size:,} of its {needed:,} bytes. Download it again.")
    return header
