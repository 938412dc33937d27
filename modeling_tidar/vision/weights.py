"""The weights of a tower and a projector, which stay in their files until they are needed."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from .families import Family


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    is_quantized: bool
    read: Callable[[], Tensor]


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
        """The files stay open, so they can be read even after a save has replaced them."""
        stored = {}
        for path in paths:
            file = safe_open(path, "pt", backend="pread")
            for key in list(file.keys()):
                if name := stored_name(key, family):
                    header = file.get_slice(key)
                    is_quantized = header.get_dtype() not in ("F64", "F32", "F16", "BF16")
                    read = functools.partial(file.get_tensor, key)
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
