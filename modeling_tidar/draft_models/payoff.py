"""Decides whether a step of a causal draft model earns its time."""

from typing import Self

from ..drafting.constants import (
    DRAFT_HITS_ELSEWHERE,
    DRAFT_HORIZON,
    DRAFT_LEVELS,
    DRAFT_LOOKAHEAD,
    DRAFT_MEMORY,
    DRAFT_PRIOR_STEPS,
    PRIOR_DRAFT_TRUST,
    RECORD_FADING,
    RUNNER_UP_SHARE,
)
from ..drafting.proposer import Draft
from ..drafting.record import DecayingRate


class Payoff:
    """The record of a draft model: over all calls, or in one row. That of a row starts from, and adds to, the other.

    Attributes:
        hits: How often the likeliest guess is right with the draft model.
        hits_elsewhere: How often it would have been without.
        trust: The hits over those that were claimed.
        levels_per_step: How many of its tokens the draft model gets for the time of a step with one.
    """

    def __init__(self, hits: float, hits_elsewhere: float = DRAFT_HITS_ELSEWHERE, overall: Self | None = None) -> None:
        self._overall = overall
        weight, fading = (DRAFT_PRIOR_STEPS, RECORD_FADING) if overall else DRAFT_MEMORY
        self.hits = DecayingRate(hits, weight, fading)
        self.hits_elsewhere = DecayingRate(hits_elsewhere, weight, fading)
        self.trust = DecayingRate(*PRIOR_DRAFT_TRUST)
        self.levels_per_step = DecayingRate(DRAFT_LEVELS, DRAFT_PRIOR_STEPS)

    def for_row(self) -> Self:
        return type(self)(self.hits.value, self.hits_elsewhere.value, self)

    def add(self, trials: int, hits: int, claimed: float, hits_elsewhere: int) -> None:
        """Counts the guesses of one step of the model. Without any, the record fades, which leads to another try."""
        self.hits.add(hits, trials)
        self.hits_elsewhere.add(hits_elsewhere, trials)
        self.trust.add(hits, claimed)
        if self._overall is not None:
            self._overall.add(trials, hits, claimed, hits_elsewhere)
            self.hits.prior = self._overall.hits.value
            self.hits_elsewhere.prior = self._overall.hits_elsewhere.value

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
            step_seconds: What the draft model takes for one of the model's tokens, without any lookahead.
            prefill_seconds: What it needs first, for the text that it has not read.
        """
        slot_cost, tokens_per_second = draft.search.slot_cost, draft.search.tokens_per_second
        if slot_cost is None or not tokens_per_second:
            return slot_cost is not None
        hits, hits_elsewhere = self.hits.value, self.hits_elsewhere.value
        if elsewhere is None:
            elsewhere = hits_elsewhere
        rescued = (hits - hits_elsewhere) / max(1 - hits_elsewhere, 1e-3)  # Of the guesses that the others get wrong.
        rescued += (1 - rescued) * RUNNER_UP_SHARE
        with_it = chance * (elsewhere + (1 - elsewhere) * rescued)
        without_it = chance * elsewhere
        price = tokens_per_second * step_seconds / self.levels_per_step.value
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
