"""A request: prompts to continue, with all that belongs to them alone."""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence

from torch import Tensor

from ..drafting.hints import SamplingHints
from ..drafting.options import NO_GUESSES, Options
from ..drafting.plan import RowOutput
from ..drafting.proposer import Outcome
from ..drafting.record import Record
from ..drafting.tree import Tree
from ..runners.interface import Runner
from .row import Prompt, Row
from .sampler import Sampler
from .stats import DraftStats
from .walk import walk


class Request:
    """One row to write, or several that advance together because `sampler` looks across them.

    The tokens appear in `sampler.ids`, and go to its streamer.

    Args:
        prompts: One for each row.
        sampler: Picks their tokens.
        options: How they draft.
        returns_kv: Whether to fill in `kv`.
        group: Requests of one group, such as the choices of one client's call, share their turns. See `Policy`.
        likely: Above 0, each step finds this many of the likeliest tokens after each token, and fills in `outcomes`.

    Attributes:
        rows: Those that have not finished.
        error: What stopped it, if it failed.
        has_overflowed: Whether one of its forwards was not finite. It has made no guesses since.
        kv: The keys and values of each row that has finished.
        cached: How many tokens of each row's prompt needed no prefill.
        withheld: How many more would have needed none, had it come with a secret.
        guesses: How many guesses it has had checked.
        hints: What is known of its next tokens.
        outcomes: Those of its rows in its last step. The runner may write over their tensors in the next one.
    """

    def __init__(
        self,
        prompts: list[Prompt],
        sampler: Sampler,
        options: Options,
        returns_kv: bool = False,
        group: Hashable = None,
        likely: int = 0,
    ) -> None:
        self.sampler = sampler
        self.options = options
        self.returns_kv = returns_kv
        self.group = group
        self.likely = likely
        self.cached = [0] * len(prompts)
        self.withheld = 0
        self.hints = SamplingHints()
        self.outcomes: list[Outcome] = []
        self.rows = [Row(index, prompt) for index, prompt in enumerate(prompts)]
        self.error: Exception | None = None
        self.has_overflowed = False
        self.kv: list[list[Tensor]] = [[] for _ in prompts]
        self.guesses = 0
        self._sources: list[list[str]] = [[] for _ in prompts]
        self._accepted: Counter[int] = Counter()
        self._forwards = 0
        self._runner_name = ""

    @property
    def is_done(self) -> bool:
        """Whether it has finished, failed or been aborted."""
        return not self.rows

    @property
    def pending(self) -> int:
        """The most tokens that the KV cache lacks of one of its rows. That is 1 after the prefill."""
        return max([row.pending for row in self.rows])

    @property
    def stats(self) -> DraftStats:
        histogram = [self._accepted[count] for count in range(max(self._accepted, default=-1) + 1)]
        counts = sum(map(len, self._sources)), self._forwards, histogram
        return DraftStats(*counts, self._sources, self._runner_name, cached_tokens=sum(self.cached))

    def chunk_end(self, count: int) -> int:
        """Rounds a count of its `pending` tokens up, so that no row's chunk ends within a span that sees itself.

        All its rows leave the same number of tokens for later steps.
        """
        left = self.pending - count
        while True:
            least = min([row.pending - row.chunk_end(row.pending - left) for row in self.rows if row.pending > left])
            if least == left:
                return self.pending - left
            left = least

    def check(self, runner: Runner) -> None:
        """Raises `ValueError` if the runner cannot take it."""
        if self.options.layout not in runner.limits.layouts:
            raise ValueError(
                f"The {runner.name} runner cannot take drafting={self.options.layout!r}: recurrent and convolutional "
                "layers read one chain of guesses. Use 'auto'."
            )
        for row in self.rows:
            row.prompt.check(runner.limits)

    def prepare(self, runner: Runner) -> None:
        """Sets up its sampler when it is first admitted. While it waits, it takes little memory."""
        if self._runner_name:
            return
        limits, self._runner_name = runner.limits, runner.name
        if limits.picks_on and self.options.beta == 1:
            self.sampler.offer_params(limits.picks_on)
        self.hints = self.sampler.hints(limits.vocabulary)
        for row in self.rows:
            row.record = Record(has_head_reach=limits.head_reach > 0)

    def advance(
        self,
        counts: dict[Row, int],
        trees: Sequence[Tree],
        outputs: Sequence[RowOutput],
        has_guesses: bool,
        seconds: float,
    ) -> list[Outcome]:
        """Takes in a step, and returns the outcome for each row that was in it. Within a prompt, nothing is written.

        Args:
            counts: How many of its pending tokens each of those rows had in the step.
            trees: Their trees.
            outputs: What the step gave them.
            has_guesses: Whether the step held any guess or block, also of another request.
            seconds: What it cost, by the table of costs.
        """
        self._forwards += 1
        if has_guesses and self.options.beta == 1 and not all(output.is_finite for output in outputs):
            self._stop_guessing()
            return [Outcome(tree, output, [], []) for tree, output in zip(trees, outputs, strict=True)]
        if any(count < row.pending for row, count in counts.items()):
            for row, count in counts.items():
                row.computed += count
            return [Outcome(tree, output, [0], []) for tree, output in zip(trees, outputs, strict=True)]
        outcomes = walk(self.sampler, [row.index for row in counts], trees, outputs, self.options.beta)
        for row, outcome in zip(counts, outcomes, strict=True):
            self._sources[row.index] += [*(outcome.tree.guesses[index].source for index in outcome.path[1:]), "model"]
            self._accepted[len(outcome.path) - 1] += 1
            self.guesses += len(outcome.tree.guesses) - 1
            row.advance(outcome, seconds)
        if self.likely:
            self.outcomes = outcomes
        return outcomes

    def _stop_guessing(self) -> None:
        """Goes on without guesses and blocks, starting with the step that was just spoiled.

        Attention multiplies what a slot must not see by zero, and zero times NaN is NaN. So one mask or wrong guess
        that overflows spoils its whole row.
        """
        self.has_overflowed, self.options = True, NO_GUESSES
        warnings.warn(
            "A forward with guesses gave values that are not finite, so this text goes on without guesses. It stays "
            "exact. Check the drafter's weights, and prefer bfloat16 to float16.",
            stacklevel=1,
        )
