"""Token recycling: guesses that a token is followed by what the model predicted the last times that it saw it."""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence

from .constants import RECYCLED_AFTER_PAIR, RECYCLED_AFTER_TOKEN, RECYCLED_APPEARANCES, RECYCLED_TOKENS
from .plan import Likely
from .proposer import Draft, Offer, Outcome, Proposer, RowStart
from .tree import Guess


class _Predictions:
    """Tables of the model's predictions in one row. Every token of every step fills them, wrong guesses too."""

    def __init__(self, text: list[int]) -> None:
        self._before_root = text[-2] if len(text) > 1 else -1
        # The last prediction after each pair of tokens, and the last few after each single token.
        self._after_pair: dict[tuple[int, int], Likely] = {}
        self._after_token: dict[int, deque[Likely]] = {}
        # The sum of the predictions after the first appearance of each token. It serves for tokens never seen.
        self._after_new_token: defaultdict[int, float] = defaultdict(float)
        self._for_new_token: Offer | None = None

    def add(self, outcome: Outcome) -> None:
        for guess, likely in zip(outcome.tree.guesses, outcome.output.likely, strict=False):
            self._after_pair[self._pair(guess)] = likely
            if guess.token not in self._after_token:
                self._after_token[guess.token] = deque(maxlen=RECYCLED_APPEARANCES)
                for token, share in likely:
                    self._after_new_token[token] += share
            self._after_token[guess.token].append(likely)
        self._before_root = outcome.tree.guesses[outcome.path[-1]].token
        self._for_new_token = None

    def _pair(self, guess: Guess) -> tuple[int, int]:
        return guess.parent.token if guess.parent else self._before_root, guess.token

    def after(self, guess: Guess) -> Offer:
        """Returns the probabilities of the tokens that may follow a guess: a weighted mean of earlier predictions."""
        predictions = self._after_token.get(guess.token)
        if not predictions:
            return self._after_unseen_token()
        weight = RECYCLED_AFTER_TOKEN
        weighted = []
        if after_pair := self._after_pair.get(self._pair(guess)):
            # The prediction after the same pair takes most of the weight.
            weight /= RECYCLED_APPEARANCES
            weighted.append((RECYCLED_AFTER_PAIR - weight, after_pair))
        weighted += [(weight / len(predictions), likely) for likely in predictions]
        offer: Offer = {}
        for weight, likely in weighted:
            for token, share in likely:
                offer[token] = offer.get(token, 0.0) + weight * share
        return offer

    def _after_unseen_token(self) -> Offer:
        if self._for_new_token is None:
            sums = self._after_new_token
            count = len(self._after_token) + RECYCLED_APPEARANCES
            best = heapq.nlargest(RECYCLED_TOKENS, sums, sums.__getitem__)
            self._for_new_token = {token: sums[token] / count for token in best}
        return self._for_new_token


class RecyclingProposer(Proposer[_Predictions]):
    name = "lookup"  # `draft_lookup` switches both.

    def open(self, row: int, start: RowStart) -> None:
        if start.uses_lookup:
            self.states[row] = _Predictions(start.text)

    def _has_turn(self, draft: Draft) -> bool:
        return draft.search.recycles and draft.row in self.states

    def likely_needed(self, draft: Draft) -> int:
        return RECYCLED_TOKENS if self._has_turn(draft) else 0

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        return [self._offers(draft) if self._has_turn(draft) else draft.nothing for draft in drafts]

    def _offers(self, draft: Draft) -> list[Offer]:
        predictions = self.states[draft.row]
        offers = []
        for guess in draft.level:
            least = draft.search.floor / guess.chance / 2  # Another proposer may supply the other half.
            offers.append({token: chance for token, chance in predictions.after(guess).items() if chance > least})
        return offers

    def observe(self, row: int, outcome: Outcome) -> None:
        if row in self.states:
            self.states[row].add(outcome)
