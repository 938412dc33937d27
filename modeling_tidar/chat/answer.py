"""An answer: how it begins, how its tokens become text, and where it ends. It knows nothing of HTTP."""

import re
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.batches import stops_of
from ..engine.prefix_cache.privacy import Privacy
from ..engine.spans import Span
from ..modeling_tidar import TiDARForCausalLM
from .format import ChatFormat
from .parsers import Parser, Part
from .sampling import Sampling
from .text import Detokenizer, TextFilter

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.


class TextRules:
    """What a model and its tokenizer lay down for all of their answers.

    Attributes:
        end_tokens: Those of the generation config, and the tokenizer's.
        stops: The stop strings of the generation config.
        special: The text of each special token. An answer does not show it.
        chat: How its chats become prompts, and how its answers are read. A `response_template` may be given for that.
    """

    def __init__(
        self,
        model: TiDARForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        response_template: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = stops_of(model) | ({tokenizer.eos_token_id} - {None})
        stops = model.generation_config.stop_strings or []
        self.stops = list(filter(None, [stops] if isinstance(stops, str) else stops))
        self.special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special |= zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
        self.chat = ChatFormat(tokenizer, self.end_tokens, response_template)

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a prompt that is not a chat. One that spells the start token gets no second one."""
        tokens = self.tokenizer(text, verbose=False)["input_ids"]
        start = [self.tokenizer.bos_token_id]
        is_doubled = tokens[:2] == start * 2 and self.tokenizer("a")["input_ids"][:1] == start
        return tokens[1:] if is_doubled else tokens


class Logprob(NamedTuple):
    """A token, where its text starts, and its log-probability. `top` has those of the likeliest tokens there."""

    token: int
    offset: int
    value: float
    top: list[tuple[int, float]]


@dataclass
class Delta:
    """What an answer has gained since its last delta. `calls` are numbered within the answer."""

    content: str = ""
    reasoning: str = ""
    calls: dict[int, Part] = field(default_factory=dict)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None


@dataclass(eq=False)
class Answer:
    """Takes tokens, and gives deltas.

    Once it is submitted, other threads may only set `is_cancelled`, and read the rest after its last delta.

    Attributes:
        parser: Splits its text. Stop strings apply to the content alone, with its special tokens spelled out.
        stops: Its stop strings, besides the model's.
        continues: Whether its text continues the prompt's, as a completion does.
        streams: Whether it gives a delta after each step, or only one at its end.
        max_calls: It ends after this many tool calls.
        prediction: Tokens that it may well repeat, for lookup to guess from.
        privacy: Whose KV cache its prompt may reuse.
        spans: The images in its prompt.
        positions: The rotary positions of its prompt, if images have changed them.
        pieces: For each of its `tokens`, the reasoning and the content that came out with it.
        sources: Where each of its tokens came from, once it has ended.
        cached: How many tokens of the prompt needed no prefill.
        steps: The forwards that gave it tokens. Each further token is an accepted guess.
        guesses: How many guesses those forwards have checked.
        group: It is the same for the answers of one request.
    """

    rules: TextRules
    prompt: list[int]
    sampling: Sampling
    parser: Parser = field(default_factory=Parser)
    stops: Sequence[str] = ()
    continues: bool = False
    streams: bool = True
    max_calls: int | None = None
    prediction: list[int] = field(default_factory=list)
    privacy: Privacy = field(default_factory=Privacy)
    spans: tuple[Span, ...] = ()
    positions: Tensor | None = None

    def __post_init__(self) -> None:
        self.tokens: list[int] = []
        self.pieces: list[tuple[str, str]] = []
        self.sources: list[str] = []
        self.cached = self.steps = self.guesses = self.group = self._calls = 0
        self.began, self.seconds_to_first_token = time.monotonic(), 0.0
        self.delta, self.is_cancelled = Delta(), False
        self.stops = [*self.stops, *self.rules.stops]
        self._detokenizer = Detokenizer(self.rules.tokenizer, self.prompt if self.continues else [])
        self._content, self._reasoning = TextFilter(self.stops, self.parser.trims), TextFilter(trims=True)
        self._special_so_far: set[str] = set()
        self._held_logprobs: deque[Logprob] = deque()

    @property
    def accepted(self) -> int:
        return len(self.tokens) - self.steps

    @property
    def stop(self) -> str:
        """The stop string that has ended it, if one has."""
        return self._content.stop

    def add(self, tokens: list[int], logits: list[Tensor] | None = None, guesses: int = 0) -> None:
        """Takes the tokens of one step, which has checked `guesses`, up to the one that ends the answer."""
        self.seconds_to_first_token = self.seconds_to_first_token or time.monotonic() - self.began
        self.steps, self.guesses, delta = self.steps + 1, self.guesses + guesses, self.delta
        for index, token in enumerate(tokens):
            reasoning_start, content_start = len(delta.reasoning), len(delta.content)
            self._add(token, logits[index][0] if logits else None)
            self.pieces.append((delta.reasoning[reasoning_start:], delta.content[content_start:]))
            if delta.is_last:
                break

    def take(self) -> Delta | None:
        """Returns the next delta, if one is due."""
        if self.delta == Delta() or not (self.streams or self.delta.is_last):
            return None
        delta, self.delta = self.delta, Delta()
        return delta

    def _add(self, token: int, logits: Tensor | None) -> None:
        self.tokens.append(token)
        special = self.rules.special.get(token)
        # The parser may take a special token for a marker, and so keep it from the search for stop strings.
        is_end = token in self.rules.end_tokens and not self.sampling.ignores_end
        if is_end or (special in self.stops and self.parser.is_in_content):
            return self._finish("stop")
        if logits is not None:
            values = logits.log_softmax(0).nan_to_num(_MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
            top = values.topk(min(self.sampling.logprobs or 0, len(values)))
            likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
            self._held_logprobs.append(Logprob(token, self._content.received, float(values[token]), likeliest))
        if special:
            self._special_so_far.add(special)
        if text := special or self._detokenizer.add(token):
            self._write(self.parser.feed(text))
        if self._is_stopped:
            self._finish("stop")
        elif len(self.tokens) == self.sampling.max_tokens:
            self._finish("length")
        elif text:
            self._release_logprobs()

    @property
    def _is_stopped(self) -> bool:
        return bool(self._content.stop) or self._calls == self.max_calls

    def _write(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if self._is_stopped:
                break
            if part.kind == "call":
                self.delta.calls[self._calls] = part
                self._calls += 1
            elif part.kind == "unparsed":
                self.delta.content += self._content.add(part.text)
            elif part.kind == "content":
                self.delta.content += self._filtered(part.text, self._content)
            else:
                self.delta.reasoning += self._filtered(part.text, self._reasoning)

    def _filtered(self, text: str, text_filter: TextFilter) -> str:
        """Hides the special tokens in `text`. What the model has only spelled like one stays."""
        names = sorted((name for name in self._special_so_far if name in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return "".join(text_filter.add(piece, is_hidden=piece in names) for piece in pieces)

    def _release_logprobs(self) -> None:
        """Moves to the delta those whose tokens can no longer be part of a stop string."""
        content, held = self._content, self._held_logprobs
        while held and (held[0].offset < content.released or content.released == content.received):
            self.delta.logprobs.append(held.popleft())

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._write(self.parser.feed(self._detokenizer.pending_text()))
        self._write(self.parser.end(is_cut=reason == "length"))
        self.delta.content += self._content.add("", is_last=True)
        self._release_logprobs()
        reason = "stop" if self._content.stop else reason
        self.delta.finish = "tool_calls" if reason == "stop" and self._calls else reason
