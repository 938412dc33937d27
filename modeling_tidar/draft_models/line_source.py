"""The source for a drafter that decides once in a step how far to guess."""

import itertools
import weakref
from abc import abstractmethod

from ..drafting.constants import DRAFT_HITS_ELSEWHERE, DRAFT_PRIOR_STEPS, SMALL_SHARPNESS_AND_HITS
from ..drafting.guesser import Ratio
from ..drafting.plan import Likely, Limits
from ..drafting.source import Foresight, Outcome, Source
from ..drafting.tree import Guess
from ..engine.row import Row
from .base import DraftModel, chances


class LineSource(Source):
    """Takes the depth that its record expects to earn the most over its time and its slots, which may be none.

    Args:
        draft: The network that guesses.
        reach: The most guesses that it can make in a line.
        limits: Those of the model's runner.
        row: The row to guess for.
        foresight: What is known of the row's next tokens.

    Attributes:
        depth: How far it guesses in this step.
    """

    name = "draft"

    def __init__(self, draft: DraftModel, reach: int, limits: Limits, row: Row, foresight: Foresight) -> None:
        self._draft, self._reach, self._limits, self._foresight = draft, reach, limits, foresight
        self.row, self.depth = weakref.proxy(row), 0  # The row holds this source.
        self._sharpness, prior = SMALL_SHARPNESS_AND_HITS
        # How often its favourite is picked, and how many guesses a step accepts without it.
        self._hits, self._elsewhere = Ratio(prior, DRAFT_PRIOR_STEPS), Ratio(DRAFT_HITS_ELSEWHERE, 2.0)
        self._favourites: dict[Guess, int] = {}

    @abstractmethod
    def seconds_for(self, depth: int) -> float:
        """Returns what it costs to guess this far."""

    @abstractmethod
    def likely_after(self, level: list[Guess], depth: int) -> list[Likely]:
        """Returns what it expects after each guess of a level. It is called as `offer` is, below `self.depth`."""

    def _best_depth(self) -> int:
        if (price := self.search.draft_price) is None or self.row.pending > 1 or not self.row.computed:
            return 0
        depths = range(min(self._reach, self.search.depth))
        gains = itertools.accumulate(self._hits.value ** (at + 1) - (price(0.0, at) if at else 0) for at in depths)
        profits = [gain - price(self.seconds_for(at), 0) for at, gain in enumerate(gains, 1)]
        return (profits := [self._elsewhere.value if price(1.0, 0) else 0.0, *profits]).index(max(profits))

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        if not depth:
            self.depth = self._best_depth()
            self.seconds = self.seconds_for(self.depth) if self.depth else 0.0
        if depth >= self.depth:
            return [{}] * len(level)
        noise, vocabulary = self._foresight.noise(depth), self._limits.vocabulary
        offers = [chances(likely, self._sharpness, noise, vocabulary) for likely in self.likely_after(level, depth)]
        self._favourites |= {at: max(own, key=own.__getitem__) for at, own in zip(level, offers, strict=True) if own}
        return offers

    def advance(self, outcome: Outcome) -> None:
        walked = zip((outcome.tree.guesses[index] for index in outcome.path), outcome.written, strict=True)
        hits = [self._favourites[guess] == token for guess, token in walked if guess in self._favourites]
        self._hits.add(sum(hits), len(hits))
        self._elsewhere.add((not hits) * (len(outcome.path) - 1), not hits)
        if hits:
            self._draft.note(hits[0])
        self._favourites = {}
