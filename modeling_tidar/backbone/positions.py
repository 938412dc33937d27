"""Which positions a backbone has, and how far they go."""

import sys
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedConfig

_RESCALING = ("longrope", "dynamic")


@dataclass(frozen=True)
class Positions:
    """The positions of one backbone.

    Attributes:
        limit: The most tokens that a prompt or a training row may have.
        drafting_limit: The first position that no guess or mask may take.
        rope_type: The kind of rotary positions, such as "default" or "longrope". None for learned positions.
        recomputes_at: The length of text at which stock `generate` drops its KV cache and prefills again, if any.
    """

    limit: int
    drafting_limit: int
    rope_type: str | None
    recomputes_at: int | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        rope = getattr(config, "rope_parameters", None)
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        stated = stated or sys.maxsize
        if rope is None:
            return cls(stated, stated, None)
        # Each kind of layer may have its own parameters. Those that change with the text's length set the limits.
        by_layer = (nested for nested in rope.values() if isinstance(nested, dict))
        rope = next((nested for nested in by_layer if nested.get("rope_type") in _RESCALING), rope)
        # Scaled rotary positions stretch what the config states.
        original = rope.get("original_max_position_embeddings", stated)
        kind = rope.get("rope_type", "default")
        limit = max(stated, int(original * (rope.get("factor") or 1)))
        # These two kinds change all slots of a forward once one of them is past the original length.
        drafting_limit = {"longrope": original, "dynamic": stated}.get(kind, limit)
        # Only the Phi models throw away the keys that LongRoPE's short factors have rotated.
        recomputes = kind == "longrope" and config.model_type.startswith("phi")
        return cls(limit, drafting_limit, kind, original + 1 if recomputes else None)

    @property
    def are_rotary(self) -> bool:
        return self.rope_type is not None

    def rescales_at(self, length: int) -> bool:
        """Whether a text of `length` tokens changes the rotary frequencies, for every row in its forward."""
        return self.rope_type in _RESCALING and length > self.drafting_limit

    def frequencies_at(self, length: int) -> int:
        """Tells apart the rotary frequencies of texts. LongRoPE has two sets, and dynamic RoPE one for each length."""
        if not self.rescales_at(length):
            return 0
        return length if self.rope_type == "dynamic" else 1

    def prefilled_with(self, prompt_length: int, length: int) -> int:
        """Returns the length whose frequencies a prompt's keys have, once its text has grown to `length` tokens."""
        if self.recomputes_at is not None and length >= self.recomputes_at:
            return max(prompt_length, self.recomputes_at)
        return prompt_length

    def check(self, length: int, what: str) -> None:
        """Raises `ValueError` if `length` tokens are too many. `what` names them in the message."""
        if length > self.limit:
            raise ValueError(f"A {what} of {length} tokens is longer than the model's {self.limit} positions.")


def kinds_of(rotary: nn.Module) -> list[str | None]:
    """Returns the kinds of layer for which a rotary embedding has frequencies, or `[None]` where all share them."""
    return list(rotary.rope_type) if isinstance(rotary.rope_type, dict) else [None]


def reset_dynamic_rope(decoder: nn.Module, device: torch.device) -> None:
    """Has dynamic RoPE forget the longest text that it has met, whose frequencies it would keep for shorter ones."""
    first = torch.zeros(1, 1, dtype=torch.long, device=device)
    for rotary in (module for module in decoder.modules() if hasattr(module, "original_max_seq_len")):
        for kind in kinds_of(rotary):
            if kind is None:
                rotary(first.float(), first)
            else:
                rotary(first.float(), first, kind)
