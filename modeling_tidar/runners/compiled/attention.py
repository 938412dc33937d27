"""Attention over the paged KV cache, for the slots of all rows in one line."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ...namespace import NAMESPACE

ATTENTION = f"{NAMESPACE}_paged"


class PassTensors(NamedTuple):
    """What the layers need in one pass through the decoder, besides the arguments that Transformers hands down.

    Attributes:
        is_mask: (rows * slots,) True where the LoRAs apply. It is empty in a pass without masks.
        slot_pages: (rows * slots,) The page that gets each slot's keys and values.
        table: (rows, keys) The pages that each row's attention reads.
        buffers: The cache buffer of each layer.
    """

    is_mask: Tensor
    slot_pages: Tensor
    table: Tensor
    buffers: list[Tensor]


@dataclass
class PassState:
    """What the layers of one view of the decoder share while it runs.

    `layer` counts the calls of attention, and `inputs` has the input of each tapped layer, by its index.
    """

    tensors: PassTensors = field(init=False)
    layer: int = 0
    inputs: dict[int, Tensor] = field(default_factory=dict)


def _paged_attention(
    query: Tensor, fresh: Tensor, buffer: Tensor, slot_pages: Tensor, table: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Writes the `fresh` keys and values to the cache, gathers the pages of `table`, and attends to those.

    `query` and the result are (rows * slots, heads, width). `fresh` is (rows * slots, 2, KV heads, width), and the
    additive `mask` is (rows, 1, slots, keys).
    """
    (rows, _, slots, _), (_, _, kv_heads, width) = mask.shape, fresh.shape
    buffer.index_copy_(0, slot_pages, fresh)
    keys, values = buffer.index_select(0, table.flatten()).unflatten(0, table.shape).permute(2, 0, 3, 1, 4)
    # The heads of one KV head go along the query axis. With a mask, SDPA would otherwise copy the keys for each.
    grouped = query.unflatten(0, (rows, slots)).transpose(1, 2).reshape(rows, kv_heads, -1, width)
    mask = mask.repeat(1, 1, query.shape[1] // kv_heads, 1)
    output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return output.unflatten(2, (-1, slots)).permute(0, 3, 1, 2, 4).contiguous().view(query.shape)


# The compiler does not look into an operator, so one compiled decoder serves all numbers of rows, slots and keys.
paged_attention = torch.library.custom_op(f"{NAMESPACE}::paged_attention", _paged_attention, mutates_args=["buffer"])
paged_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"its attention has a {name}")
    state: PassState = module.tidar_state  # type: ignore[assignment]
    _, slot_pages, table, buffers = state.tensors
    if state.layer >= len(buffers):
        raise NotImplementedError("its layers attend more than once")
    buffer, scale = buffers[state.layer], kwargs.get("scaling") or query.shape[-1] ** -0.5
    state.layer += 1
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    fresh = torch.stack([key, value], 1)
    return paged_attention(query.contiguous(), fresh, buffer, slot_pages, table, attention_mask, scale)[None], None


AttentionInterface.register(ATTENTION, _attend)
