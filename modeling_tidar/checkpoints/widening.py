"""Reads the quantized weights of a checkpoint as floating-point ones. `docs/format.md` describes them."""

import functools
from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

NUMBERS = ".numbers"


def widened(format: str, levels: Tensor, numbers: Tensor, columns: int, column_scales: Tensor | None) -> Tensor:
    if format.endswith("4"):
        levels = torch.cat([part.unflatten(-1, (-1, 4)) for part in (levels & 15, levels >> 4)], -1).flatten(-2)
    size = {"int4": 64, "int8": 64, "split6": 16}.get(format, 32)
    groups, numbers = levels.float().unflatten(-1, (-1, size)), numbers.float()[..., None]
    if format.startswith("affine"):
        groups = groups * numbers[..., ::2, :] + numbers[..., 1::2, :]
    else:
        groups = (groups - 2 ** (int(format[-1]) - 1)) * numbers
    if format.startswith("int"):
        groups = groups @ functools.reduce(torch.kron, [groups.new_tensor([[0.5, 0.5], [0.5, -0.5]])] * 6)
    return groups.flatten(-2)[..., :columns] * (1 if column_scales is None else column_scales)


def with_whole_weights(model: nn.Module, files: list[str], names: list[str], read: Callable) -> dict[str, Tensor]:
    """Returns the files' tensors. `read`, such as `widened`, joins the parts of the weights `names`."""
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name in sorted(names, key=lambda name: -tensors[name + NUMBERS].numel()):
        parts = {key[len(name) + 1 :]: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        numbers, scales, (kind, levels) = parts.pop("numbers"), parts.pop("column_scales", None), parts.popitem()
        like, (format, is_transposed, _) = model.get_parameter(name), kind.partition("_transposed")
        weight = read(format, levels, numbers, like.shape[-2 if is_transposed else -1], scales).to(like.dtype)
        tensors[name] = weight.transpose(-1, -2).contiguous() if is_transposed else weight
    return tensors
