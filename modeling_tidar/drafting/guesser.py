"""Grows the guesses of all rows from an engine's proposers, a level at a time, and keeps score of how they fare."""

from collections.abc import Sequence
from typing import NamedTuple

from .constants import MOST_CHANCE
from .head import Head
from .lookup import LookupProposer
from .masks import HeadProposer, MaskProposer
from .plan import Limits
from .proposer import Claim, Draft, Offer, Outcome, Proposer
from .record import Record
from .recycling import RecyclingProposer
from .tree import Guess


class _Merged(NamedTuple):
    """What all proposers say of one token.

    Attributes:
        claimed: The sum of their claims.
        trusted: That sum, with each claim weighted by the trust in its proposer.
        largest: The largest claim.
        proposer: Whose that is.
    """

    claimed: float
    trusted: float
    largest: float
    proposer: Proposer


class Guesser:
    """Holds the proposers of one engine: those of its `draft_models`, and those that every model has.

    Attributes:
        proposers: All of them.
    """

    def __init__(self, limits: Limits, head: Head, draft_models: Sequence[Proposer] = ()) -> None:
        self._masks = MaskProposer(limits, head)
        self._head = HeadProposer(limits, head, self._masks)
        first = [proposer for proposer in draft_models if not proposer.revises]
        self._sharing: list[Proposer] = [*first, LookupProposer(), self._masks, self._head, RecyclingProposer()]
        self._revising = [proposer for proposer in draft_models if proposer.revises]
        self.proposers = [*self._sharing, *self._revising]

    def has_fresh_block(self, row: int) -> bool:
        return self._masks.is_fresh(row)

    def likely_needed(self, draft: Draft) -> int:
        """Returns how many of the likeliest tokens after each token the proposers want from the step."""
        return max([proposer.likely_needed(draft) for proposer in self.proposers])

    def grow(self, drafts: Sequence[Draft], records: Sequence[Record]) -> None:
        """Hangs guesses below the root of each draft, and lists them in its `guesses`, likeliest first."""
        trust = {}
        for draft, record in zip(drafts, records, strict=True):
            if draft.search.depth:
                draft.level = [draft.root]
                draft.forced = draft.hints.forced(draft.search.depth)
                trust[draft] = [record.trust[proposer].value for proposer in self._sharing]
        growing = list(trust)
        while growing:
            self._add_level(growing, trust)
            growing = [draft for draft in growing if draft.level and draft.depth < draft.search.depth]
        for draft in trust:
            draft.guesses.sort(key=lambda guess: -guess.chance)

    def _add_level(self, drafts: list[Draft], trust: dict[Draft, list[float]]) -> None:
        by_draft = zip(*[proposer.propose(drafts) for proposer in self._sharing], strict=True)
        levels = []
        for draft, by_proposer in zip(drafts, by_draft, strict=True):
            merged = [self._merged(offers, trust[draft]) for offers in zip(*by_proposer, strict=True)]
            levels.append(_claimed_level(draft, merged))
            if self._revising:
                draft.offers = [_trusted_offer(tokens) for tokens in merged]
        for proposer in self._revising:
            for index, revised in enumerate(proposer.propose(drafts)):
                if any(revised):
                    levels[index] = _revised_level(drafts[index], levels[index], revised, proposer.name)
        for draft, level in zip(drafts, levels, strict=True):
            if draft.depth < len(draft.forced):
                level = [Guess(draft.forced[draft.depth], draft.level[0], source="forced")]
            for guess in level:
                assert guess.parent is not None
                guess.parent.children[guess.token] = guess
            draft.guesses += level
            draft.level = level
            draft.depth += 1

    def _merged(self, offers: tuple[Offer, ...], trust: list[float]) -> dict[int, _Merged]:
        """Merges what each proposer offers after one guess. Each shares out the probability that is left to it."""
        merged: dict[int, _Merged] = {}
        left = 1.0
        for proposer, offer, weight in zip(self._sharing, offers, trust, strict=True):
            if not offer:
                continue
            for token, probability in offer.items():
                claim = left * probability
                if token not in merged:
                    merged[token] = _Merged(claim, claim * weight, claim, proposer)
                    continue
                claimed, trusted, largest, first = merged[token]
                leader = proposer if claim > largest else first
                merged[token] = _Merged(claimed + claim, trusted + claim * weight, max(claim, largest), leader)
            left *= 1 - sum(offer.values())
        return merged

    def observe(self, draft: Draft, record: Record, outcome: Outcome) -> None:
        """Scores each claim that followed a true token, also those left out of the step, and tells the proposers."""
        hits = dict.fromkeys(self._sharing, 0)
        claimed = dict.fromkeys(self._sharing, 0.0)
        for guess, token in outcome.walked:
            for claim in draft.claims.get(guess, ()):
                hits[claim.proposer] += claim.token == token
                claimed[claim.proposer] += claim.probability
        for proposer in self._sharing:
            record.trust[proposer].add(hits[proposer], claimed[proposer])
        record.hits.add(len(outcome.path) - 1, int(draft.search.depth > 0))
        # Forced tokens take the place of the block's guesses, and so say nothing about it.
        if self._masks.is_fresh(draft.row) and not draft.forced:
            grown = sum(claim.proposer is self._masks for claims in draft.claims.values() for claim in claims)
            record.block_hits.add(hits[self._masks], 1)
            record.block_guesses.add(grown, 1)
        else:
            record.block_hits.add(0, 0)
            record.block_guesses.add(0, 0)
        record.head_hits.add(hits[self._head], int(self._head.has_turn(draft)))
        for proposer in self.proposers:
            proposer.observe(draft.row, outcome)


def _likeliest(draft: Draft, guesses: list[Guess]) -> list[Guess]:
    return sorted(guesses, key=lambda guess: -guess.chance)[: draft.search.width]


def _trusted_offer(merged: dict[int, _Merged]) -> Offer:
    # A NaN from a faulty drafter fails the comparison.
    return {token: min(said.trusted, MOST_CHANCE) for token, said in merged.items() if said.trusted > 0}


def _claimed_level(draft: Draft, merged: list[dict[int, _Merged]]) -> list[Guess]:
    """Returns the next level of a draft, from the merged offers after each guess, and notes the claims behind it."""
    candidates = {}
    for parent, tokens in zip(draft.level, merged, strict=True):
        for token, said in tokens.items():
            chance = parent.chance * min(said.trusted, MOST_CHANCE)  # `min` keeps a NaN that comes first.
            if chance >= draft.search.floor:
                candidates[Guess(token, parent, chance, said.proposer.name)] = said
    level = _likeliest(draft, list(candidates))
    if draft.depth >= len(draft.forced):
        for guess in level:
            assert guess.parent is not None
            said = candidates[guess]
            draft.claims.setdefault(guess.parent, []).append(Claim(guess.token, said.claimed, said.proposer))
    return level


def _revised_level(draft: Draft, level: list[Guess], revised: list[Offer], name: str) -> list[Guess]:
    """Returns the next level after a proposer has revised some offers. It is credited where it has raised a chance."""
    sources = {(guess.parent, guess.token): guess.source for guess in level}
    unrevised = {parent for parent, offer in zip(draft.level, revised, strict=True) if not offer}
    candidates = [guess for guess in level if guess.parent in unrevised]
    for parent, before, offer in zip(draft.level, draft.offers, revised, strict=True):
        for token, probability in offer.items():
            if parent.chance * probability >= draft.search.floor:
                source = name if probability > before.get(token, 0.0) else sources.get((parent, token), name)
                candidates.append(Guess(token, parent, parent.chance * probability, source))
    draft.offers = [offer or before for offer, before in zip(revised, draft.offers, strict=True)]
    return _likeliest(draft, candidates)
