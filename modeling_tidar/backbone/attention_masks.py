"""Turns a layout into the attention masks that a backbone takes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers import PreTrainedConfig

from ..internals import attention_of
from ..layout import Chunk, Layout, Slots

AttentionMasks = Tensor | dict[str, Tensor]
_Mask = TypeVar("_Mask")
# The kinds of layer that we can run, by their names in a config, with the attention that each has.
ATTENTION_IN = {
    "full_attention": "full_attention",
    "sliding_attention": "sliding_attention",
    "chunked_attention": "chunked_attention",
    "hybrid": "full_attention",
    "hybrid_sliding": "sliding_attention",
    "linear_attention": "",
    "conv": "",
    "mlp": "",
    "moe": "",
}
RECURRENT = {"hybrid", "hybrid_sliding", "linear_attention", "conv"}


def layer_kinds(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def check_attention(implementation: str | None) -> None:
    if "flash" in (implementation or ""):
        raise ValueError(f"attn_implementation={implementation!r} cannot take TiDAR's attention mask. Use 'sdpa'.")


def window_of(config: PreTrainedConfig, kind: str | None) -> int | None:
    """Returns the sliding window of a kind of layer, if it has one. None is the kind where a config lists none."""
    if kind == "chunked_attention":
        return Chunk(config.attention_chunk_size)
    # A config can carry a window that its architecture has no use for.
    is_sliding = kind in ("sliding_attention", None) and hasattr(type(config), "sliding_window")
    return config.sliding_window if is_sliding else None


def sees_spans(config: PreTrainedConfig, window: int | None) -> bool:
    """Whether a span can see itself in the layers with this window. Gemma 4 keeps its full attention causal."""
    return window is not None or not config.model_type.startswith("gemma4")


def attention_masks(
    config: PreTrainedConfig,
    layout: Layout | Slots,
    dtype: torch.dtype,
    cached: Tensor | None = None,
    span_ends: Tensor | None = None,
) -> AttentionMasks:
    """Returns the additive (rows, 1, slots, cache length + slots) attention mask, or one for each kind of layer.

    `Slots.table` explains `cached` and `span_ends`.
    """
    check_attention(attention_of(config))
    slots = layout.slots() if isinstance(layout, Layout) else layout

    def mask_for(window: int | None) -> Tensor:
        seen = slots.table(cached, window, span_ends if sees_spans(config, window) else None)
        return additive(seen[:, None], dtype)

    return for_each_window(config, mask_for)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    # Scores can be as large as float16's `min`, and would outweigh it. No slot is blind, so an infinity is safe.
    hidden = -torch.inf if dtype == torch.float16 else torch.finfo(dtype).min
    return torch.full_like(seen, hidden, dtype=dtype).masked_fill_(seen, 0)


def for_each_window(config: PreTrainedConfig, make: Callable[[int | None], _Mask]) -> _Mask | dict[str, _Mask]:
    """Returns the mask that `make` gives for a sliding window, or one for each kind of layer."""
    kinds = sorted({ATTENTION_IN[kind] for kind in layer_kinds(config)} - {""}) or ["sliding_attention"]
    masks = {kind: make(window_of(config, kind)) for kind in kinds}
    return masks if len(masks) > 1 else masks[kinds[0]]


def map_masks(change: Callable[[Tensor], _Mask], masks: AttentionMasks) -> _Mask | dict[str, _Mask]:
    """Applies `change` to the one attention mask, or to that of each layer type."""
    return {kind: change(mask) for kind, mask in masks.items()} if isinstance(masks, dict) else change(masks)


def for_attention(config: PreTrainedConfig, masks: Any) -> Any:
    """Returns `masks` as the backbone's attention takes them best. Flex attention then skips the empty tiles."""

    def as_block_mask(mask: Tensor | BlockMask) -> BlockMask:
        if isinstance(mask, BlockMask):
            return mask
        rows, _, slots, keys = mask.shape
        seen = mask[:, 0] == 0
        return create_block_mask(lambda row, _, slot, key: seen[row, slot, key], rows, None, slots, keys, mask.device)

    if attention_of(config) == "flex_attention":
        masks = map_masks(as_block_mask, masks)
    kinds = layer_kinds(config)
    if isinstance(masks, dict) and kinds & RECURRENT:
        return masks | {kind: masks.get(ATTENTION_IN[kind]) for kind in {*kinds, "linear_attention"}}
    return masks
