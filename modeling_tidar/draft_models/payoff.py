"""Decides whether a step of a causal draft model earns its time."""

from dataclasses import dataclass
from typing import Self

from ..drafting.constants import (
    DRAFT_HITS_ELSEWHERE,
    DRAFT_HORIZON,
    DRAFT_LOOKAHEAD,
    DRAFT_MEMORY,
    DRAFT_PRIOR_STEPS,
    MOST_RUNNER_UP_SHARE,
    PRIOR_DRAFT_TRUST,
    PRIOR_STEPS_PER_LEVEL,
    RECORD_FADING,
    RUNNER_UP_SHARE,
)
from ..drafting.proposer import Draft
from ..drafting.record import DecayingRate


@dataclass
class Tally:
    """What a draft model has done for a row in one step of the model.

    Attributes:
        steps: Its time, in steps of one slot.
        levels: The levels for which it has run, or had an offer without running.
        trials: The tokens for which its guess was put to the test.
        hits: Those that were its favourite.
        claimed: The hits that it has expected.
        hits_elsewhere: Those that were the favourite of the other proposers.
    """

    steps: float = 0.0
    levels: int = 0
    trials: int = 0
    hits: int = 0
    claimed: float = 0.0
    hits_elsewhere: int = 0


class Payoff:
    """The record of a draft model: over all calls, or in one row. That of a row starts from, and adds to, the other.

    Attributes:
        hits: How often the likeliest guess is right with the draft model.
        hits_elsewhere: How often it would have been without.
        trust: The hits over those that were claimed.
        steps_per_level: Its time for a level of guesses, in steps of one slot. Lookahead lowers that, and tokens that
            are shorter than the model's raise it.
    """

    def __init__(self, hits: float, overall: Self | None = None) -> None:
        self._overall = overall
        weight, fading = (DRAFT_PRIOR_STEPS, RECORD_FADING) if overall else DRAFT_MEMORY
        self.hits = DecayingRate(hits, weight, fading)
        self.hits_elsewhere = DecayingRate(DRAFT_HITS_ELSEWHERE, weight, fading)
        self.trust = DecayingRate(*PRIOR_DRAFT_TRUST)
        self.steps_per_level = DecayingRate(PRIOR_STEPS_PER_LEVEL, weight, fading)
        self._follow_overall()

    def for_row(self) -> Self:
        return type(self)(self.hits.value, self)

    def _follow_overall(self) -> None:
        if self._overall is not None:
            self.hits.prior = self._overall.hits.value
            self.hits_elsewhere.prior = self._overall.hits_elsewhere.value
            self.steps_per_level.prior = self._overall.steps_per_level.value

    def add(self, tally: Tally) -> None:
        """Counts the guesses of one step of the model. Without any, the record fades, which leads to another try."""
        self.hits.add(tally.hits, tally.trials)
        self.hits_elsewhere.add(tally.hits_elsewhere, tally.trials)
        self.trust.add(tally.hits, tally.claimed)
        self.steps_per_level.add(tally.steps, tally.levels)
        if self._overall is not None:
            self._overall.add(tally)
            self._follow_overall()

    def pays(
        self,
        draft: Draft,
        depth: int,
        chance: float,
        elsewhere: float | None,
        step_seconds: float,
        prefill_seconds: float,
    ) -> bool:
        """Whether a guess at `depth` earns its time and its slot, alone or together with the next few.

        Args:
            draft: The draft that it would join.
            depth: Its depth there.
            chance: That of its parent.
            elsewhere: The chance of the other proposers' favourite after that parent, if they have offered yet.
            step_seconds: What a step of one slot takes the draft model.
            prefill_seconds: What it needs first, for the text that it has not read.
        """
        slot_cost, tokens_per_second = draft.search.slot_cost, draft.search.tokens_per_second
        if slot_cost is None or not tokens_per_second:
            return slot_cost is not None
        hits, hits_elsewhere = self.hits.value, self.hits_elsewhere.value
        if elsewhere is None:
            elsewhere = hits_elsewhere
        rescued = (hits - hits_elsewhere) / max(1 - hits_elsewhere, 1e-3)  # Of the guesses that the others get wrong.
        rescued += (1 - rescued) * min(MOST_RUNNER_UP_SHARE, RUNNER_UP_SHARE * hits**2)
        with_it = chance * (elsewhere + (1 - elsewhere) * rescued)
        without_it = chance * elsewhere
        price = tokens_per_second * step_seconds * self.steps_per_level.value
        # A prefill serves the steps of the model that are to come, each of which writes about two tokens.
        profit = -tokens_per_second * prefill_seconds * 2 / min(draft.tokens_left, DRAFT_HORIZON)
        for level in range(depth, min(depth + DRAFT_LOOKAHEAD, draft.search.depth)):
            gain = max(0.0, with_it - slot_cost(level)) - max(0.0, without_it - slot_cost(level))
            profit += gain - price
            if profit > 0:
                return True
            with_it *= hits
            without_it *= hits_elsewhere
        return False
