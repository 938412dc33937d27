"""The source that guesses what the AR side expected the last time it saw a token, even as a wrong guess."""

import heapq
from collections import defaultdict

from .source import Outcome, Source
from .tree import Guess

_KEPT, _LEAST_SHARE = 8, 0.02
# How often an expectation comes true in another place: after the same two tokens, and after the same one.
_AFTER_PAIR, _AFTER_TOKEN = 0.7, 0.5
# A token's guesses are the mean of what was expected the last few times.
_RECENT = 4


class Recycling(Source):
    """A table from tokens to the likeliest tokens after them, filled from every token of every step of one row."""

    name, reported_as = "recycled", "lookup"

    def __init__(self, text: list[int]) -> None:
        self._before_root = text[-2] if len(text) > 1 else -1
        self._after_pair: dict[tuple[int, int], list[tuple[int, float]]] = {}
        self._after_token: defaultdict[int, list[list[tuple[int, float]]]] = defaultdict(list)
        # For a token that is new: what was expected after each of the others, when it was new, and the best of that.
        self._after_any: defaultdict[int, float] = defaultdict(float)
        self._common: dict[int, float] | None = None

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        if not self.search.recycles:
            return [{}] * len(level)
        offers = []
        for guess in level:
            offer = self._after(guess.parent.token if guess.parent else self._before_root, guess.token)
            least = self.search.floor / guess.chance / 2
            offers.append({token: chance for token, chance in offer.items() if chance > least})
        return offers

    def _after(self, before: int, token: int) -> dict[int, float]:
        if not (lines := self._after_token.get(token)):
            if self._common is None:
                common = heapq.nlargest(_KEPT, self._after_any, self._after_any.__getitem__)
                self._common = {own: self._after_any[own] / (len(self._after_token) + 4) for own in common}
            return self._common
        offer: dict[int, float] = {}
        weighted = [(_AFTER_TOKEN / len(lines), line) for line in lines]
        if line := self._after_pair.get((before, token)):
            weighted = [(_AFTER_PAIR - _AFTER_TOKEN / 4, line), *((weight / 4, own) for weight, own in weighted)]
        for weight, line in weighted:
            for own, share in line:
                offer[own] = offer.get(own, 0.0) + weight * share
        return offer

    def advance(self, outcome: Outcome) -> None:
        tree, expected = outcome.tree, outcome.output.likely_tokens(_KEPT) if self.search.recycles else ()
        for guess, likely in zip(tree.guesses, expected, strict=False):
            line = [pair for pair in likely if pair[1] > _LEAST_SHARE]
            self._after_pair[guess.parent.token if guess.parent else self._before_root, guess.token] = line
            lines = self._after_token[guess.token]
            lines[:] = line, *lines[: _RECENT - 1]
            if len(lines) == 1:
                for token, share in line:
                    self._after_any[token] += share
        self._before_root, self._common = tree.guesses[outcome.path[-1]].token, None
