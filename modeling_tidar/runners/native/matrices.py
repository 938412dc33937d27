"""Hands weights to the C++ code: where they lie or, if that is faster or was asked for, as copies."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...model.drafter import LoRA
from .library import cpp, threads
from .weights.packed import PackedWeight


class Linear(NamedTuple):
    """A linear layer.

    Attributes:
        parameter: The tensor that `weight` is, or is a view of, such as that of all experts.
        weight: (outputs, inputs), with any strides.
        bias: (outputs,)
        lora: The LoRA of its group, and its index in that group.
        expert: The index of `weight` in a `parameter` of all experts.
    """

    parameter: Tensor
    weight: Tensor
    bias: Tensor | None = None
    lora: tuple[LoRA, int] | None = None
    expert: int = 0


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether a weight is in float32 and holds only bfloat16 values, as those from most checkpoints do."""
    if weight.dtype != torch.float32:
        return False
    lower_halves = weight.detach()[..., None].view(torch.int16)[..., 0]
    return not (lower_halves[0].any() or lower_halves.any())


class Matrices:
    """Makes the C++ code's matrices, for one instruction set.

    `quantized_copies` stand in for the backbone's weights with these ids.

    Attributes:
        exact_copies: The backbone's weights of which it has made a copy in floating point, by their ids.
        lora_copies: The same of the drafter's.
        rough_copies: The weights that it has quantized, by their ids.
    """

    def __init__(self, instructions: str, quantized_copies: Mapping[int, PackedWeight] | None = None) -> None:
        self.instructions = instructions
        self._quantized_copies = quantized_copies or {}
        self.exact_copies: dict[int, Tensor] = {}
        self.lora_copies: list[Tensor] = []
        self.rough_copies: dict[int, Tensor] = {}
        self._arena = cpp.Arena()

    def copied(self, weight: Tensor) -> Tensor:
        """Returns a small weight in float32, for a caller that will keep a copy of it."""
        self.exact_copies[id(weight)] = weight
        return weight.detach().float()

    def copied_ids(self, stock: nn.Module) -> frozenset[int]:
        """Returns the ids of the weights that a step does not read where they lie, or whose copies are watched."""
        tables = {id(module.weight) for module in stock.modules() if isinstance(module, nn.Embedding)}
        return frozenset(self.exact_copies.keys() | (self._quantized_copies.keys() - tables))

    def vector(self, values: Tensor | None) -> Any:
        return cpp.Vector() if values is None else cpp.Vector(values.detach().flatten().contiguous())

    def in_place(self, weight: Tensor, exact: bool = False) -> Any:
        """An `exact` matrix is multiplied in float32 on any CPU."""
        if isinstance(weight, PackedWeight):
            return weight.matrix_for(self.instructions)
        return cpp.Matrix(self.instructions, weight.detach(), exact)

    def projection(self, layers: Sequence[Linear], quantized: str | None = None) -> Any:
        """Returns layers that share their input. `quantized` is "int8", "int4", "exact" or None. Packed ones stay."""
        if isinstance(layers[0].weight, PackedWeight):
            matrices, quantized = [self.in_place(layer.weight) for layer in layers], quantized or "int8"
        elif quantized == "exact":
            matrices = [self.in_place(layer.weight, exact=True) for layer in layers]
        elif quantized:
            self.rough_copies |= {id(layer.parameter): layer.parameter for layer in layers}
            if id(layers[0].parameter) in self._quantized_copies:
                matrices = [self._quantized_copies[id(layer.parameter)].matrices[layer.expert] for layer in layers]
            else:  # These only guess.
                matrices = self._rounded([self.in_place(layer.weight) for layer in layers], quantized)
        else:
            narrows = all(_fits_bfloat16(layer.weight) for layer in layers)
            matrices = [self._floats(layer, narrows) for layer in layers]
        loras = []
        if layers[0].lora:
            down, *ups = self._loras([layer.lora for layer in layers], layers[0].weight.dtype, quantized)  # type: ignore[misc]
            loras.append(cpp.Lora(down, ups, is_for_masks=True))
        biases = [self.vector(layer.bias) for layer in layers]
        return cpp.Projection([cpp.Linear(*parts) for parts in zip(matrices, biases, strict=True)], loras)

    def _floats(self, layer: Linear, narrows: bool) -> Any:
        """Copies a weight that `narrows` to bfloat16, is transposed, or has a width that is no multiple of 8."""
        matrix = self.in_place(layer.weight.to(torch.bfloat16), exact=True) if narrows else self.in_place(layer.weight)
        if narrows or not matrix.is_dense:
            self.exact_copies[id(layer.parameter)] = layer.parameter
        return self._dense(matrix)

    def _dense(self, matrix: Any) -> Any:
        return matrix if matrix.is_dense else self._arena.dense(matrix, threads())

    def _loras(self, members: list[tuple[LoRA, int]], dtype: torch.dtype, quantized: str | None) -> list[Any]:
        """Returns `down` and then each layer's `up`: in the layers' `dtype` or, if those are quantized, in 8 bits."""
        loras = list({id(lora): lora for lora, _ in members}.values())
        tensors = [tensor for lora in loras for tensor in (lora.down, lora.up)]
        parts = [loras[0].down, *(lora.up.split(lora.outputs)[index] for lora, index in members)]
        if len(loras) > 1:  # They become one, in which each layer reads only its own part of the rank.
            rank = len(parts[0])
            indices = {id(lora): index for index, lora in enumerate(loras)}
            for at, (lora, _) in enumerate(members, 1):
                parts[at] = pad(parts[at], (rank * indices[id(lora)], rank * (len(loras) - 1 - indices[id(lora)])))
            parts[0] = torch.cat([lora.down for lora in loras])
        if quantized in ("int8", "int4"):
            self.rough_copies |= {id(tensor): tensor for tensor in tensors}
            return self._rounded(list(map(self.in_place, parts)), "int8")
        matrices = [self.in_place(part.to(torch.float32 if quantized else dtype)) for part in parts]
        if len(loras) > 1 or parts[0].dtype != dtype or not all(matrix.is_dense for matrix in matrices):
            self.lora_copies += tensors
        return list(map(self._dense, matrices))

    def _rounded(self, matrices: list[Any], format: str) -> list[Any]:
        return [self._arena.quantize(matrix, cpp.Format[format], cpp.Vector(), threads()) for matrix in matrices]
