"""The native runner's matrix products, for the compiled runner on a CPU."""

import itertools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...backbone.view import weight_of
from ...model.drafter import LoRA
from ...namespace import NAMESPACE
from ..native import library
from ..native.matrices import Linear, Matrices
from ..native.obstacles import DTYPES
from .projections import Projection

# An operator takes only tensors and numbers, so it finds its packed weights by a number.
_PROJECTIONS: weakref.WeakValueDictionary[int, "NativeProjection"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_thread = threading.local()


def _project(hidden: Tensor, is_mask: Tensor | None, number: int, outputs: int) -> Tensor:
    if not hasattr(_thread, "workspace"):
        _thread.workspace = library.cpp.Workspace()
    masks = is_mask.numpy() if is_mask is not None and is_mask.numel() else None
    return torch.from_numpy(
        _thread.workspace.project(_PROJECTIONS[number].core, hidden.numpy(), masks, library.threads())
    )


# `custom_op` would add more time to each call than a small product takes.
_OPERATORS = torch.library.Library(NAMESPACE, "FRAGMENT")
_OPERATORS.define("native_product(Tensor hidden, Tensor? is_mask, int number, int outputs) -> Tensor")
_OPERATORS.impl("native_product", _project, "CPU")
_OPERATORS.impl("native_product", lambda hidden, _, __, outputs: hidden.new_empty(hidden.shape[0], outputs), "Meta")
native_product = getattr(torch.ops, NAMESPACE).native_product.default


class NativeProjection(Projection):
    """Reads weights where they lie if it can. It copies those that are transposed, as GPT-2's, or fit bfloat16."""

    def __init__(self, layers: Sequence[nn.Module], lora: LoRA | None) -> None:
        super().__init__(layers, lora)
        self.number = next(_NUMBERS)
        _PROJECTIONS[self.number] = self

    @staticmethod
    def takes(layer: nn.Module) -> bool:
        weight = weight_of(layer)
        return library.cpp is not None and weight.is_cpu and weight.dtype in DTYPES

    def load(self) -> list[Tensor]:
        matrices = Matrices(library.instruction_set())
        linears = [
            Linear(
                layer.get_parameter("weight"),
                weight_of(layer),
                getattr(layer, "bias", None),
                (self.lora, index) if self.lora else None,
            )
            for index, layer in enumerate(self.layers)
        ]
        self.core = matrices.projection(linears)
        return [*matrices.exact_copies.values(), *matrices.lora_copies]

    def forward(self, hidden: Tensor, is_mask: Tensor | None = None) -> Sequence[Tensor]:
        lines = hidden.detach().reshape(-1, hidden.shape[-1]).float().contiguous()
        output = native_product(lines, is_mask, self.number, sum(self.outputs))
        return output.to(hidden.dtype).view(*hidden.shape[:-1], -1).split(self.outputs, -1)
