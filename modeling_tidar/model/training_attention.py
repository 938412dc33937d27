"""Attention for training masks on a CPU, where the backward pass of SDPA takes three times as long as this one's."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..internals import attention_of, set_attention
from ..namespace import NAMESPACE

_NAME = f"{NAMESPACE}_products"
# It keeps its scores for the backward pass, and SDPA does not. So rows with more pairs of slots are left to SDPA.
_MOST_PAIRS = 2**18


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    rows, heads, slots, width = query.shape
    _, kv_heads, keys, _ = key.shape
    is_special = kwargs.get("dropout") or any(kwargs.get(name) is not None for name in ("position_bias", "s_aux"))
    if is_special or slots * keys > _MOST_PAIRS or attention_mask.shape[1] > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    # The query heads of one KV head go along the query axis, which saves a copy of the keys for each.
    query = (query * (kwargs.get("scaling") or width**-0.5)).reshape(rows, kv_heads, -1, width)
    scores = (query @ key.mT).view(rows, kv_heads, -1, slots, keys) + attention_mask[:, None]
    output = scores.softmax(-1).flatten(2, 3).to(value.dtype) @ value
    return output.view(rows, heads, slots, -1).transpose(1, 2).contiguous(), None


def attend_by_products(view: nn.Module, decoder: PreTrainedModel) -> None:
    """On a CPU, gives a view of `decoder` this attention in place of SDPA. Modules that they share keep SDPA."""
    if decoder.device.type == "cpu" and attention_of(decoder.config) == "sdpa" and decoder.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        config = copy.copy(decoder.config)
        shared = set(decoder.modules())
        set_attention(config, _NAME)
        for module in view.modules():
            if module not in shared and hasattr(module, "is_causal") and vars(module).get("config") is decoder.config:
                vars(module)["config"] = config
