"""What we need to know about a stock causal LM."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask
from transformers import PreTrainedConfig, PreTrainedModel

from .layout import Layout, sees

Masks = Tensor | dict[str, Tensor]


def has_rotary_positions(config: PreTrainedConfig) -> bool:
    return getattr(config, "rope_parameters", None) is not None


def rope_type(config: PreTrainedConfig) -> str | None:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type")


def position_limit(config: PreTrainedConfig) -> int:
    """Returns the most tokens that a row may have. Scaled rotary positions stretch what the config states."""
    rope = getattr(config, "rope_parameters", None) or {}
    stated = getattr(config, "max_position_embeddings", None) or sys.maxsize
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))


def drafting_limit(config: PreTrainedConfig) -> int:
    """Returns the first position that no guess or mask may take.

    Dynamic RoPE and LongRoPE change all slots of a forward once one of them is past the original length.
    """
    if rope_type(config) == "longrope":
        return config.rope_parameters["original_max_position_embeddings"]
    return config.max_position_embeddings if rope_type(config) == "dynamic" else position_limit(config)


def attention_masks(
    config: PreTrainedConfig, layout: Layout, dtype: torch.dtype, cached: Tensor | None = None
) -> Masks:
    """Returns the additive (rows, 1, slots, entries + slots) mask, or one for each layer type where they differ."""
    if "flash" in (config._attn_implementation or ""):
        raise ValueError(f"attn_implementation={config._attn_implementation!r} cannot take TiDAR's mask. Use 'sdpa'.")
    # A config can carry a window that its architecture has no use for.
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    masks = {}
    for kind in set(getattr(config, "layer_types", None) or ["sliding_attention"]):
        seen = sees(layout, cached, window if kind == "sliding_attention" else None)[:, None]
        masks[kind] = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
    return masks if len(masks) > 1 else masks.popitem()[1]


def map_masks(change: Callable[[Tensor], Any], masks: Masks) -> Any:
    return {kind: change(mask) for kind, mask in masks.items()} if isinstance(masks, dict) else change(masks)


def for_attention(config: PreTrainedConfig, masks: Masks) -> Any:
    """Returns `masks` as the backbone's attention takes them best. Flex attention then skips the empty tiles."""

    def as_block_mask(mask: Tensor) -> Any:
        seen, (rows, _, slots, keys) = mask[:, 0] == 0, mask.shape
        return create_block_mask(lambda row, _, slot, key: seen[row, slot, key], rows, None, slots, keys, mask.device)

    return map_masks(as_block_mask, masks) if config._attn_implementation == "flex_attention" else masks


class OutputHead:
    """Turns hidden states into logits as the backbone does. `product` stands in for its output layer."""

    def __init__(self, backbone: PreTrainedModel, product: Callable[[Tensor], Tensor] | None = None) -> None:
        self.layer: Any = backbone.get_output_embeddings()
        self.product = product or self.layer
        config = backbone.config
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._finish(self.product(hidden))

    def restricted(self, ids: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a head for the tokens `ids` alone, which reads only their rows of the weights."""
        if type(self.layer) is not nn.Linear or self.layer.weight.is_meta:
            return lambda hidden: self(hidden)[..., ids]
        weight = self.layer.weight.index_select(0, ids).float()
        bias = None if self.layer.bias is None else self.layer.bias[ids].float()
        return lambda hidden: self._finish(nn.functional.linear(hidden.float(), weight, bias))

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def sample_weights(module: nn.Module, per_tensor: int) -> list[Tensor]:
    """Returns a few evenly spaced values from each of the module's weights."""
    flat = [weight.detach().flatten() for weight in module.parameters() if not weight.is_meta]
    return [weight[:: max(1, len(weight) // per_tensor) | 1][:per_tensor] for weight in flat]


def fingerprint(backbone: PreTrainedModel) -> list[float]:
    """Returns up to 64 values from the backbone's matrices: enough to tell it from a fine-tuned copy."""
    matrices = [weight for weight in backbone.base_model.parameters() if weight.ndim > 1][1:]
    chosen = nn.ParameterList(matrices[:: max(1, len(matrices) // 8)][:8])
    return [value for sample in sample_weights(chosen, 8) for value in sample.tolist()]
