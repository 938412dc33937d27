"""Which positions a backbone has, and how far they go."""

import sys

from transformers import PreTrainedConfig


def has_rotary_positions(config: PreTrainedConfig) -> bool:
    return getattr(config, "rope_parameters", None) is not None


def rope_type(config: PreTrainedConfig) -> str | None:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type")


def position_limit(config: PreTrainedConfig) -> int:
    """Returns the most tokens that a row may have. Scaled rotary positions stretch what the config states."""
    rope = getattr(config, "rope_parameters", None) or {}
    stated = getattr(config, "max_position_embeddings", None) or sys.maxsize
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))


def check_length(config: PreTrainedConfig, length: int, what: str) -> None:
    if length > (limit := position_limit(config)):
        raise ValueError(f"A {what} of {length} tokens is longer than the model's {limit} positions.")


def drafting_limit(config: PreTrainedConfig) -> int:
    """Returns the first position that no guess or mask may take.

    Dynamic RoPE and LongRoPE change all slots of a forward once one of them is past the original length.
    """
    if rope_type(config) == "longrope":
        return config.rope_parameters["original_max_position_embeddings"]
    return config.max_position_embeddings if rope_type(config) == "dynamic" else position_limit(config)
