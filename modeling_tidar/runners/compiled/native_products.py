"""The native products, for the compiled runner of a family that the native runner does not know."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backbone.view import weight_of
from ..native import library
from ..native.matrices import Matrices
from .projections import Projection

# An operator takes only tensors and numbers, so it finds its weights by a number.
_PROJECTIONS: weakref.WeakValueDictionary[int, "NativeProjection"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_thread = threading.local()


def _project(hidden: Tensor, is_mask: Tensor | None, number: int, outputs: int) -> Tensor:
    if not hasattr(_thread, "workspace"):
        _thread.workspace = library.cpp.Workspace()
    masks = None if is_mask is None else is_mask.numpy()
    return torch.from_numpy(
        _thread.workspace.project(_PROJECTIONS[number].core, hidden.numpy(), masks, torch.get_num_threads())
    )


# `custom_op` would add more time to each call than a small product takes.
_OPERATORS = torch.library.Library("tidar_native", "DEF")
_OPERATORS.define("project(Tensor hidden, Tensor? is_mask, int number, int outputs) -> Tensor")
_OPERATORS.impl("project", _project, "CPU")
_OPERATORS.impl("project", lambda hidden, is_mask, number, outputs: hidden.new_empty(hidden.shape[0], outputs), "Meta")


class NativeProjection(Projection):
    """Reads weights where they lie if it can, and otherwise copies them."""

    core: Any

    def pack(self) -> None:
        if not hasattr(self, "number"):
            self.number = next(_NUMBERS)
            _PROJECTIONS[self.number] = self
        weights = [weight_of(layer).detach().contiguous() for layer in self.layers]
        biases = [getattr(layer, "bias", None) for layer in self.layers]
        self.core = Matrices(library.instruction_set()).projection(weights, biases, None, self.update)

    @classmethod
    def takes(cls, layer: torch.nn.Module) -> bool:
        return weight_of(layer).shape[1] % 8 == 0

    def forward(self, hidden: Tensor, is_mask: Tensor | None) -> Sequence[Tensor]:
        lines = hidden.detach().reshape(-1, hidden.shape[-1]).float().contiguous()
        output = torch.ops.tidar_native.project(lines, is_mask, self.number, sum(self.outputs))
        return output.to(hidden.dtype).view(*hidden.shape[:-1], -1).split(self.outputs, -1)
