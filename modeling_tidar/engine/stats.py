"""How well drafting went."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class DraftStats:
    """How well drafting went in one call.

    Attributes:
        tokens: New tokens, over all rows.
        forwards: Forwards, the prompt's included.
        accepted_histogram: Item `n` counts the forwards in which a row accepted `n` guesses, and so got `n + 1` tokens.
        sources: For each row and each of its new tokens: "mask", "draft", "lookup" or "forced" for an accepted
            guess, otherwise "model". "lookup" is any source that `draft_lookup` switches on.
        runner: The runner that computed the model, or "stock" where the call was left to Transformers' own decoding.
        reason: Why the call got "stock" or, without asking for it, "plain".
        cached_tokens: The tokens of prompts, over all rows, that the prefix cache has saved from being prefilled.
    """

    tokens: int
    forwards: int
    accepted_histogram: list[int]
    sources: list[list[str]]
    runner: str = field(default="stock", compare=False)
    reason: str | None = field(default=None, compare=False)
    cached_tokens: int = field(default=0, compare=False)

    @property
    def tokens_per_forward(self) -> float:
        """The tokens that a forward gave a row, on average."""
        return self.tokens / max(1, sum(self.accepted_histogram))

    @classmethod
    def joined(cls, parts: Sequence[Self], forwards: int, reason: str | None) -> Self:
        """Returns the statistics of several requests that shared `forwards` forwards."""
        counts = itertools.zip_longest(*(part.accepted_histogram for part in parts), fillvalue=0)
        sources = [row for part in parts for row in part.sources]
        tokens = sum(part.tokens for part in parts)
        cached_tokens = sum(part.cached_tokens for part in parts)
        return cls(tokens, forwards, list(map(sum, counts)), sources, parts[0].runner, reason, cached_tokens)
