"""The weights of a tower and a projector, which stay in their files until they are needed."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from .digests import digest_of
from .families import Family


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    is_quantized: bool
    read: Callable[[], Tensor]


class _OpenFile:
    """A safetensors file, which can be read even after it was moved or deleted, or a save has replaced it."""

    def __init__(self, path: str) -> None:
        self.tensors = safe_open(path, "pt", backend="pread")
        self._path = os.path.abspath(path)
        self._opened = os.stat(path)

    def read(self, key: str) -> Tensor:
        # A mere `touch` looks the same, and an error would keep a trained model from being saved.
        if self._was_written_to():
            warnings.warn(
                f"{self._path} was written to after the model was loaded, so the vision tower may get wrong weights. "
                "Unless only its date has changed, load the model again.",
                stacklevel=1,
            )
        return self.tensors.get_tensor(key)

    def _was_written_to(self) -> bool:
        try:
            now = os.stat(self._path)
        except OSError:
            return False
        return os.path.samestat(now, self._opened) and now.st_mtime_ns != self._opened.st_mtime_ns


def stored_name(name: str, family: Family) -> str | None:
    """Returns our name for a tensor of the tower or the projector, whatever its prefix. Any other gets None."""
    steps = name.split(".")
    start = next((index for index, step in enumerate(steps) if step in family.parts), None)
    if start is None:
        return None
    # Some versions of Transformers have one more module around the layers of Gemma 3's tower.
    return ".".join([steps[start], *(step for step in steps[start + 1 :] if step != "vision_model")])


class TowerWeights:
    """Tensors by their `stored_name`. They never change, so the copies of a model share them."""

    def __init__(self, stored: dict[str, _Stored]) -> None:
        self._stored = stored

    @classmethod
    def in_files(cls, paths: Iterable[str], family: Family) -> Self:
        """The files stay open."""
        stored = {}
        for path in paths:
            file = _OpenFile(path)
            for key in list(file.tensors.keys()):
                if name := stored_name(key, family):
                    header = file.tensors.get_slice(key)
                    is_quantized = header.get_dtype() not in ("F64", "F32", "F16", "BF16")
                    read = functools.partial(file.read, key)
                    stored[name] = _Stored(tuple(header.get_shape()), is_quantized, read)
        return cls(stored)

    @classmethod
    def in_memory(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Takes them by their `stored_name`. Nobody else may change them."""
        stored = {}
        for name, tensor in tensors.items():
            is_plain = type(tensor) is Tensor and tensor.is_floating_point() and tensor.itemsize > 1
            stored[name] = _Stored(tuple(tensor.shape), not is_plain, tensor.detach)
        return cls(stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).in_memory, (self.read_all(),)

    @functools.cached_property
    def digest(self) -> bytes:
        """It is the same in each process. Only one tensor at a time is in memory for it."""
        return digest_of((name, self.read(name)) for name in sorted(self._stored))

    def read(self, name: str) -> Tensor:
        return self._stored[name].read()

    def read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in self._stored}

    def why_unfit(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Returns why there is no such tensor, if there is none."""
        stored = self._stored.get(name)
        if stored is None:
            return f"its weights lack {name}"
        if stored.is_quantized:
            return f"its {name} is quantized"
        return None if stored.shape == shape else f"its {name} has the shape {stored.shape}, and not {shape}"
