"""Holds an answer to its grammars: a call once the model opens one, and a schema once the reasoning has ended."""

import codecs
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from .grammar_trial import explained
from .scanner import Place, Scanner
from .vocabulary import Vocabulary


class GrammarError(ValueError):
    """llguidance has given up on a schema in the middle of an answer."""


class Grammar(NamedTuple):
    """A `matcher` says what may be written. What its `guide` forces is guessed, as long as the answer keeps to that."""

    matcher: LLMatcher
    guide: LLMatcher | None = None


@dataclass(frozen=True)
class Rules:
    """What all answers to one request are held to.

    Attributes:
        place: Where the prompt has left the answer.
        calls: The grammar of calls, from their opening on.
        ends_with_calls: Whether the answer ends with their closing.
        first: For an answer that is never free, the grammars of which it must fit one. One may open reasoning.
        after_reasoning: Its grammars after that.
    """

    vocabulary: Vocabulary
    scanner: Scanner
    place: Place
    calls: Grammar | None = None
    ends_with_calls: bool = False
    first: tuple[Grammar, ...] = ()
    after_reasoning: tuple[Grammar, ...] = ()

    def allows(self, calls: list[str]) -> bool:
        """Whether an answer may end with these texts, each of which reaches from a call's opening to its closing."""
        return all(map(self._fits, ["".join(calls)] if self.ends_with_calls else calls))

    def _fits(self, text: str) -> bool:
        if self.calls is None:
            return False
        # Character by character, so that a text which spells an end token does not become one.
        spellings = {character: self.vocabulary.tokens_of(character.encode()) for character in set(text)}
        tokens = [token for character in text.strip() for token in spellings[character]]
        matcher = self.calls.matcher.deep_copy()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class _Match:
    """How far an answer has come within one grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.matcher = grammar.matcher.deep_copy()
        self._guide = grammar.guide and grammar.guide.deep_copy()

    def consume(self, tokens: list[int]) -> bool:
        """Returns whether the tokens fit. So they do for a matcher that has failed, whose error must be seen."""
        if self._guide and self._guide.try_consume_tokens(tokens) < len(tokens):
            self._guide = None
        return self.matcher.try_consume_tokens(tokens) == len(tokens) or self.matcher.is_error()

    @property
    def is_over(self) -> bool:
        return self.matcher.is_stopped() and not self.matcher.is_error()

    def allowed(self) -> np.ndarray:
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) != 0
        if self.matcher.is_error():
            raise GrammarError(f"The answer cannot go on within its schema: {explained(self.matcher.get_error())}")
        return allowed

    def guesses(self) -> list[int]:
        return (self._guide or self.matcher).compute_ff_tokens()


class Constraint:
    """A logits processor for the answer that starts at the position `start`.

    Reasoning is never held to a grammar. But once it has opened a call, the answer can end within it only right after
    a valid one, which then counts.
    """

    def __init__(self, rules: Rules, start: int) -> None:
        self._rules, self._seen, self._place = rules, start, rules.place
        self._matches = [] if rules.place is Place.REASONING else list(map(_Match, rules.first))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""  # What may be the start of a mark.
        self._owes_more = bool(rules.first)
        self._call_in_reasoning: _Match | None = None

    def _follow(self, ids: Tensor) -> None:
        for token in ids[self._seen :].tolist():
            self._add(token)
        self._seen = len(ids)

    def _add(self, token: int) -> None:
        rules, text = self._rules, self._decoder.decode(self._rules.vocabulary.bytes_of(token))
        if self._matches:
            self._matches = [match for match in self._matches if match.consume([token])]
            if not (rules.first or rules.ends_with_calls):
                self._matches = [match for match in self._matches if not match.is_over]
            if self._place is not Place.START:
                return
        elif (call := self._call_in_reasoning) and not call.consume([token]) and (text.strip() or not call.is_over):
            self._call_in_reasoning = None
        self._text += text
        self._scan()

    def _scan(self) -> None:
        rules = self._rules
        while self._text:
            mark = rules.scanner.find(self._text, self._place)
            self._text = self._text[mark.start :]
            if mark.leads_to is None:
                return
            if rules.first and self._place is Place.START and mark.leads_to is not Place.REASONING:
                self._place, self._text = Place.CONTENT, ""  # Its grammars have been following it.
                return
            if mark.leads_to is Place.CALLS:
                self._open_call()
            elif mark.leads_to is Place.REASONING:
                self._place, self._matches = Place.REASONING, []
            else:
                self._place, self._call_in_reasoning = mark.leads_to, None
            self._text = "" if self._matches else self._text[mark.end - mark.start :]
            if rules.first and self._place is Place.START:
                self._matches = self._started(rules.after_reasoning) or list(map(_Match, rules.after_reasoning))
                self._place, self._text = Place.CONTENT, ""

    def _open_call(self) -> None:
        grammars = [self._rules.calls] if self._rules.calls else []
        if self._place is not Place.REASONING:
            self._place, self._matches = Place.CONTENT, self._started(grammars)
        elif self._call_in_reasoning is None:
            self._owes_more = True
            self._call_in_reasoning = next(iter(self._started(grammars)), None)

    def _started(self, grammars: Iterable[Grammar]) -> list[_Match]:
        """Starts the grammars that fit the text so far. The last token of a mark may have reached past it."""
        tokens = self._rules.vocabulary.tokens_of(self._text.encode() + self._decoder.getstate()[0])
        return [match for match in map(_Match, grammars) if match.consume(tokens)]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._follow(ids[0])
        if self._matches:
            allowed = np.logical_or.reduce([match.allowed() for match in self._matches])[: scores.shape[1]]
            return scores.masked_fill(torch.from_numpy(~allowed).to(scores.device), -torch.inf)
        has_called = self._call_in_reasoning and self._call_in_reasoning.matcher.is_accepting()
        if self._place is Place.REASONING and self._owes_more and not has_called:
            ends = [token for token in self._rules.vocabulary.end_tokens if token < scores.shape[1]]
            return scores.index_fill(1, torch.tensor(ends, dtype=torch.long, device=scores.device), -torch.inf)
        return scores

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]:
        self._follow(text)
        return self._matches[0].guesses()[:most] if len(self._matches) == 1 else []
