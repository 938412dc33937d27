"""The attention of the compiled runner. It only reads the cache, and takes the slots of all rows in one line."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ...namespace import NAMESPACE
from .layers import StepState

ATTENTION = f"{NAMESPACE}_step"


# As an operator it is opaque to the compiler, so that one compiled step serves any rows, slots and cache length.
@torch.library.custom_op(f"{NAMESPACE}::attention", mutates_args=())
def portable_attention(
    query: Tensor, key: Tensor, value: Tensor, store: Tensor, seen: Tensor, layer: int, scale: float
) -> Tensor:
    """Returns (slots, heads, width) for a (heads, slots, width) query, key and value, with all rows' slots in a line.

    `seen` is (rows, 1, entries + slots of a row, slots of a row).
    """
    rows, _, keys, slots = seen.shape
    heads, shared = len(query), len(key)
    query, key, value = (part.unflatten(1, (rows, slots)).transpose(0, 1) for part in (query, key, value))
    if keys > slots:
        key = torch.cat([store[2 * layer, :rows, :, : keys - slots], key], dim=2)
        value = torch.cat([store[2 * layer + 1, :rows, :, : keys - slots], value], dim=2)
    # Heads that share their keys go along the query axis, which saves a copy of the keys for each.
    mask = seen.mT.repeat(1, 1, heads // shared, 1)
    output = scaled_dot_product_attention(query.reshape(rows, shared, -1, key.shape[-1]), key, value, mask, scale=scale)
    return output.reshape(rows, heads, slots, -1).transpose(1, 2).reshape(rows * slots, heads, -1).contiguous()


portable_attention.register_fake(lambda query, *_: query.new_empty(query.shape[1], query.shape[0], query.shape[2]))


def scale_of(query: Tensor, kwargs: dict[str, Any]) -> float:
    """Returns the scale of the scores. Raises `NotImplementedError` if a layer asks for more than that."""
    for name in ("softcap", "s_aux", "position_bias"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"its attention has a {name}")
    return kwargs.get("scaling") or query.shape[-1] ** -0.5


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    state: StepState = module.tidar_state  # type: ignore[assignment]
    operators, scale = getattr(torch.ops, NAMESPACE), scale_of(query, kwargs)
    output = operators.attention(query[0], key[0], value[0], state.store, attention_mask, len(state.fresh) // 2, scale)
    state.fresh += [key[0], value[0]]
    return output[None], None


AttentionInterface.register(ATTENTION, _attend)
