"""The native runner's products, for small layers outside a model. None of them can change a text."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import library
from .matrices import Linear, Matrices


class NativeProducts:
    """Makes each projection once. Threads may share it."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Any] = {}

    def for_thread(self, quantized: str | None) -> Callable[[tuple[nn.Module, ...]], Callable[[Tensor], Tensor]]:
        """Returns a function from linear layers that share their input, to one that computes them side by side."""
        workspace, instructions = library.cpp.Workspace(), library.instruction_set()

        def product_of(layers: tuple[Any, ...]) -> Callable[[Tensor], Tensor]:
            if (key := (layers, quantized, instructions)) not in self._made:
                linears = [Linear(layer.weight, layer.weight, layer.bias) for layer in layers]
                self._made[key] = Matrices(instructions).projection(linears, quantized)
            projection, threads = self._made[key], library.threads()
            return lambda inputs: torch.from_numpy(
                workspace.project(projection, inputs.detach().float().contiguous(), None, threads)
            )

        return product_of
