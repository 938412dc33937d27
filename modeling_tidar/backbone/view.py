"""A view of a decoder: the same weights and code, with its projections replaced.

The backbone itself is never patched. So it stays the stock model, and each training forward or runner owns the state
of its view, which keeps threads apart and survives the second pass of gradient checkpointing.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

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


def put(twin: Callable[[str], nn.Module], name: str, module: nn.Module) -> None:
    """Puts `module` at `name` in a view, whose modules `twin` returns."""
    parent, _, last = name.rpartition(".")
    children_of(twin(parent))[last] = module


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


def twins_of(model: nn.Module) -> Callable[[str], nn.Module]:
    """Returns a function from a submodule's name to its shallow copy, within one such copy of `model`, named ""."""
    twins = {"": shallow_copy(model)}

    def twin(name: str) -> nn.Module:
        for path in itertools.accumulate(name.split(".") if name else (), "{}.{}".format):
            if path not in twins:
                twins[path] = shallow_copy(model.get_submodule(path))
                put(twins.__getitem__, path, twins[path])
        return twins[name]

    return twin


def view_of(
    twin: Callable[[str], nn.Module],
    groups: list[tuple[str, ...]],
    projections: Sequence[Callable[[Tensor], Sequence[Tensor]]],
) -> nn.Module:
    """Returns the decoder's copy that `twin` belongs to, with each of `projections` in place of one of `groups`."""
    for group, projection in zip(groups, projections, strict=True):
        shared = _Shared(projection)
        for index, name in enumerate(group):
            put(twin, name, Call(functools.partial(shared, member=index)))
    return twin("")


def shallow_tree(module: nn.Module) -> nn.Module:
    """Returns a copy of a module and of all those in it. Only their weights are shared."""
    twin = shallow_copy(module)
    children = children_of(twin)
    children.update({name: shallow_tree(child) for name, child in children.items() if child is not None})
    return twin
