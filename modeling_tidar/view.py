"""A view of a decoder: the same weights and code, with its projections replaced.

The backbone itself is never patched. So it stays the stock model, and each forward or `generate` call owns the state
of its view, which keeps threads apart and survives the second pass of gradient checkpointing.
"""

import functools
import types
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

RECORDING_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")
# Siblings with these names read the same input, so one product can serve them all.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Layers below these names get a changing selection of slots, choose that selection, or read the whole cache.
_LEFT_ALONE = {"experts", "router", "gate", "kv_b_proj"}


def projection_groups(decoder: nn.Module) -> list[list[str]]:
    """Returns the names of the linear layers in a stock decoder, grouped by the input that they share."""
    names = [name for name, module in decoder.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    groups: dict[str, list[str]] = {}
    for name in names:
        parent, _, last = name.rpartition(".")
        if _LEFT_ALONE.isdisjoint(name.split(".")):
            leader = next((joined[0] for joined in _JOINED if last in joined), last)
            groups.setdefault(f"{parent}.{leader}", []).append(name)
    return list(groups.values())


def weight_of(layer: nn.Module) -> Tensor:
    """Returns the (outputs, inputs) weight of a linear layer."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


class _Shared(nn.Module):
    """Runs a group's projection once for the members that ask for it with the same input."""

    def __init__(self, projection: Callable[[Tensor], Sequence[Tensor]]) -> None:
        super().__init__()
        self.projection = projection
        self.input: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}

    def forward(self, hidden: Tensor, member: int) -> Tensor:
        outputs = self.outputs if hidden is self.input else {}
        if member not in outputs:
            outputs = dict(enumerate(self.projection(hidden)))
        self.outputs = {index: output for index, output in outputs.items() if index != member}
        self.input = hidden if self.outputs else None
        return outputs[member]


class _Member(nn.Module):
    def __init__(self, shared: _Shared, index: int) -> None:
        super().__init__()
        self.shared = shared
        self.index = index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.shared.forward(hidden, self.index)


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))  # `copy.copy` fails on a module that FSDP has sharded.
    vars(twin).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    if "_old_forward" in vars(module):
        # Accelerate's offloading binds `forward` to the original, which would run the original's layers.
        vars(twin)["_old_forward"] = types.MethodType(type(module).forward, twin)
        vars(twin)["forward"] = functools.partial(vars(module)["forward"].func, twin)
    return twin


def view_of(
    decoder: nn.Module, groups: list[list[str]], projections: Sequence[Callable[[Tensor], Sequence[Tensor]]]
) -> nn.Module:
    """Returns a view in which each of `projections` gives the outputs of the layers in one of `groups`."""
    twins = {"": _shallow_copy(decoder)}

    def twin(name: str) -> nn.Module:
        if name not in twins:
            parent, _, last = name.rpartition(".")
            twins[name] = twin(parent)._modules[last] = _shallow_copy(decoder.get_submodule(name))
        return twins[name]

    for group, projection in zip(groups, projections, strict=True):
        shared = _Shared(projection)
        for index, name in enumerate(group):
            parent, _, last = name.rpartition(".")
            twin(parent)._modules[last] = _Member(shared, index)
    return twins[""]


def shallow_tree(module: nn.Module) -> nn.Module:
    """Returns a copy of a module and of all those in it. Only their weights are shared."""
    twin = _shallow_copy(module)
    twin._modules = {name: None if child is None else shallow_tree(child) for name, child in module._modules.items()}
    return twin
