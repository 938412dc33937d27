"""Hands weights to the C++ code: where they lie or, if that is faster or was asked for, as copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...drafter.weights import LoRA
from .library import cpp
from .quantizer import Quantizer


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether a weight is in float32 and holds only bfloat16 values, as those from most checkpoints do."""
    if weight.dtype != torch.float32 or not weight.is_contiguous():
        return False
    lower_halves = weight.detach().view(torch.int16)[:, ::2]
    return not (lower_halves[0].any() or lower_halves.any())


class Matrices:
    """Makes the C++ code's matrices, for one instruction set.

    A `quantizer`, if given, makes the quantized copies of the backbone's layers.

    Attributes:
        exact_copies: The backbone's weights of which it has made a copy in floating point.
        lora_copies: The same of the drafter's.
        rough_copies: The weights that it has quantized, by their ids.
    """

    def __init__(self, instructions: str, quantizer: Quantizer | None = None) -> None:
        self.instructions, self._quantizer = instructions, quantizer
        self.exact_copies: list[Tensor] = []
        self.lora_copies: list[Tensor] = []
        self.rough_copies: dict[int, Tensor] = {}
        self._arena = cpp.Arena()

    def vector(self, values: Tensor | None) -> Any:
        return cpp.Vector() if values is None else cpp.Vector(values.detach())

    def in_place(self, weight: Tensor) -> Any:
        return cpp.Matrix(self.instructions, weight.detach())

    def projection(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        quantized: str | None = None,
        lora: LoRA | None = None,
        order: Sequence[int] = (),
    ) -> Any:
        """Returns layers that share their input. Where they are `quantized`, their LoRA gets 8 bits.

        `order` tells which part of the LoRA belongs to each layer, if that is not the one at its own index.
        """
        if quantized:
            matrices = [self.in_place(self._noted(weight)) for weight in weights]
            if self._quantizer and self._quantizer.takes(weights[0]):
                matrices = self._quantizer.copies(weights, matrices, quantized, self._arena)
            else:
                matrices = self._rounded(matrices, quantized)
        elif all(map(_fits_bfloat16, weights)):
            self.exact_copies += weights
            copies = [weight.detach().to(torch.bfloat16) for weight in weights]
            matrices = [cpp.Matrix(self.instructions, copy, exact=True) for copy in copies]
        else:
            matrices = list(map(self.in_place, weights))
        down, ups = cpp.Matrix(), [cpp.Matrix()] * len(weights)
        if lora:
            down, ups = self._lora(lora, weights[0].dtype, bool(quantized))
        layers = zip(matrices, map(self.vector, biases), [ups[index] for index in order] or ups, strict=True)
        return cpp.Projection([cpp.Linear(*layer) for layer in layers], down)

    def _lora(self, lora: LoRA, dtype: torch.dtype, is_quantized: bool) -> tuple[Any, list[Any]]:
        """Returns `down` and each layer's `up`: in the layers' `dtype`, or in 8 bits. Ranks are padded to 8."""
        down, up = lora.down.detach(), lora.up.detach()
        spare, dtype = -len(down) % 8, down.dtype if is_quantized else dtype
        if is_quantized:
            self._noted(lora.down), self._noted(lora.up)
        elif spare or down.dtype != dtype:
            self.lora_copies += lora.down, lora.up
        if spare:
            down, up = pad(down, (0, 0, 0, spare)), pad(up, (0, spare))
        matrices = [self.in_place(part.to(dtype)) for part in (down, *up.split(lora.outputs))]
        matrices = self._rounded(matrices, "int8") if is_quantized else matrices
        return matrices[0], matrices[1:]

    def _rounded(self, matrices: list[Any], format: str) -> list[Any]:
        threads = torch.get_num_threads()
        return [self._arena.quantize(matrix, cpp.Format[format], cpp.Vector(), threads) for matrix in matrices]

    def _noted(self, weight: Tensor) -> Tensor:
        self.rough_copies[id(weight)] = weight
        return weight.detach()
