"""Which positions a backbone has, and how far they go."""

import sys
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Positions:
    """The positions of one backbone.

    Attributes:
        limit: The most tokens that a prompt or a training row may have.
        drafting_limit: The first position that no guess or mask may take.
        rope_type: The kind of rotary positions, such as "default" or "longrope". None for learned positions.
    """

    limit: int
    drafting_limit: int
    rope_type: str | None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        rope = getattr(config, "rope_parameters", None)
        stated = getattr(config, "max_position_embeddings", None) or sys.maxsize
        if rope is None:
            return cls(stated, stated, None)
        # Scaled rotary positions stretch what the config states.
        original, kind = rope.get("original_max_position_embeddings", stated), rope.get("rope_type", "default")
        limit = max(stated, int(original * (rope.get("factor") or 1)))
        # These two kinds change all slots of a forward once one of them is past the original length.
        return cls(limit, {"longrope": original, "dynamic": stated}.get(kind, limit), kind)

    @property
    def are_rotary(self) -> bool:
        return self.rope_type is not None

    def rescales_at(self, length: int) -> bool:
        """Whether a text of `length` tokens changes the rotary frequencies, for every row in its forward."""
        return self.rope_type in ("longrope", "dynamic") and length > self.drafting_limit

    def check(self, length: int, what: str) -> None:
        """Raises `ValueError` if `length` tokens are too many. `what` names them in the message."""
        if length > self.limit:
            raise ValueError(f"A {what} of {length} tokens is longer than the model's {self.limit} positions.")
