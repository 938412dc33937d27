"""Has a model's own layers compute in float32, whatever the dtype of their weights, without a copy of those."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from ...backbone.adapter import Backbone
from ...backbone.view import shallow_tree
from ...internals import set_experts
from .library import cpp, threads
from .weights.deferred import DeferredWeight
from .weights.packed import PackedWeight
from .weights.pages import MappedFiles


def twin_of(backbone: Backbone) -> Backbone:
    """Returns a backbone for `InFloat32`, with a config and modules of its own. It shares all large weights."""
    stock: Any = shallow_tree(backbone.stock)
    set_experts(config := copy.copy(backbone.config), "eager")  # Then each expert is a linear layer.
    for module in stock.modules():
        if vars(module).get("config") is backbone.config:
            vars(module)["config"] = config
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 1 or type(module) is nn.Conv1d:
                vars(module)[name] = weight.float()
    return Backbone(stock)


def owners_of(values: Tensor, parameter: Tensor) -> dict[int, Tensor]:
    """Returns the `parameter` under the address of each matrix in its `values`: one, or one for each expert."""
    are_experts = values.ndim == 3 and values.shape[1] > 1
    return {matrix.data_ptr(): parameter for matrix in (values.detach() if are_experts else [values])}


class InFloat32(TorchFunctionMode):
    """Holds for this thread alone. The C++ code does the products, since it reads any weight where it lies.

    `note` gets the input, the weight and the output of each. `files` then releases the weight.
    """

    def __init__(
        self, backbone: Backbone, instructions: str, files: MappedFiles | None, note: Callable[..., None]
    ) -> None:
        super().__init__()
        self._instructions, self._files, self._note, self._workspace = instructions, files, note, cpp.Workspace()
        # The parameter that each matrix is, or is one expert of, by where the matrix starts.
        self.owners: dict[int, Tensor] = {}
        for weight in backbone.stock.parameters():
            if not isinstance(weight, PackedWeight | DeferredWeight):
                self.owners |= owners_of(weight, weight)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear:
            return self._linear(*args, **kwargs or {})
        if function is torch.addmm:  # GPT-2
            return self._linear(args[1], args[2].T, args[0])
        has_packed = len(args) > 1 and isinstance(args[1], PackedWeight)
        if function is embedding and has_packed:
            return embedding(args[0], args[1].float())
        if function in (Tensor.matmul, Tensor.__matmul__) and (
            has_packed or args[1].data_ptr() in self.owners
        ):  # gpt-oss
            return self._linear(args[0], args[1].T)
        output = function(*args, **kwargs or {})
        return output.float() if function is embedding else output

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, PackedWeight):
            matrix = weight.matrix_for(self._instructions)
        else:
            matrix = cpp.Matrix(self._instructions, weight.detach(), exact=True)
        layer = cpp.Projection([cpp.Linear(matrix)])
        lines = hidden.detach().reshape(-1, hidden.shape[-1]).float().contiguous()
        output = torch.from_numpy(self._workspace.project(layer, lines.numpy(), None, threads()))
        self._note(lines, weight, output)
        if self._files:
            self._files.release(self.owners.get(weight.data_ptr(), weight))
        output = output.view(*hidden.shape[:-1], len(weight))
        return output if bias is None else output + bias
