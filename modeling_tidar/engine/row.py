"""One text that the engine is writing."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..drafting.hints import SamplingHints
from ..drafting.options import Options
from ..drafting.plan import Limits, Plan, SamplingParams
from ..drafting.planner import RowState
from ..drafting.proposer import Draft, Outcome, RowStart, Search
from ..drafting.record import Record
from ..drafting.tree import Guess, Tree


@dataclass(frozen=True)
class Prompt:
    """The start of a row.

    Attributes:
        text: What proposers guess from: its tokens, without padding, as far as they are known.
        tokens: The tokens, or the (length, width) embeddings, that follow `kv`. There is at least one.
        kv: The keys and values of its first part, if the caller has them, as `Runner.open` takes them.
        prediction: More text that lookup may guess from.
    """

    text: list[int]
    tokens: list[int] | Tensor
    kv: list[Tensor] | None = None
    prediction: Sequence[int] = ()

    @property
    def given(self) -> int:
        """The number of tokens that `kv` holds."""
        return self.kv[0].shape[-2] if self.kv else 0

    def check(self, limits: Limits) -> None:
        """Raises `ValueError` if a runner would fail on this prompt, and so take other requests down with it."""
        if not len(self.tokens):
            raise ValueError("The prompt is empty.")
        if isinstance(self.tokens, list) and not 0 <= min(self.tokens) <= max(self.tokens) < limits.vocabulary:
            raise ValueError(f"The prompt holds an id outside the vocabulary of {limits.vocabulary} tokens.")
        limits.positions.check(self.given + len(self.tokens), "prompt")


class Row:
    """A text, and how much of it has been through the model.

    Attributes:
        index: Its index among the rows of its request.
        tokens: Those after the prompt's `kv`, with zeros in the place of embeddings. The last is the root.
        computed: How many of `tokens` the KV cache holds.
        number: The runner's number for it, while its request runs.
        record: How its guesses have fared, once its request has been admitted.
    """

    number: int
    record: Record

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index, self.prompt, self.computed = index, prompt, 0
        self.tokens = [0] * len(prompt.tokens) if isinstance(prompt.tokens, Tensor) else list(prompt.tokens)
        self._given, self._seconds = prompt.given, 0.0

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

    def start(self, options: Options, limits: Limits) -> RowStart:
        """Returns what proposers need to know when it is opened, also after a pause."""
        # Beside embeddings, ids can be placeholders, which no proposer must offer.
        text = [token for token in self.prompt.text if 0 <= token < limits.vocabulary]
        return RowStart(text + self.output_tokens, self.prompt.prediction, options.lookup, self._given)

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
        root = Guess(self.tokens[self.computed + count - 1])
        is_prefilled = self.pending == 1 and len(self.tokens) > len(self.prompt.tokens)
        return Draft(self.number, root, search, hints, self.length - 1, is_prefilled, tokens_left)

    def add_to(
        self, plan: Plan, count: int, tree: Tree, params: SamplingParams | None, likely: int, beta: float
    ) -> None:
        """Puts the first `count` pending tokens into a plan. The last of them is the root of `tree`."""
        first, given = self.computed, self.prompt.tokens
        embeds = given[first : first + count] if isinstance(given, Tensor) and first < len(given) else None
        before_root = self.tokens[first : first + count - 1]
        plan.add(self.number, tree, before_root, embeds, params, likely, needs_mask_logits=beta < 1)

    def advance(self, outcome: Outcome, seconds: float) -> None:
        """Moves on to the next root, after a step that cost `seconds` by the table of costs."""
        self.tokens += outcome.new_tokens
        self.computed = len(self.tokens) - 1
        self._seconds += seconds
