"""A request: prompts to continue, with all that belongs to them alone."""

import warnings
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ..drafting.options import NO_GUESSES, Options
from ..drafting.plan import RowOutput
from ..drafting.tree import Tree
from ..runners.interface import Runner
from .row import Prompt, Row
from .sampler import Sampler
from .stats import DraftStats
from .walk import walk


class Request:
    """One row to write, or several that advance together because `sampler` looks across them.

    The tokens appear in `sampler.ids`, and go to its streamer.

    Attributes:
        rows: Its open rows. There are none before it is added to an engine, and none after it has left.
        error: What stopped it, if it failed.
        has_overflowed: Whether one of its forwards was not finite. It has made no guesses since.
        entries: With `keeps_cache`, the keys and values of each row that has left.
        spared: With `spares_rows`, the runner's rows that it has left open, for its client to copy and close.
        guesses: How many guesses it has had checked.
    """

    def __init__(
        self,
        prompts: list[Prompt],
        sampler: Sampler,
        options: Options,
        keeps_cache: bool = False,
        spares_rows: bool = False,
    ) -> None:
        self.sampler, self.options, self.keeps_cache, self.spares_rows = sampler, options, keeps_cache, spares_rows
        self.spared: list[int] = []
        self.guesses = 0
        self.rows: list[Row] = []
        self.error: Exception | None = None
        self.has_overflowed = False
        self.entries: list[list[Tensor]] = [[] for _ in prompts]
        self._prompts = prompts
        self._sources: list[list[str]] = [[] for _ in prompts]
        self._accepted: Counter[int] = Counter()
        self._forwards = 0
        self._runner_name = ""

    @property
    def unread(self) -> int:
        """The most tokens that one of its rows has outside the cache. That is 1 once the prompts are read."""
        return max(len(row.unread) for row in self.rows)

    @property
    def stats(self) -> DraftStats:
        histogram = [self._accepted[count] for count in range(max(self._accepted, default=-1) + 1)]
        return DraftStats(sum(map(len, self._sources)), self._forwards, histogram, self._sources, self._runner_name)

    def open(self, runner: Runner) -> None:
        """Opens its rows, or raises `ValueError` if the runner cannot take them."""
        if not self._prompts:
            raise ValueError("A request needs a prompt, and can be added only once.")
        if self.options.layout not in runner.limits.layouts:
            why = (
                ": recurrent and convolutional layers read one chain of guesses. Use 'auto'"
                * runner.limits.is_recurrent
            )
            raise ValueError(f"The {runner.name} runner cannot take drafting={self.options.layout!r}{why}.")
        for prompt in self._prompts:
            prompt.check(runner.limits)
        if runner.limits.picks_on and self.options.beta == 1:
            self.sampler.offer_params(runner.limits.picks_on)
        foresight = self.sampler.foresight(runner.limits.vocabulary)
        self.rows = [Row(index, prompt, self.options, runner, foresight) for index, prompt in enumerate(self._prompts)]
        self._prompts, self._runner_name = [], runner.name

    def close_rows(self, runner: Runner, abort: bool = False) -> None:
        """Closes the rows that have finished. After an error, or with `abort`, that is all of them."""
        is_cut_off = abort or self.error is not None
        staying = []
        for row in reversed(self.rows):
            if not is_cut_off and self.sampler.writes(row.index):
                staying.append(row)
                continue
            if self.keeps_cache and not is_cut_off:
                self.entries[row.index] = runner.entries(row.number)
            if self.spares_rows and self.error is None:
                self.spared.append(row.number)
            else:
                runner.close(row.number)
        self.rows = staying[::-1]

    def advance(
        self, counts: dict[Row, int], trees: Sequence[Tree], outputs: Sequence[RowOutput], drafts: bool, seconds: float
    ) -> list[list[int]]:
        """Takes in a forward, and returns the path to keep for each row that was in it.

        Args:
            counts: How many of its unread tokens each of those rows had in the forward.
            trees: Their trees.
            outputs: What the forward gave them.
            drafts: Whether the forward held any guess or block, also of another request.
            seconds: What it cost, by the table.
        """
        self._forwards += 1
        if drafts and self.options.beta == 1 and not all(output.is_finite for output in outputs):
            self._stop_guessing()
            return [[] for _ in counts]
        if any(count < len(row.unread) for row, count in counts.items()):
            for row, count in counts.items():
                row.read(count)
            return [[0] for _ in counts]
        outcomes = walk(self.sampler, [row.index for row in counts], trees, outputs, self.options.beta)
        for row, outcome in zip(counts, outcomes, strict=True):
            self._check_room(row, row.position + len(outcome.written))
            self._sources[row.index] += row.guesser.origins(outcome)
            self._accepted[len(outcome.path) - 1] += 1
            self.guesses += len(outcome.tree.guesses) - 1
            row.advance(outcome, seconds)
        return [outcome.path for outcome in outcomes]

    def _check_room(self, row: Row, next_root: int) -> None:
        positions = row.runner.limits.positions
        if next_root >= positions.limit and not positions.are_rotary and self.sampler.writes(row.index):
            raise ValueError(f"The text has outgrown the model's {positions.limit} positions. Lower max_new_tokens.")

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
