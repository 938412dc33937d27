"""How one row's guesses have fared."""

from collections import defaultdict

from .constants import (
    PRIOR_BLOCK_GUESSES,
    PRIOR_BLOCK_HITS,
    PRIOR_HEAD_HITS,
    PRIOR_HITS,
    PRIOR_TRUST,
    RECORD_FADING,
)
from .proposer import Proposer


class DecayingRate:
    """Hits over trials, which starts at `prior` and fades back to it. Fading lets a source get another try.

    The prior counts for `weight` trials, and each call of `add` multiplies the earlier counts by `fading`.
    """

    def __init__(self, prior: float, weight: float, fading: float = RECORD_FADING) -> None:
        self.prior = prior
        self.weight = weight
        self.fading = fading
        self.hits = 0.0
        self.trials = 0.0

    def add(self, hits: float, trials: float) -> None:
        self.hits = self.fading * self.hits + hits
        self.trials = self.fading * self.trials + trials

    @property
    def value(self) -> float:
        return (self.hits + self.prior * self.weight) / (self.trials + self.weight)


class Record:
    """What the guesser and the planner have learned of a row. It outlasts a pause of the row.

    Attributes:
        hits: The guesses that were accepted in a step for which any were sought.
        block_hits: The guesses from a fresh block that were right.
        block_guesses: The guesses that were grown from one.
        head_hits: The guesses of the previous-token head that were right when it had no mask.
        trust: For each proposer, its hits over the hits that it has claimed.
    """

    def __init__(self, has_head_reach: bool) -> None:
        self.hits = DecayingRate(*PRIOR_HITS)
        self.block_hits = DecayingRate(*PRIOR_BLOCK_HITS)
        self.block_guesses = DecayingRate(*PRIOR_BLOCK_GUESSES)
        self.head_hits = DecayingRate(*PRIOR_HEAD_HITS) if has_head_reach else DecayingRate(0.0, 1.0)
        self.trust: dict[Proposer, DecayingRate] = defaultdict(lambda: DecayingRate(*PRIOR_TRUST))
