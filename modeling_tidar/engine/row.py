"""One text that the engine is writing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbone.positions import Positions
from ..drafting.hints import SamplingHints
from ..drafting.options import Options
from ..drafting.plan import Embedded, Limits, Plan, SamplingParams, spans_between
from ..drafting.planner import RowState
from ..drafting.proposer import Draft, Outcome, RowStart, Search
from ..drafting.record import Record
from ..drafting.tree import Guess, Tree
from .prefix_cache.privacy import Privacy
from .spans import Span, check_spans, outside_spans


@dataclass(frozen=True)
class Prompt:
    """The start of a row.

    Attributes:
        text: What proposers guess from: its tokens, without padding, as far as they are known.
        tokens: The tokens that follow `kv`, with placeholders where `spans` lie. There is at least one.
        kv: The keys and values of its first part, if the caller has them, as `Runner.open` takes them.
        prediction: More text that lookup may guess from.
        spans: The runs of `tokens` that come as embeddings, in order.
        positions: (axes, length) The rotary positions of `tokens`, if those are not their indices. The text then goes
            on from the largest of them plus 1, on all axes.
        privacy: Whose KV cache it may reuse, and who may reuse its own. With None, it shares nothing.
    """

    text: list[int]
    tokens: list[int]
    kv: list[Tensor] | None = None
    prediction: Sequence[int] = ()
    spans: tuple[Span, ...] = ()
    positions: Tensor | None = None
    privacy: Privacy | None = None

    @property
    def given(self) -> int:
        """The number of tokens that `kv` holds."""
        return self.kv[0].shape[-2] if self.kv else 0

    def check(self, limits: Limits) -> None:
        """Raises `ValueError` if a runner would fail on this prompt, and so take other requests down with it."""
        if not self.tokens:
            raise ValueError("The prompt is empty.")
        check_spans(self.spans, len(self.tokens))
        ids = outside_spans(self.tokens, self.spans)
        if ids and not 0 <= min(ids) <= max(ids) < limits.vocabulary:
            raise ValueError(f"The prompt holds an id outside the vocabulary of {limits.vocabulary} tokens.")
        limits.positions.check(self.given + len(self.tokens), "prompt")
        if self.positions is not None:
            self._check_positions(self.positions, limits)

    def _check_positions(self, positions: Tensor, limits: Limits) -> None:
        if limits.axes == 1:
            raise ValueError("This model, or its runner, takes no rotary positions with several axes.")
        if limits.positions.rescales_at(limits.positions.limit + 1):
            raise ValueError(f"Positions with several axes cannot go with rope_type={limits.positions.rope_type!r}.")
        shape = limits.axes, len(self.tokens)
        if positions.shape != shape or positions.dtype != torch.long:
            raise ValueError(f"The positions must be {shape} int64, got {tuple(positions.shape)} {positions.dtype}.")
        if not 0 <= positions.min() <= positions.max() < limits.positions.limit:
            raise ValueError(f"The prompt has a position outside the model's {limits.positions.limit}.")


class Row:
    """A text, and how much of it has been through the model.

    Attributes:
        index: Its index among the rows of its request.
        tokens: Those after the prompt's `kv`, with its placeholders. The last is the root.
        computed: How many of `tokens` the KV cache holds.
        number: The runner's number for it, while its request runs.
        record: How its guesses have fared, once its request has been admitted.
        stops: The places where a chunk of its prefill is to end, so that its recurrent state can be kept there.
    """

    number: int
    record: Record

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index, self.prompt, self.computed = index, prompt, 0
        self.tokens = list(prompt.tokens)
        self.stops: set[int] = set()
        self._given, self._seconds = prompt.given, 0.0
        self._shift = 0 if prompt.positions is None else int(prompt.positions.max()) + 1 - self.length
        self._embedded: list[Embedded] = []  # The spans that its next step reaches.
        self._span_token = 0

    @property
    def length(self) -> int:
        """The number of all its tokens, with the root."""
        return self._given + len(self.tokens)

    @property
    def pending(self) -> int:
        """The number of tokens that the KV cache lacks. After the prefill that is 1: the root."""
        return len(self.tokens) - self.computed

    @property
    def output_tokens(self) -> list[int]:
        """The tokens after its prompt."""
        return self.tokens[len(self.prompt.tokens) :]

    def rotated_for(self, positions: Positions) -> int:
        """Returns the length of text whose rotary frequencies its next pending token gets, or got before a pause."""
        prompt_length = self._given + len(self.prompt.tokens)
        return max(self._given + self.computed + 1, positions.prefilled_with(prompt_length, self.length))

    def cut(self, count: int) -> None:
        """Drops all but the first `count` tokens after its prompt, from a row that is about to be closed."""
        del self.tokens[len(self.prompt.tokens) + count :]

    def start(self, options: Options, limits: Limits) -> RowStart:
        """Returns what proposers need to know when it is opened, also after a pause."""
        # Beside embeddings, ids can be placeholders, which no proposer must offer.
        placeholders = {self.tokens[span.start] for span in self.prompt.spans if span.key is not None}
        text, left_out = [], []
        for index, token in enumerate(self.prompt.text):
            if 0 <= token < limits.vocabulary and token not in placeholders:
                text.append(token)
            else:
                left_out.append(index)
        text += self.output_tokens
        return RowStart(text, self.prompt.prediction, options.lookup, self._given, left_out, self._shift)

    def chunk_end(self, count: int) -> int:
        """Rounds a count of pending tokens up, so that they do not end within a span that sees itself."""
        for span in self.prompt.spans:
            if span.sees_itself and span.start < self.computed + count < span.end:
                return span.end - self.computed
        return count

    def embed_spans(self, count: int, limits: Limits) -> None:
        """Gets the embeddings that a step with its first `count` pending tokens needs, and lets go of all others."""
        held = {span.start: span for span in self._embedded}
        spans = [span for span in self.prompt.spans if span.start < self.computed + count and self.computed < span.end]
        self._embedded = [held.get(span.start) or span.embedded(limits.width) for span in spans]
        self._span_token = limits.span_token

    def _ids(self, first: int, end: int) -> list[int]:
        """Returns some of the tokens of its next step, with an id that the model has for each placeholder."""
        ids = self.tokens[first:end]
        for span in spans_between(self._embedded, first, end) if self._embedded else ():
            ids[span.start : span.end] = [self._span_token] * len(span.embeds)
        return ids

    def state(self, options: Options, limits: Limits, tokens_left: int, has_fresh_block: bool) -> RowState:
        """Returns what the planner needs to know. `tokens_left` is the most that the row may still write."""
        return RowState(
            options,
            depth=max(0, min(limits.positions.drafting_limit - self.length, tokens_left - 1)),
            context=self.length - 1,
            tokens=len(self.tokens) - len(self.prompt.tokens),
            seconds=self._seconds,
            has_fresh_block=has_fresh_block,
            hits=self.record.hits.value,
            block_hits=self.record.block_hits.value,
            block_guesses=self.record.block_guesses.value,
            head_hits=self.record.head_hits.value,
        )

    def draft(self, count: int, search: Search, hints: SamplingHints, tokens_left: int) -> Draft:
        """Returns a draft without guesses, whose root is the last of the first `count` pending tokens."""
        root = Guess(self._ids(self.computed + count - 1, self.computed + count)[0])
        is_prefilled = self.pending == 1 and len(self.tokens) > len(self.prompt.tokens)
        return Draft(self.number, root, search, hints, self.length - 1, is_prefilled, tokens_left)

    def add_to(
        self, plan: Plan, count: int, tree: Tree, params: SamplingParams | None, likely: int, beta: float
    ) -> None:
        """Puts the first `count` pending tokens into a plan. The last of them is the root of `tree`."""
        first, end = self.computed, self.computed + count
        spans = spans_between(self._embedded, first, end) if self._embedded else ()
        positions = None
        if self.prompt.positions is not None and first < len(self.prompt.tokens):
            positions = self.prompt.positions[:, first:end]
        plan.add(self.number, tree, self._ids(first, end - 1), spans, params, likely, beta < 1, positions, self._shift)

    def advance(self, outcome: Outcome, seconds: float) -> None:
        """Moves on to the next root, after a step that cost `seconds` by the table of costs."""
        self.tokens += outcome.new_tokens
        self.computed = len(self.tokens) - 1
        self._seconds += seconds
        self._embedded = []
