"""Holds an answer to its grammars: a call once the model opens one, and a schema once the reasoning has ended."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from .errors import ApiError
from .grammar_trial import explained

_REMEMBERED = 128  # The bytes of the text in which marks are looked for.


@dataclass(frozen=True)
class Rules:
    """What all answers to one request are held to.

    Attributes:
        bytes_of: What a token stands for.
        ends: The tokens that end an answer.
        reasoning: What opens and closes reasoning, if the model may reason.
        is_reasoning: Whether the prompt has opened it.
        first: For an answer that is never free, its grammar at its start. That also lets reasoning open.
        after_reasoning: Its grammar after that.
        call: For any other answer, the grammar of what follows one of `openings`.
        is_last: Whether the answer ends after that.
        only_at_start: Whether an opening counts only at the start of the answer.
    """

    vocabulary: LLTokenizer
    bytes_of: Callable[[int], bytes]
    ends: Collection[int]
    reasoning: tuple[bytes, bytes] | None = None
    is_reasoning: bool = False
    first: LLMatcher | None = None
    after_reasoning: LLMatcher | None = None
    call: LLMatcher | None = None
    openings: tuple[bytes, ...] = ()
    is_last: bool = False
    only_at_start: bool = False


class Constraint:
    """A logits processor for the answer that starts at the position `start`."""

    def __init__(self, rules: Rules, start: int) -> None:
        self._rules, self._seen, self._is_reasoning = rules, start, rules.is_reasoning
        self._matcher = None if rules.is_reasoning or rules.first is None else rules.first.deep_copy()
        self._text, self._may_reason = b"", not rules.is_reasoning  # The text since the last mark.

    def _follow(self, ids: Tensor) -> None:
        for token in ids[self._seen :].tolist():
            self._add(token)
        self._seen = len(ids)

    def _add(self, token: int) -> None:
        rules, matcher = self._rules, self._matcher
        self._text = (self._text + rules.bytes_of(token))[-_REMEMBERED:]
        if self._is_reasoning:
            assert rules.reasoning is not None
            self._is_reasoning = not self._begin(rules.after_reasoning, rules.reasoning[1])
        elif rules.reasoning and self._may_reason and self._text.lstrip().startswith(rules.reasoning[0]):
            self._is_reasoning, self._may_reason, self._matcher = True, False, None
        elif matcher is not None:
            matcher.consume_token(token)
            if rules.call and not rules.is_last and matcher.is_stopped() and not matcher.is_error():
                self._matcher, self._text = None, b""
        else:
            start = self._text.lstrip().removeprefix(b"<|python_tag|>")
            openings = (own for own in rules.openings if not rules.only_at_start or start.startswith(own))
            any(self._begin(rules.call, opening) for opening in openings)

    def _begin(self, matcher: LLMatcher | None, mark: bytes) -> bool:
        """If the text has come to a mark, starts a grammar there. The mark's last token may reach past it."""
        _, found, rest = self._text.partition(mark)
        if found:
            self._matcher, self._text = matcher and matcher.deep_copy(), b""
            tokens = self._rules.vocabulary.tokenize_bytes(rest) if rest.strip() or self._rules.first is None else []
            if self._matcher and self._matcher.try_consume_tokens(tokens) < len(tokens) and rest.strip():
                self._matcher = None  # It is too late for this one.
        return bool(found)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._follow(ids[0])
        if self._matcher is None:
            is_owed = self._is_reasoning and self._rules.first is not None
            ends = [token for token in self._rules.ends if is_owed and token < scores.shape[1]]
            return scores.index_fill(1, torch.tensor(ends, device=scores.device), -torch.inf) if ends else scores
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]]
        if self._matcher.is_error():
            raise ApiError(f"The answer cannot go on within its schema: {explained(self._matcher.get_error())}")
        return scores.masked_fill(torch.from_numpy(mask == 0).to(scores.device), -torch.inf)

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]:
        self._follow(text)
        return self._matcher.compute_ff_tokens()[:most] if self._matcher else []
