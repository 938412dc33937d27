"""A row's text as the prefix cache compares it."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...backbone.positions import Positions
from ..row import Row
from .privacy import Privacy


@dataclass(frozen=True, eq=False)
class Text:
    """All that a row's keys and values depend on, besides the model, and who may reuse them.

    Attributes:
        tokens: Its ids. In a span, negative numbers that spell the span's key take their place.
        privacy: That of its prompt.
        ends: The positions at which whole prompts and answers end in it, rising. An answer's last token is left out,
            since the KV cache lacks it.
        frequencies: Tells apart the rotary frequencies of its prompt, where they depend on the length.
        spans: The start and the end of each.
    """

    tokens: np.ndarray
    privacy: Privacy
    ends: tuple[int, ...]
    frequencies: int = 0
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, row: Row, positions: Positions) -> Self | None:
        """Returns None for a row that is to share nothing, or came as keys and values or as unnamed embeddings."""
        prompt = row.prompt
        if prompt.privacy is None or prompt.given:
            return None
        tokens = np.array(row.tokens, np.int64)
        for span in prompt.spans:
            if span.key is None:
                return None
            words = np.frombuffer(hashlib.sha256(span.key).digest(), np.int64) | np.iinfo(np.int64).min
            tokens[span.start : span.end] = np.resize(words, span.length)
        ends = len(prompt.tokens), max(len(prompt.tokens), len(tokens) - 1)
        frequencies = positions.frequencies_at(positions.prefilled_with(len(prompt.tokens), row.length))
        return cls(tokens, prompt.privacy, ends, frequencies, tuple((span.start, span.end) for span in prompt.spans))

    def common(self, other: "Text") -> int:
        """Returns for how many tokens it has the keys and values of another text of its owner."""
        if self.frequencies != other.frequencies or self.privacy.owner != other.privacy.owner:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differences = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return self.before_spans(int(differences[0]) if len(differences) else length)

    def match(self, earlier: "Text") -> int:
        """Returns how many of its tokens privacy lets it take from an `earlier` text."""
        return self.allowed(earlier, self.common(earlier))

    def allowed(self, earlier: "Text", common: int) -> int:
        """As `match`, for a caller that already knows how many tokens the two have in `common`."""
        return self.privacy.allowed(earlier.privacy, common, earlier.ends)

    def before_spans(self, length: int) -> int:
        """Returns `length`, or the start of the span within which that would end."""
        return next((start for start, end in self.spans if start < length < end), length)

    def usable(self, length: int) -> int:
        """Returns how many of `length` matching tokens need no prefill. The last token must run, for its logits."""
        return self.before_spans(min(length, len(self.tokens) - 1))
