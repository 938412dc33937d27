"""Hands weights to the C++ code: where they lie or, if that is faster or was asked for, as copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...drafter.weights import LoRA
from .balance import Balance
from .library import cpp
from .pages import MappedFiles


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether a weight is in float32 and holds only bfloat16 values, as those from most checkpoints do."""
    if weight.dtype != torch.float32 or not weight.is_contiguous():
        return False
    lower_halves = weight.detach().view(torch.int16)[:, ::2]
    return not (lower_halves[0].any() or lower_halves.any())


class Matrices:
    """Makes the C++ code's matrices, for one instruction set.

    With `files`, it releases each weight that it has quantized. With `balance`, it scales the backbone's layers first.

    Attributes:
        exact_copies: The weights of which it has made a copy with the same values, such as one in bfloat16.
        rough_copies: The weights that it has quantized, by their ids.
    """

    def __init__(self, instructions: str, files: MappedFiles | None = None, balance: Balance | None = None) -> None:
        self.instructions, self._files, self._balance = instructions, files, balance
        self.exact_copies: list[Tensor] = []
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
        update: LoRA | None = None,
        order: Sequence[int] = (),
    ) -> Any:
        """Returns layers that share their input. Where they are `quantized`, their update gets 8 bits.

        `order` tells which part of the update belongs to each layer, if that is not the one at its own index.
        """
        if quantized:
            scales = self.vector(self._balance.scales(weights) if self._balance else None)
            matrices = [self._quantized(weight, quantized, scales) for weight in weights]
        elif all(map(_fits_bfloat16, weights)):
            self.exact_copies += weights
            copies = [weight.detach().to(torch.bfloat16) for weight in weights]
            matrices = [cpp.Matrix(self.instructions, copy, exact=True) for copy in copies]
        else:
            matrices = list(map(self.in_place, weights))
        down, ups = self._update(update, bool(quantized)) if update else (cpp.Matrix(), [cpp.Matrix()] * len(weights))
        layers = zip(matrices, map(self.vector, biases), [ups[index] for index in order] or ups, strict=True)
        return cpp.Projection([cpp.Linear(*layer) for layer in layers], down)

    def _update(self, update: LoRA, is_quantized: bool) -> tuple[Any, list[Any]]:
        down, up = update.down, update.up
        if spare := -len(down) % 8:
            self.exact_copies += down, up
            down, up = pad(down.detach(), (0, 0, 0, spare)), pad(up.detach(), (0, spare))
        matrices = [self.in_place(own) for own in (down, *up.detach().split(update.outputs))]
        if is_quantized:
            self._noted(update.down), self._noted(update.up)
            matrices = [
                self._arena.quantize(own, cpp.Format.int8, cpp.Vector(), torch.get_num_threads()) for own in matrices
            ]
        return matrices[0], matrices[1:]

    def _quantized(self, weight: Tensor, format: str, scales: Any) -> Any:
        original = self.in_place(self._noted(weight))
        matrix = self._arena.quantize(original, cpp.Format[format], scales, torch.get_num_threads())
        if self._files:
            self._files.release(weight)
        return matrix

    def _noted(self, weight: Tensor) -> Tensor:
        self.rough_copies[id(weight)] = weight
        return weight.detach()
