"""Token recycling: guesses that a token is followed by what the model predicted the last times that it saw it."""

import heapq
from collections import defaultdict, deque

from .constants import RECYCLED_AFTER_PAIR, RECYCLED_AFTER_TOKEN, RECYCLED_APPEARANCES, RECYCLED_TOKENS
from .plan import Likely
from .source import Outcome, Source
from .tree import Guess


class Recycling(Source):
    """Tables of the model's predictions in one row. Every token of every step fills them, wrong guesses too."""

    name, reported_as = "recycled", "lookup"

    def __init__(self, text: list[int]) -> None:
        self._before_root = text[-2] if len(text) > 1 else -1
        # The last prediction after each pair of tokens, and the last few after each single token.
        self._after_pair: dict[tuple[int, int], Likely] = {}
        self._after_token: dict[int, deque[Likely]] = {}
        # The sum of the predictions after the first appearance of each token. It serves for tokens never seen.
        self._after_new_token: defaultdict[int, float] = defaultdict(float)
        self._for_new_token: dict[int, float] | None = None

    @property
    def likely_needed(self) -> int:
        return RECYCLED_TOKENS * self.search.recycles

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        if not self.search.recycles:
            return [{}] * len(level)
        offers = []
        for guess in level:
            least = self.search.floor / guess.chance / 2  # Another source may supply the other half.
            offers.append({token: chance for token, chance in self._after(guess).items() if chance > least})
        return offers

    def advance(self, outcome: Outcome) -> None:
        for guess, likely in zip(outcome.tree.guesses, outcome.output.likely, strict=False):
            self._after_pair[self._pair(guess)] = likely
            if guess.token not in self._after_token:
                self._after_token[guess.token] = deque(maxlen=RECYCLED_APPEARANCES)
                for token, share in likely:
                    self._after_new_token[token] += share
            self._after_token[guess.token].append(likely)
        self._before_root, self._for_new_token = outcome.tree.guesses[outcome.path[-1]].token, None

    def _pair(self, guess: Guess) -> tuple[int, int]:
        return guess.parent.token if guess.parent else self._before_root, guess.token

    def _after(self, guess: Guess) -> dict[int, float]:
        """Returns the probabilities of the tokens that may follow a guess: a weighted mean of earlier predictions."""
        if not (predictions := self._after_token.get(guess.token)):
            if self._for_new_token is None:
                sums, count = self._after_new_token, len(self._after_token) + RECYCLED_APPEARANCES
                best = heapq.nlargest(RECYCLED_TOKENS, sums, sums.__getitem__)
                self._for_new_token = {token: sums[token] / count for token in best}
            return self._for_new_token
        if after_pair := self._after_pair.get(self._pair(guess)):
            # The prediction after the same pair takes most of the weight.
            rest = RECYCLED_AFTER_TOKEN / RECYCLED_APPEARANCES
            weighted = [(RECYCLED_AFTER_PAIR - rest, after_pair)]
        else:
            rest, weighted = RECYCLED_AFTER_TOKEN, []
        offer: dict[int, float] = {}
        for weight, likely in weighted + [(rest / len(predictions), likely) for likely in predictions]:
            for token, share in likely:
                offer[token] = offer.get(token, 0.0) + weight * share
        return offer
