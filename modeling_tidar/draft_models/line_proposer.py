"""The proposer for a drafter that decides once in a step how far to guess."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import TypeVar

from ..drafting.constants import DRAFT_HITS_ELSEWHERE, DRAFT_PRIOR_STEPS, PUBLISHED_HITS, PUBLISHED_SHARPNESS
from ..drafting.plan import Likely
from ..drafting.proposer import Draft, Offer, Outcome, Proposer
from ..drafting.record import DecayingRate
from ..drafting.tree import Guess
from .base import DraftModel, Target
from .pooling import sharpened, under_noise


class LineRow:
    """What such a proposer holds for one row.

    Attributes:
        depth: How far it guesses in this step.
        hits: How often its favourite is picked.
        elsewhere: How many guesses a step accepts without it.
        favourites: The token that it offered first after each guess of this step.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.hits = DecayingRate(PUBLISHED_HITS, DRAFT_PRIOR_STEPS)
        self.elsewhere = DecayingRate(DRAFT_HITS_ELSEWHERE, 2.0)
        self.favourites: dict[Guess, int] = {}


Row = TypeVar("Row", bound=LineRow)


class LineProposer(Proposer[Row]):
    """Takes the depth that a row's record expects to earn the most over its time and its slots, which may be none.

    `most_guesses` is how many `draft_model` can make in a line.
    """

    name = "draft"

    def __init__(self, draft_model: DraftModel, target: Target, most_guesses: int) -> None:
        super().__init__()
        self.target = target
        self._draft_model = draft_model
        self._most_guesses = most_guesses

    @property
    def key(self) -> Hashable:
        return self._draft_model

    @abstractmethod
    def seconds_for(self, depth: int, context: int, rows: int) -> float:
        """Returns what it costs to guess this far for some `rows`, each with `context` tokens before its root."""

    @abstractmethod
    def likely_after(self, drafts: Sequence[Draft]) -> list[list[Likely]]:
        """Returns what it expects after each guess in the level of each draft, for rows that are to guess that far."""

    def best_depth(self, draft: Draft, rows: int) -> int:
        """Returns how far to guess for one of several `rows`."""
        state, search = self.states[draft.row], draft.search
        if search.slot_cost is None or not draft.is_prefilled:
            return 0
        profits = [state.elsewhere.value if search.tokens_per_second else 0.0]
        gain = 0.0
        for level in range(min(self._most_guesses, search.depth)):
            gain += state.hits.value ** (level + 1) - search.slot_cost(level)
            profits.append(gain - search.tokens_per_second * self.seconds_for(level + 1, draft.context, rows) / rows)
        return profits.index(max(profits))

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        if not drafts[0].depth:
            self._choose_depths(drafts)
        in_turn = [draft for draft in drafts if draft.depth < self.states[draft.row].depth]
        likely = dict(zip(in_turn, self.likely_after(in_turn), strict=True)) if in_turn else {}
        return [self._offers(draft, likely[draft]) if draft in likely else draft.nothing for draft in drafts]

    def _choose_depths(self, drafts: Sequence[Draft]) -> None:
        depths = [self.best_depth(draft, len(drafts)) for draft in drafts]
        rows = sum(depth > 0 for depth in depths)
        for draft, depth in zip(drafts, depths, strict=True):
            self.states[draft.row].depth = depth
            if depth:
                draft.seconds += self.seconds_for(depth, draft.context, rows) / rows

    def _offers(self, draft: Draft, likely: list[Likely]) -> list[Offer]:
        noise, vocabulary = draft.hints.noise(draft.depth), self.target.runner.limits.vocabulary
        offers = [sharpened(under_noise(dict(tokens), noise, vocabulary), PUBLISHED_SHARPNESS) for tokens in likely]
        for guess, offer in zip(draft.level, offers, strict=True):
            if offer:
                self.states[draft.row].favourites[guess] = max(offer, key=offer.__getitem__)
        return offers

    def observe(self, row: int, outcome: Outcome) -> None:
        state = self.states[row]
        hits = [state.favourites[guess] == token for guess, token in outcome.walked if guess in state.favourites]
        state.hits.add(sum(hits), len(hits))
        if hits:
            state.elsewhere.add(0, 0)
            self._draft_model.note(hits[0])
        else:
            state.elsewhere.add(len(outcome.path) - 1, 1)
        state.favourites = {}
