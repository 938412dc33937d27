"""A view of vLLM's model, whose linear layers add the drafter's LoRAs to the masks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, QKVParallelLinear, RowParallelLinear

from ..backbone.view import View
from ..model.drafter import layers_of

# Their checkpoints join query, key and value in the order that vLLM keeps. Others interleave them by head.
_JOINED_ALIKE = ("gpt2", "phi3")


class _LoRAProduct:
    """Stands in for a layer's `quant_method`, and so adds the LoRA before the ranks add up their parts."""

    has_run = False

    def __init__(self, layer: LinearBase, down: Tensor, up: Tensor, is_mask: Tensor) -> None:
        self._layer, self._is_mask = layer, is_mask
        self._down, self._up = (matrix.to(is_mask, copy=True).contiguous() for matrix in (down, up))

    def apply(self, _: LinearBase, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        self.has_run = True
        output = self._layer.quant_method.apply(self._layer, hidden, bias=bias)
        narrow = linear(hidden, self._down).view(-1, len(self._is_mask), len(self._down)) * self._is_mask
        return output + linear(narrow, self._up).view(output.shape)


def _share(layer: LinearBase, down: Tensor, up: Tensor, places: list[int]) -> tuple[Tensor, Tensor]:
    """Returns this rank's part of a LoRA, cut as the layer's weight is.

    `places` tells which of the layer's joined outputs each part of `up` belongs to. Without them, `up` is in order.
    """
    if isinstance(layer, RowParallelLinear):
        return down.chunk(layer.tp_size, 1)[layer.tp_rank], up
    if not isinstance(layer, ColumnParallelLinear):
        return down, up
    sizes = layer.output_partition_sizes
    # With more ranks than KV heads, neighbours hold copies of one head.
    copies = [1, *[layer.num_kv_head_replicas] * 2] if isinstance(layer, QKVParallelLinear) else [1] * len(sizes)
    places = places or list(range(len(sizes)))
    parts = dict(zip(places, up.split([sizes[at] * layer.tp_size // copies[at] for at in places]), strict=True))
    return down, torch.cat([parts[at].split(size)[layer.tp_rank // copies[at]] for at, size in enumerate(sizes)])


def _find(group: list[str], model: Any, layers: dict[str, LinearBase]) -> tuple[str, list[int]]:
    """Returns the name of vLLM's layer for a group of Transformers' layers, and the place of each in it."""
    (parent, _, name), places = group[0].rpartition("."), []
    members = [member.rpartition(".")[2] for member in group]
    for joined, order in getattr(model, "packed_modules_mapping", {}).items():
        if len(members) > 1 and sorted(order) == sorted(members):
            name, places = joined, [order.index(member) for member in members]
    found = [path for path in layers if f".{path}".endswith(f".{parent}.{name}")]
    is_alike = len(found) == 1 and (places or len(group) == 1)
    if is_alike and isinstance(layers[found[0]], QKVParallelLinear):
        is_alike = places or model.config.model_type in _JOINED_ALIKE
    if not is_alike:
        raise ValueError(f"The method 'tidar' cannot place the LoRA of {group[0]} in vLLM's {type(model).__name__}.")
    return found[0], places


def view_with_loras(model: nn.Module, weights: dict[str, Tensor], is_mask: Tensor) -> nn.Module:
    """Returns the view. `is_mask` is (a request's slots, 1), in the model's dtype and on its device."""
    view = View(model)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LinearBase)}
    for key in weights:
        if key.startswith("updates.") and key.endswith("-up"):
            name, places = _find(layers_of(key.removeprefix("updates.")), model, layers)
            lora = _share(layers[name], weights[key.removesuffix("up") + "down"], weights[key], places)
            product = _LoRAProduct(layers[name], *lora, is_mask)
            vars(view.module(name)).update(quant_method=product, requires_unquantized_input=True)
    return view.root


def check_loras_ran(view: nn.Module) -> None:
    """Raises if a forward has passed by one of the view's layers. The guesses would be poor."""
    for name, layer in view.named_modules():
        if isinstance(product := getattr(layer, "quant_method", None), _LoRAProduct) and not product.has_run:
            raise ValueError(f"The method 'tidar' cannot add a LoRA to {name}, which vLLM does not call as a layer.")
