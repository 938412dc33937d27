"""Turns packed weights into the tensors that a checkpoint holds, and back. `docs/format.md` describes those."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from ....checkpoints.widening import NUMBERS
from .. import library
from .packed import PackedWeight
from .pages import MappedFiles

_SCALES = "column_scales"
_FORMATS = r"int[48]|affine[458]|split[36]|mxfp4|nonlinear4"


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
            saved |= {} if weight.column_scales is None else {f"{name}.{_SCALES}": weight.column_scales.clone()}
    return saved


def without_column_scales(saved: Collection[str]) -> list[str]:
    """Returns the weights that could have scales for their columns, and have none among the `saved` tensors."""
    weights = [found[1] for name in saved if (found := re.fullmatch(r"(.*)\.int[48](_transposed)?", name))]
    return [name for name in weights if f"{name}.{_SCALES}" not in saved]


def check_parts(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Raises `ValueError` if a part of a quantized weight is missing or misshapen. No value of a tensor is read."""
    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    weights = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in saved.items():
        name, _, part = key.rpartition(".")
        if name in shapes:
            weights[name][part] = tensor
    # A checkpoint from before this list has no way to tell.
    unscaled = getattr(model.config, "unscaled_weights", weights)
    for name in without_column_scales(saved):
        if name not in unscaled:
            raise ValueError(f"This checkpoint is damaged: it lacks the tensor {name}.{_SCALES}.")
    for name, parts in sorted(weights.items()):
        if fault := _fault_in(name, parts, shapes[name]):
            raise ValueError(f"This checkpoint is damaged: {fault}.")


def _fault_in(name: str, parts: dict[str, Tensor], shape: torch.Size) -> str | None:
    kinds = sorted(parts.keys() - {"numbers", _SCALES})
    if not kinds:
        return f"it lacks the tensor with the levels of {name}, such as {name}.int4"
    if "numbers" not in parts:
        return f"it lacks the tensor {name}{NUMBERS}"
    format, is_transposed, _ = kinds[0].partition("_transposed")
    if len(kinds) > 1 or len(shape) < 2 or not re.fullmatch(_FORMATS, format):
        return f"{name} has levels of the kind {' and '.join(kinds)}"
    rows, columns = (shape[-1], shape[-2]) if is_transposed else shape[-2:]
    levels, numbers, scales = parts[kinds[0]], parts["numbers"], parts.get(_SCALES)
    fits = levels.shape[:-1] == numbers.shape[:-1] == (*shape[:-2], rows) and _holds_a_row(
        format, levels, numbers, columns
    )
    if fits and (scales is None or (scales.shape, scales.dtype) == ((columns,), torch.float32)):
        return None
    found = ", ".join(f"{part} is {tuple(tensor.shape)} in {tensor.dtype}" for part, tensor in sorted(parts.items()))
    return f"the tensors of {name} do not give a weight of the shape {tuple(shape)}: {found}"


def _holds_a_row(format: str, levels: Tensor, numbers: Tensor, columns: int) -> bool:
    """Whether a row of each of the two tensors makes so many columns, in whole groups."""
    if levels.dtype != torch.uint8 or numbers.dtype not in (torch.bfloat16, torch.float16):
        return False
    has_whole_bytes = format == "split6" and levels.shape[-1] == columns  # As in format 4.
    stored = columns if has_whole_bytes else levels.shape[-1] * 8 // int(format[-1])
    group = 64 if format.startswith("int") else 32
    numbers_in_group = 2 if format.startswith(("affine", "split")) else 1
    groups = math.ceil(columns / group)
    return (stored, numbers.shape[-1]) == (groups * group, groups * numbers_in_group)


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
