"""What one row remembers between steps: its draft, its n-grams, and how its guesses have fared."""

import dataclasses

from .guesses import Draft, grow
from .lookup import Lookup
from .step import Step, StepOutput
from .tree import Guess, Tree


class _Ratio:
    """A ratio of two sums, which starts at `prior` and fades back to it. Fading lets a source get another try."""

    def __init__(self, prior: float, weight: float) -> None:
        self.prior, self.weight = prior, weight
        self.above = self.below = 0.0

    def add(self, above: float, below: float) -> None:
        self.above, self.below = 0.98 * self.above + above, 0.98 * self.below + below

    @property
    def value(self) -> float:
        return (self.above + self.prior * self.weight) / (self.below + self.weight)


class Row:
    """`text` is the row's tokens so far, ending in the root."""

    def __init__(self, text: list[int], lookup: bool) -> None:
        self.root = Guess(text[-1])
        self.draft: Draft | None = None
        self.lookup = Lookup() if lookup else None
        self.sources: list[str] = []
        self._trust = {"mask": _Ratio(1.0, 4.0), "lookup": _Ratio(1.0, 4.0)}
        self._block_hits, self._block_guesses = _Ratio(1.3, 1.5), _Ratio(4.0, 1.5)
        self._mask_guesses = 0
        if self.lookup:
            self.lookup.extend(text)

    def block_gain(self, price: float) -> float:
        """Returns the tokens to expect from a block on the last token walked, less `price` for each of its guesses."""
        return self._block_hits.value - price * self._block_guesses.value

    def guess(self, step: Step, depth: int, width: int, floor: float) -> list[Guess]:
        trust = {source: ratio.value for source, ratio in self._trust.items()}
        guesses = grow(self.root, step, self.draft, self.lookup, trust, depth, width, floor)
        self._mask_guesses = sum(guess.source == "mask" for guess in guesses)
        return guesses

    def advance(self, tree: Tree, path: list[int], token: int, output: StepOutput, row: int, block_size: int) -> None:
        """Moves on, after a step that walked `path` and then picked `token`."""
        written = [tree.guesses[index].token for index in path[1:]] + [token]
        self.sources += [tree.guesses[index].source for index in path[1:]] + ["model"]
        self._score([tree.guesses[index] for index in path], written)
        if self.lookup:
            self.lookup.extend(written)
        self.root = Guess(token)
        if anchored := [depth for depth, index in enumerate(path) if index in tree.anchors]:
            start = output.first_mask + tree.anchors.index(path[anchored[-1]]) * block_size
            block = row, slice(start, start + block_size)
            self.draft = Draft(output.hidden[block], output.logits[block], written[anchored[-1] :])
        elif self.draft:
            self.draft = dataclasses.replace(self.draft, known=self.draft.known + written)
        if self.draft and self.draft.slots_left <= 0:
            self.draft = None

    def _score(self, walked: list[Guess], written: list[int]) -> None:
        """Counts every guess that followed a true token, also those left out of the step."""
        tried = [(guess, token) for at, token in zip(walked, written, strict=True) for guess in at.children.values()]
        hits = [guess.source for guess, token in tried if guess.token == token]
        for source, ratio in self._trust.items():
            ratio.add(hits.count(source), sum(guess.claim for guess, _ in tried if guess.source == source))
        is_fresh = self.draft is not None and len(self.draft.known) == 1
        self._block_hits.add(is_fresh * hits.count("mask"), is_fresh)
        self._block_guesses.add(is_fresh * self._mask_guesses, is_fresh)
