"""How a causal draft model reads a row's text, and how its predictions come back as the model's tokens."""

import functools
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..drafting.constants import LEAST_HYPOTHESIS
from ..drafting.lookup import NGramTable
from ..drafting.plan import Likely
from ..drafting.proposer import Offer
from .spelling import Spelling, whole_characters

# The model's tokens from the root to a guess, without the root.
Branch = tuple[int, ...]
# The draft model's tokens after those that are settled.
Line = tuple[int, ...]

_UNSETTLED = 4  # This many of the draft model's last tokens may still change with the text that follows.
_CONTEXT = 3  # A piece of text is tokenized after this many tokens, which decide where it is split.
_REMEMBERED = 2048  # For this many sequels, a reader remembers which of the model's tokens they start with.
_HEALED = 6  # The most tokens that are considered in the place of one that the text ends within.
# A token that only these bytes follow may yet merge with them: a few letters, in ASCII or not.
_UNFINISHED_WORD = re.compile(rb"[A-Za-z\x80-\xff]{1,9}")


class Prediction(NamedTuple):
    """What the draft model gave for the last token of a line: its (vocabulary,) logits, and its hidden state."""

    likely: Likely
    logits: Tensor
    state: Tensor


@dataclass
class Reading:
    """What the draft model expects after a branch.

    Attributes:
        offer: The model's tokens, with their probabilities.
        unread: If it knows too little to offer any, the line that it must run first.
        unfinished: For each token that may be the start of a longer one, the line whose prediction would tell.
    """

    offer: Offer = field(default_factory=dict)
    unread: Line | None = None
    unfinished: dict[int, Line] = field(default_factory=dict)


class Reader(ABC):
    """A row's text in the draft model's tokens.

    Attributes:
        settled: The tokens that no later text can change.
        line: The others. There is at least one, unless the text is empty.
        predictions: For each line that the draft model has run.
        heals: Whether a reading needs the prediction before the last token of its line too.
    """

    heals = False

    def __init__(self, settled: list[int]) -> None:
        self.settled = settled
        self.line: Line = ()
        self.predictions: dict[Line, Prediction] = {}

    @functools.cached_property
    def table(self) -> NGramTable:
        """The n-grams of the settled tokens."""
        return NGramTable(self.settled)

    def _settle(self, line: Line) -> Line:
        """Takes in the line of the text so far, and returns the part of it that it has settled."""
        count = max(0, len(line) - _UNSETTLED)
        if "table" in vars(self):
            self.table.extend(line[:count])
        self.settled += line[:count]
        self.line = line[count:]
        known = (line[:end] for end in range(count, len(line) + 1) if line[:end] in self.predictions)
        self.predictions = {start[count:]: self.predictions[start] for start in known}
        return line[:count]

    @abstractmethod
    def extend(self, tokens: list[int]) -> None:
        """Adds some of the model's tokens to the text."""

    @abstractmethod
    def line_after(self, branch: Branch) -> Line:
        """Returns the line for the text and a branch."""

    @abstractmethod
    def read(self, branch: Branch) -> Reading:
        """Returns what the predictions so far say of the token after a branch."""


class TokenReader(Reader):
    """For a draft model with the model's own tokens. Of those, it has embeddings for the first `vocabulary`."""

    def __init__(self, text: list[int], vocabulary: int) -> None:
        super().__init__([])
        self._vocabulary = vocabulary
        self.extend(text)

    def extend(self, tokens: list[int]) -> None:
        self._settle(self.line_after(tuple(tokens)))

    def line_after(self, branch: Branch) -> Line:
        # One model's embeddings may have spare rows that the other's lack.
        return self.line + tuple(token if token < self._vocabulary else 0 for token in branch)

    def read(self, branch: Branch) -> Reading:
        line = self.line_after(branch)
        return Reading(dict(self.predictions[line].likely)) if line in self.predictions else Reading(unread=line)


class _Hypothesis(NamedTuple):
    """A way for the text to go on: the draft model's `line`, which spells the known text and then `sequel`."""

    line: Line
    sequel: bytes
    probability: float


class TextReader(Reader):
    """For a draft model with other tokens. A guess is a token whose bytes the draft model's text goes on with.

    `model` and `draft` spell the two vocabularies.
    """

    heals = True

    def __init__(self, text: list[int], model: Spelling, draft: Spelling) -> None:
        start = whole_characters(model.text_of(text[:-_UNSETTLED]))
        super().__init__(draft.encode(start, is_start=True))
        self._model = model
        self._draft = draft
        self._last_tokens: Branch = tuple(text[-_CONTEXT:])
        self._unsettled_text = model.text_of(text)[len(start) :]
        self._lines: dict[Branch, Line] = {}
        self._first_tokens: dict[tuple[bytes, bytes], tuple[int | None, bool] | None] = {}
        self._settle_text()

    def extend(self, tokens: list[int]) -> None:
        self._unsettled_text += self._model.text_of(tokens)
        self._last_tokens = (*self._last_tokens, *tokens)[-_CONTEXT:]
        self._settle_text()

    def _settle_text(self) -> None:
        self._lines.clear()
        if len(self._first_tokens) > _REMEMBERED:
            self._first_tokens.clear()
        has_settled = bool(self._settle(self.line_after(())))
        # Bytes that the draft model has no token for are dropped here, so that they are not tokenized again and again.
        if has_settled or whole_characters(self._unsettled_text) == self._unsettled_text:
            self._unsettled_text = self._draft.text_of(self.line)
        self._lines[()] = self.line

    def line_after(self, branch: Branch) -> Line:
        if branch not in self._lines:
            context = self._draft.text_of(self.settled[-_CONTEXT:])
            text = self._unsettled_text + self._model.text_of(branch)
            self._lines[branch] = tuple(self._draft.tokens_after(context, text))
        return self._lines[branch]

    def read(self, branch: Branch) -> Reading:
        line = self.line_after(branch)
        if not line:
            return Reading()
        context = self._model.text_of((*self._last_tokens, *branch)[-_CONTEXT:])
        reading = Reading()
        likeliest: dict[int | None, _Hypothesis] = {}  # Of those that need a prediction, by their token so far.
        unknown = 0.0
        waiting = self._healed(line)
        while waiting:
            hypothesis = waiting.pop()
            first = self._first_token(context, hypothesis.sequel)
            if first is None:
                continue
            token, is_finished = first
            if not is_finished and hypothesis.line in self.predictions:
                for longer in self._longer(hypothesis):
                    if token is not None and _starts_a_word(longer.sequel, len(hypothesis.sequel)):
                        reading.offer[token] = reading.offer.get(token, 0.0) + longer.probability
                    else:
                        waiting.append(longer)
                continue
            if token is None:
                unknown += hypothesis.probability
            else:
                reading.offer[token] = reading.offer.get(token, 0.0) + hypothesis.probability
            if not is_finished and hypothesis.probability >= likeliest.get(token, hypothesis).probability:
                likeliest[token] = hypothesis
        if unknown > sum(reading.offer.values()):
            return Reading(unread=likeliest[None].line)
        for token, probability in reading.offer.items():
            if token in likeliest and likeliest[token].probability > probability / 2:
                reading.unfinished[token] = likeliest[token].line
        return reading

    def _healed(self, line: Line) -> list[_Hypothesis]:
        """Takes the last token of a line back, and chooses again among the tokens that start with its bytes."""
        known = self._draft.bytes_of(line[-1])
        if line[:-1] not in self.predictions:
            return [_Hypothesis(line, b"", 1.0)]
        logits = self.predictions[line[:-1]].logits.numpy()
        ids = self._draft.starting_with(known)
        ids = ids[ids < len(logits)]
        if len(ids) < 2:
            return [_Hypothesis(line, b"", 1.0)]
        scores = logits[ids]
        best = np.argpartition(-scores, _HEALED)[:_HEALED] if len(ids) > _HEALED else np.arange(len(ids))
        weights = np.exp(scores[best] - scores[best].max())
        return [
            _Hypothesis((*line[:-1], token), self._draft.bytes_of(token)[len(known) :], probability)
            for token, probability in zip(ids[best].tolist(), (weights / weights.sum()).tolist(), strict=True)
            if probability >= LEAST_HYPOTHESIS
        ]

    def _longer(self, hypothesis: _Hypothesis) -> list[_Hypothesis]:
        line, sequel, probability = hypothesis
        return [
            _Hypothesis((*line, token), sequel + self._draft.bytes_of(token), probability * share)
            for token, share in self.predictions[line].likely
            if probability * share >= LEAST_HYPOTHESIS and self._draft.bytes_of(token)
        ]

    def _first_token(self, context: bytes, sequel: bytes) -> tuple[int | None, bool] | None:
        """Returns the model's token that `sequel` starts with, if it tells, and whether more text could not change it.

        The result is None if the model's tokens would not have ended after `context`, had `sequel` been coming.
        """
        if _starts_a_word(context[-1:] + sequel, 1):
            context = b"a"  # What came before does not matter, so the answer serves again.
        if (context, sequel) not in self._first_tokens:
            whole = whole_characters(context + sequel)[len(context) :]
            tokens, left = self._model.ending(context, whole) if whole else ([], 0)
            first: tuple[int | None, bool] | None
            if left:
                first = None
            elif not tokens:
                first = None, False
            else:
                rest = sequel[len(self._model.bytes_of(tokens[0])) :]
                first = tokens[0], len(tokens) > 1 and not _UNFINISHED_WORD.fullmatch(rest)
            self._first_tokens[context, sequel] = first
        return self._first_tokens[context, sequel]


def _starts_a_word(text: bytes, index: int) -> bool:
    """Whether a space and a letter at `index` follow other text. Few tokens lie across that, so it saves tokenizing."""
    return text[index : index + 1] == b" " and text[index + 1 : index + 2].isalpha() and not text[:index][-1:].isspace()
