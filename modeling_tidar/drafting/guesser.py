"""Grows one row's guesses from all of its sources, and keeps score of how they fare."""

from .block import NewBlock
from .constants import (
    MOST_CHANCE,
    PRIOR_BLOCK_GUESSES,
    PRIOR_BLOCK_HITS,
    PRIOR_HEAD_HITS,
    PRIOR_HITS,
    PRIOR_TRUST,
    RECORD_FADING,
)
from .lookup import Lookup
from .masks import Masks
from .options import Options
from .plan import Limits
from .recycling import Recycling
from .source import Foresight, Outcome, Search, Source
from .tree import Guess


class Ratio:
    """A ratio of two sums, which starts at `prior` and fades back to it. Fading lets a source get another try."""

    def __init__(self, prior: float, weight: float) -> None:
        self.prior, self.weight = prior, weight
        self.above = self.below = 0.0

    def add(self, above: float, below: float) -> None:
        self.above, self.below = RECORD_FADING * self.above + above, RECORD_FADING * self.below + below

    @property
    def value(self) -> float:
        return (self.above + self.prior * self.weight) / (self.below + self.weight)


class Guesser:
    """The sources of one row. `text` holds the row's tokens so far, as far as they are known.

    Attributes:
        hits: The guesses that were accepted in a step for which any were sought, on average.
        block_hits: The guesses from a fresh block that were right, on average.
        block_guesses: The guesses that were grown from one.
        head_hits: The guesses of the previous-token head that were right when it had no mask, on average.
    """

    def __init__(
        self,
        text: list[int],
        options: Options,
        limits: Limits,
        new_block: NewBlock,
        foresight: Foresight,
        draft: Source | None = None,
    ) -> None:
        self.masks, self._foresight = Masks(limits.block_size, limits.reach, new_block, foresight), foresight
        # Each source shares out the probability that those before it have left.
        self.sources: list[Source] = [Lookup(text), self.masks, Recycling(text)] if options.lookup else [self.masks]
        self.sources[:0] = [draft] if draft else []
        self.hits = Ratio(*PRIOR_HITS)
        self.block_hits, self.block_guesses = Ratio(*PRIOR_BLOCK_HITS), Ratio(*PRIOR_BLOCK_GUESSES)
        self.head_hits = Ratio(*PRIOR_HEAD_HITS) if limits.reach else Ratio(0.0, 1.0)
        # For each source, its hits over the hits that it has claimed.
        self._trust = [Ratio(*PRIOR_TRUST) for _ in self.sources]
        self._from_masks = 0

    def grow(self, root: Guess, search: Search) -> list[Guess]:
        """Hangs guesses below `root` and returns them, likeliest first."""
        trust = [ratio.value for ratio in self._trust]
        for source in self.sources:
            source.search, source.seconds = search, 0.0
        guesses: list[Guess] = []
        level, forced = [root], self._foresight.forced(search.depth)
        for depth in range(search.depth):
            offers = zip(*(source.offer(level, depth) for source in self.sources), strict=True)
            children = [
                child
                for parent, offered in zip(level, offers, strict=True)
                for child in self._children(parent, offered, trust, search.floor)
            ]
            if depth < len(forced):
                children = [Guess(forced[depth], level[0], source="forced")]
            if not (level := sorted(children, key=lambda guess: -guess.chance)[: search.width]):
                break
            for guess in level:
                assert guess.parent is not None
                guess.parent.children[guess.token] = guess
            guesses += level
        self._from_masks = sum(guess.source == Masks.name for guess in guesses)
        return sorted(guesses, key=lambda guess: -guess.chance)

    def _children(
        self, parent: Guess, offers: tuple[dict[int, float], ...], trust: list[float], floor: float
    ) -> list[Guess]:
        """Merges what each source offers after `parent` into one guess for each token that reaches `floor`."""
        # For each token: the sum of its claims, that sum weighted by trust, its largest claim, and whose that is.
        merged: dict[int, tuple[float, float, float, str]] = {}
        left = 1.0
        for index, offer in enumerate(offers):
            if not offer:
                continue
            name, weight, share = self.sources[index].name, trust[index], left
            left -= share * sum(offer.values())
            for token, chance in offer.items():
                claim = share * chance
                claimed, trusted, largest, source = merged.get(token, (0.0, 0.0, 0.0, name))
                largest, source = (claim, name) if claim > largest else (largest, source)
                merged[token] = claimed + claim, trusted + claim * weight, largest, source
        # A NaN from a faulty drafter fails the comparison, and so gives no guess.
        return [
            Guess(token, parent, chance, source, claim)
            for token, (claim, trusted, _, source) in merged.items()
            if (chance := parent.chance * (MOST_CHANCE if trusted > MOST_CHANCE else trusted)) >= floor
        ]

    def origins(self, outcome: Outcome) -> list[str]:
        """Returns where each token that a step wrote came from, as the user is told."""
        reported = {source.name: source.reported_as or source.name for source in self.sources}
        names = [outcome.tree.guesses[index].source for index in outcome.path[1:]]
        return [*(reported.get(name, name) for name in names), "model"]

    def advance(self, outcome: Outcome) -> None:
        """Scores every guess that followed a true token, also those left out of the step, and tells the sources."""
        walked = [outcome.tree.guesses[index] for index in outcome.path]
        tried = [
            (guess, token) for at, token in zip(walked, outcome.written, strict=True) for guess in at.children.values()
        ]
        hits = [guess.source for guess, token in tried if guess.token == token]
        # Forced tokens take the place of the block's guesses, and so say nothing about it.
        is_fresh = self.masks.is_fresh and "forced" not in hits
        self.hits.add(len(walked) - 1, self.masks.search.depth > 0)
        self.block_hits.add(is_fresh * hits.count(Masks.name), is_fresh)
        self.block_guesses.add(is_fresh * self._from_masks, is_fresh)
        self.head_hits.add(self.masks.is_head_alone * hits.count(Masks.name), self.masks.is_head_alone)
        for source, ratio in zip(self.sources, self._trust, strict=True):
            ratio.add(hits.count(source.name), sum(guess.claim for guess, _ in tried if guess.source == source.name))
            source.advance(outcome)
