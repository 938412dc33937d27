"""A choice: one answer to write, and how far it has got."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .delta import Delta, Finish, Logprob
from .readers import Reader
from .sampling import Sampling
from .text import Text


@dataclass
class Usage:
    """Counts of tokens. `cached` ones of the prompt were not read again. `steps` are the forwards that wrote some."""

    cached: int = 0
    written: int = 0
    accepted: int = 0
    rejected: int = 0
    steps: int = 0


@dataclass(eq=False)
class Choice:
    """Once it is submitted, other threads may only set `is_cancelled`, and read the rest after its last delta.

    Attributes:
        prompt: Its tokens.
        sampling: How to pick tokens.
        reader: Splits its text.
        stops: Its stop strings.
        continues: Whether its text continues the prompt's, as a completion does.
        streams: Whether it hands out a delta after each step, or only one at its end.
        hint: Tokens that the answer may well repeat, for lookup.
        tokens: Those of the answer so far.
        sources: Where each of them came from, once it has ended.
        began: When it was made, by `time.monotonic`.
        wait: The seconds from then to its first token.
    """

    prompt: list[int]
    sampling: Sampling
    reader: Reader = field(default_factory=Reader)
    stops: Sequence[str] = ()
    continues: bool = False
    streams: bool = True
    hint: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens: list[int] = []
        self.sources: list[str] = []
        self.usage, self.delta = Usage(), Delta()
        self.began, self.wait = time.monotonic(), 0.0
        self.is_cancelled = False
        self._logprobs: deque[Logprob] = deque()  # Those whose text is held back.

    def start(self, tokenizer: PreTrainedTokenizerBase, special: Collection[int], ends: Collection[int]) -> None:
        hidden = () if self.reader.sees_special_tokens else special
        self._text, self._ends = Text(tokenizer, self.prompt if self.continues else [], self.stops, hidden), ends

    def add(self, tokens: list[int], logits: list[Tensor] | None, guesses: int) -> None:
        """Takes the tokens of one step, which has checked `guesses`, up to the one that ends the answer."""
        before = len(self.tokens)
        self.wait = self.wait or time.monotonic() - self.began
        for index, token in enumerate(tokens):
            self._add(token, logits[index][0] if logits else None)
            if self.delta.is_last:
                break
        usage, accepted = self.usage, len(self.tokens) - before - 1
        usage.written, usage.steps = len(self.tokens), usage.steps + 1
        usage.accepted, usage.rejected = usage.accepted + accepted, usage.rejected + guesses - accepted

    def _add(self, token: int, logits: Tensor | None) -> None:
        self.tokens.append(token)
        if token in self._ends:
            return self._finish("stop")
        if logits is not None:
            values = logits.log_softmax(0)
            top = values.topk(min(self.sampling.logprobs or 0, len(values)))
            likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
            self._logprobs.append(Logprob(token, self._text.decoded, float(values[token]), likeliest))
        self._read(self._text.add(token))
        if self._text.is_stopped or self.reader.is_done:
            self._finish("stop")
        elif len(self.tokens) == self.sampling.max_tokens:
            self._finish("length")

    def _read(self, text: str) -> None:
        if text:
            self.reader.feed(text, self.delta)
        while self._logprobs and self._logprobs[0].offset < self._text.given:
            self.delta.logprobs.append(self._logprobs.popleft())

    def _finish(self, reason: Finish) -> None:
        self._read(self._text.end())
        if self._text.is_stopped:
            reason = "stop"
        else:
            self.delta.logprobs += self._logprobs
        self.reader.end(self.delta, is_whole=self.tokens[-1] in self._ends)
        self.delta.finish = "tool_calls" if reason == "stop" and self.reader.calls else reason

    def take(self) -> Delta | None:
        """Returns the next delta, if one is due."""
        if self.delta.is_empty or not (self.streams or self.delta.is_last):
            return None
        delta, self.delta = self.delta, Delta()
        return delta
