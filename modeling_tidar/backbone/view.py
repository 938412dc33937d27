"""A view of a decoder: the same weights and code, with its projections replaced.

The backbone itself is never patched. So it stays the stock model, and each training forward or runner owns the state
of its view, which keeps threads apart and survives the second pass of gradient checkpointing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..internals import children_of, shallow_copy

RECORDING_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether a layer is just its weight and bias, and so not quantized and without an adapter."""
    return type(layer) in (nn.Linear, Conv1D) and not hasattr(layer.weight, "__tensor_flatten__")


def shape_of(layer: Any) -> tuple[int, int]:
    """Returns a linear layer's outputs and inputs. A quantized weight may have another shape."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def weight_of(layer: nn.Module) -> Tensor:
    """Returns the (outputs, inputs) weight of a linear layer."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


class Call(nn.Module):
    """Puts a function in the place of a module."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.function(hidden_states)


class _Shared:
    """Runs a group's projection once for the members that ask for it with the same input."""

    def __init__(self, projection: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self.projection = projection
        self.input: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}

    def __call__(self, hidden: Tensor, member: int) -> Tensor:
        outputs = self.outputs if hidden is self.input else {}
        if member not in outputs:
            outputs = dict(enumerate(self.projection(hidden)))
        self.outputs = {index: output for index, output in outputs.items() if index != member}
        self.input = hidden if self.outputs else None
        return outputs[member]


class View:
    """A copy of a model that shares its weights, and all modules that nobody asks it for.

    Attributes:
        root: The copy of the model itself.
    """

    def __init__(self, model: nn.Module) -> None:
        self.root = shallow_copy(model)
        self._model = model
        self._copies = {"": self.root}

    def module(self, name: str) -> nn.Module:
        """Returns the view's copy of a submodule, which can be changed. Those above it are copied too."""
        if name not in self._copies:
            self._copies[name] = shallow_copy(self._model.get_submodule(name))
            self.put(name, self._copies[name])
        return self._copies[name]

    def put(self, name: str, module: nn.Module) -> None:
        """Puts `module` in the place of a submodule."""
        parent, _, last = name.rpartition(".")
        children_of(self.module(parent))[last] = module

    def put_projections(
        self, groups: list[tuple[str, ...]], projections: Sequence[Callable[[Tensor], Sequence[Tensor]]]
    ) -> Self:
        """Puts each of `projections` in the place of a group of linear layers, whose outputs it returns."""
        for group, projection in zip(groups, projections, strict=True):
            shared = _Shared(projection)
            for index, name in enumerate(group):
                self.put(name, Call(functools.partial(shared, member=index)))
        return self


def shallow_tree(module: nn.Module) -> nn.Module:
    """Returns a copy of a module and of all those in it. Only their weights are shared."""
    twin = shallow_copy(module)
    children = children_of(twin)
    children.update({name: shallow_tree(child) for name, child in children.items() if child is not None})
    return twin
