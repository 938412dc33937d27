"""Turns packed weights into the tensors that a checkpoint holds, and back. `docs/format.md` describes those."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..checkpoints.widening import NUMBERS
from ..runners.native import library
from ..runners.native.packed import PackedWeight
from ..runners.native.pages import MappedFiles


def saved_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a state dict as plain tensors. A tied weight is there once."""
    saved, seen = {}, set()
    for name, weight in state.items():
        if not isinstance(weight, PackedWeight):
            saved[name] = weight
        elif id(weight.matrices) not in seen:
            seen.add(id(weight.matrices))
            kind = weight.format + "_transposed" * weight.is_transposed
            saved[f"{name}.{kind}"], saved[name + NUMBERS] = weight.arrays()
            saved |= {} if weight.column_scales is None else {f"{name}.column_scales": weight.column_scales.clone()}
    return saved


class Reader:
    """Packs the weights of a checkpoint that is mapped by now, and lets each leave memory afterwards."""

    def __init__(self) -> None:
        self._arena, self._files = library.cpp.Arena(), MappedFiles()

    def __call__(self, format: str, levels: Tensor, numbers: Tensor, columns: int, scales: Tensor | None) -> Tensor:
        rest = {"dtype": torch.float32, "column_scales": None if scales is None else scales.clone()}
        weight = PackedWeight.from_arrays(format, levels, numbers, columns, self._arena, **rest)
        for part in (levels, numbers):
            self._files.release(nn.Parameter(part, requires_grad=False))
        return weight
