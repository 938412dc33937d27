"""Reads the quantized weights of a checkpoint as floating-point ones. `docs/format.md` describes them."""

import functools
from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

NUMBERS = ".numbers"
_TABLES = {
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "nonlinear4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


def _unpacked(levels: Tensor, bits: int) -> Tensor:
    """Returns one byte for each column. `bits` words of four bytes hold eight times four columns."""
    words = levels.unflatten(-1, (-1, bits, 4))
    quads = []
    for quad in range(8):
        word, shift = divmod(quad * bits, 8)
        found = words[..., word, :] >> shift
        if shift + bits > 8:
            found |= words[..., word + 1, :] << (8 - shift)
        quads.append(found & (2**bits - 1))
    return torch.stack(quads, -2).flatten(-3)


def widened(format: str, levels: Tensor, numbers: Tensor, columns: int, column_scales: Tensor | None) -> Tensor:
    """Returns the float32 weight, `columns` wide, that these parts stand for."""
    bits = int(format[-1])
    has_whole_bytes = format == "split6" and levels.shape[-1] == columns  # As in format 4.
    levels = _unpacked(levels, 8 if has_whole_bytes else bits)
    group_size = {"int4": 64, "int8": 64, "split3": 16, "split6": 16}.get(format, 32)
    groups = levels.unflatten(-1, (-1, group_size))
    numbers = numbers.float()[..., None]
    if format.startswith("affine"):
        groups = groups * numbers[..., ::2, :] + numbers[..., 1::2, :]
    elif format in _TABLES:
        groups = numbers.new_tensor(_TABLES[format])[groups.int()] * numbers
    else:
        groups = (groups.float() - 2 ** (bits - 1)) * numbers
    if format.startswith("int"):  # Those groups were rotated by a Hadamard matrix.
        groups = groups @ functools.reduce(torch.kron, [groups.new_tensor([[0.5, 0.5], [0.5, -0.5]])] * 6)
    weight = groups.flatten(-2)[..., :columns]
    return weight.contiguous() if column_scales is None else weight * column_scales


def with_whole_weights(model: nn.Module, files: list[str], names: list[str], read: Callable) -> dict[str, Tensor]:
    """Returns the files' tensors. `read`, such as `widened`, joins the parts of the weights `names`."""
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name in sorted(names, key=lambda name: -tensors[name + NUMBERS].numel()):
        numbers = tensors.pop(name + NUMBERS)
        column_scales = tensors.pop(f"{name}.column_scales", None)
        (levels_name,) = (key for key in tensors if key.startswith(f"{name}."))
        format, is_transposed, _ = levels_name.removeprefix(f"{name}.").partition("_transposed")
        parameter = model.get_parameter(name)
        columns = parameter.shape[-2 if is_transposed else -1]
        weight = read(format, tensors.pop(levels_name), numbers, columns, column_scales).to(parameter.dtype)
        tensors[name] = weight.transpose(-1, -2).contiguous() if is_transposed else weight
    return tensors
