"""One text that the engine is writing."""

from dataclasses import dataclass

from torch import Tensor

from ..drafting.guesser import Guesser
from ..drafting.options import Options
from ..drafting.plan import Limits, Plan, SamplingParams
from ..drafting.planner import RowState
from ..drafting.source import Foresight, Outcome
from ..drafting.tree import Tree
from ..runners.interface import Runner


@dataclass(frozen=True)
class Prompt:
    """The start of a row.

    Attributes:
        text: Its tokens, without padding, as far as they are known. It may have come as embeddings or in a cache.
        unread: The tokens, or the (length, width) embeddings, that follow its first part. There is at least one.
        entries: The keys and values of its first part, as `Runner.open` takes them.
        copied: In place of those, a row of the runner and how many of its tokens are the first part.
    """

    text: list[int]
    unread: list[int] | Tensor
    entries: list[Tensor] | None = None
    copied: tuple[int, int] | None = None

    def check(self, limits: Limits) -> None:
        """Raises `ValueError` if a runner would fail on this prompt, and so take other requests down with it."""
        if not len(self.unread):
            raise ValueError("The prompt is empty.")
        if isinstance(self.unread, list) and not 0 <= min(self.unread) <= max(self.unread) < limits.vocabulary:
            raise ValueError(f"The prompt holds an id outside the vocabulary of {limits.vocabulary} tokens.")
        known = self.copied[1] if self.copied else self.entries[0].shape[-2] if self.entries else 0
        limits.positions.check(known + len(self.unread), "prompt")


class Row:
    """An open row: its state in the runner, what has yet to go through the model, and its guesser.

    Attributes:
        index: Its index among the rows of its request.
        number: The runner's number for it.
        unread: The tokens that are not in the cache. Once the prompt is read, that is the root alone.
    """

    def __init__(self, index: int, prompt: Prompt, options: Options, runner: Runner, foresight: Foresight) -> None:
        self.index, self.runner = index, runner
        # Beside embeddings, ids can be placeholders, which lookup must not offer.
        text = [token for token in prompt.text if 0 <= token < runner.limits.vocabulary]
        self.guesser = Guesser(text, options, runner.limits, foresight)
        self.unread = [0] * len(prompt.unread) if isinstance(prompt.unread, Tensor) else prompt.unread
        self._embeds = prompt.unread if isinstance(prompt.unread, Tensor) else None
        self._tokens, self._seconds = 0, 0.0
        self.number = runner.copy(*prompt.copied) if prompt.copied else runner.open(prompt.entries)

    @property
    def position(self) -> int:
        """The position of the root."""
        return self.runner.length(self.number) + len(self.unread) - 1

    def state(self, options: Options, tokens_left: int) -> RowState:
        """Returns what the planner needs to know. `tokens_left` is the most that the row may still write."""
        position, guesser = self.position, self.guesser
        return RowState(
            options,
            depth=max(0, min(self.runner.limits.positions.drafting_limit - 1 - position, tokens_left - 1)),
            context=position,
            tokens=self._tokens,
            seconds=self._seconds,
            has_fresh_block=guesser.masks.is_fresh,
            block_hits=guesser.block_hits.value,
            block_guesses=guesser.block_guesses.value,
            bare_hits=guesser.bare_hits.value,
        )

    def add_to(self, plan: Plan, count: int, tree: Tree, params: SamplingParams | None) -> None:
        """Puts the first `count` unread tokens into a plan. The last of them is the root of `tree`."""
        embeds = None if self._embeds is None else self._embeds[:count]
        plan.add(self.number, tree, self.unread[: count - 1], embeds, params)

    def read(self, count: int) -> None:
        """Moves past a chunk of the prompt."""
        self.unread = self.unread[count:]
        self._embeds = None if self._embeds is None else self._embeds[count:]

    def advance(self, outcome: Outcome, seconds: float) -> None:
        """Moves on to the next root, after a step that cost `seconds` by the table."""
        self.unread, self._embeds = outcome.written[-1:], None
        self._tokens, self._seconds = self._tokens + len(outcome.written), self._seconds + seconds
        self.guesser.advance(outcome)
