"""Turns a layout into the attention masks that a backbone takes."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers import PreTrainedConfig

from ..internals import attention_of
from ..layout import Layout, sees

AttentionMasks = Tensor | dict[str, Tensor]
_Changed = TypeVar("_Changed")


def check_attention(implementation: str | None) -> None:
    if "flash" in (implementation or ""):
        raise ValueError(f"attn_implementation={implementation!r} cannot take TiDAR's attention mask. Use 'sdpa'.")


def window_of(config: PreTrainedConfig, kind: str | None) -> int | None:
    """Returns the sliding window of a kind of layer, if it has one. None is the kind where a config lists none."""
    # A config can carry a window that its architecture has no use for.
    is_sliding = kind in ("sliding_attention", None) and hasattr(type(config), "sliding_window")
    return config.sliding_window if is_sliding else None


def attention_masks(
    config: PreTrainedConfig, layout: Layout, dtype: torch.dtype, cached: Tensor | None = None
) -> AttentionMasks:
    """Returns the additive (rows, 1, slots, entries + slots) attention mask, or one for each kind of layer."""
    check_attention(attention_of(config))
    # Scores can be as large as float16's `min`, and would outweigh it. No slot is blind, so an infinity is safe.
    hidden = -torch.inf if dtype == torch.float16 else torch.finfo(dtype).min
    masks = {}
    for kind in set(getattr(config, "layer_types", None) or ["sliding_attention"]):
        seen = sees(layout, cached, window_of(config, kind))[:, None]
        masks[kind] = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, hidden)
    return masks if len(masks) > 1 else masks.popitem()[1]


def map_masks(change: Callable[[Tensor], _Changed], masks: AttentionMasks) -> _Changed | dict[str, _Changed]:
    """Applies `change` to the one attention mask, or to that of each layer type."""
    return {kind: change(mask) for kind, mask in masks.items()} if isinstance(masks, dict) else change(masks)


def for_attention(config: PreTrainedConfig, masks: AttentionMasks) -> AttentionMasks | BlockMask | dict[str, BlockMask]:
    """Returns `masks` as the backbone's attention takes them best. Flex attention then skips the empty tiles."""

    def as_block_mask(mask: Tensor) -> BlockMask:
        seen, (rows, _, slots, keys) = mask[:, 0] == 0, mask.shape
        return create_block_mask(lambda row, _, slot, key: seen[row, slot, key], rows, None, slots, keys, mask.device)

    return map_masks(as_block_mask, masks) if attention_of(config) == "flex_attention" else masks
