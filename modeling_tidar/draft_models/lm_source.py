"""The source that has another network guess: a 4-bit copy of the model, or a smaller model with the same tokens."""

import dataclasses
import itertools
import weakref

from ..drafting.constants import (
    COPY_SHARPNESS_AND_HITS,
    DRAFT_CANDIDATES,
    DRAFT_HITS_ELSEWHERE,
    DRAFT_LEAST_CHANCE,
    DRAFT_LEVELS,
    DRAFT_LOOKAHEAD,
    DRAFT_PRIOR_STEPS,
    LEAST_WIDTH,
    RECYCLED_TOKENS,
    SMALL_SHARPNESS_AND_HITS,
)
from ..drafting.costs import Costs
from ..drafting.guesser import Guesser, Ratio
from ..drafting.options import NO_GUESSES
from ..drafting.plan import Likely, Plan
from ..drafting.source import Foresight, Outcome, Search, Source
from ..drafting.tree import Guess, Tree
from ..engine.row import Row
from ..engine.shared_starts import common_length
from ..runners.interface import Runner
from ..runners.native.runner import NativeRunner
from .base import chances, shortened

Branch = tuple[int, ...]  # The tokens that lead from the root to a guess, without the root.


def _branch_of(guess: Guess) -> Branch:
    return () if guess.parent is None else (*_branch_of(guess.parent), guess.token)


class _Along(Foresight):
    """Has a tree grow from the end of `branch`."""

    branch: Branch = ()

    def forced(self, most: int) -> list[int]:
        return list(self.branch)


class DraftSource(Source):
    """Offers what a draft model predicts. It takes a step for a level whose likeliest guess it has not seen.

    That step also holds what lookup and recycling expect to follow. Where they are right, the next levels need none.

    Args:
        runner: Computes the draft model, for this row alone.
        costs: What its steps cost.
        verifier: The runner of the model itself.
        is_copy: Whether the draft model is a copy of it. A copy reads the verifier's KV cache, so it needs no prefill.
        row: The row to guess for.
        foresight: What is known of the row's next tokens.
    """

    name = "draft"

    def __init__(
        self, runner: Runner, costs: Costs, verifier: Runner, is_copy: bool, row: Row, foresight: Foresight
    ) -> None:
        self._runner, self._costs, self._foresight, self._verifier = runner, costs, foresight, verifier
        self._is_copy, self._row = is_copy, weakref.proxy(row)  # The row holds this source.
        self._number = runner.open()
        is_whole = isinstance(row.prompt.tokens, list) and not row.prompt.kv
        given = row.tokens if is_whole else row.prompt.text
        self._text = [token for token in given if 0 <= token < verifier.limits.vocabulary]
        # The KV cache holds the first `_held` tokens of the text, and then those of `_ahead`, which may be guesses.
        self._held, self._ahead = 0, list[int]()
        self._along, options = _Along(), dataclasses.replace(NO_GUESSES, lookup=True)
        self._lookahead = Guesser(self._text, options, verifier.limits, verifier.new_block, self._along)
        self._sharpness, prior = COPY_SHARPNESS_AND_HITS if is_copy else SMALL_SHARPNESS_AND_HITS
        # How often its favourite is picked, and how many levels one of its steps serves.
        self._hits, self._levels = Ratio(prior, DRAFT_PRIOR_STEPS), Ratio(DRAFT_LEVELS, DRAFT_PRIOR_STEPS)
        # For this tree: what it expects after each branch that it has seen, and the token that it offered first there.
        self._predictions: dict[Branch, Likely] = {}
        self._favourites: dict[Guess, int] = {}

    @property
    def likely_needed(self) -> int:
        return RECYCLED_TOKENS if self._predictions else 0

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        if (branch := _branch_of(level[0])) not in self._predictions and self._pays(level[0], depth):
            self._predict(branch)
        if not self._predictions:
            return [{}] * len(level)
        known = self._sharpness, self._foresight.noise(depth), self._verifier.limits.vocabulary
        offers = [chances(self._predictions.get(_branch_of(guess), []), *known) for guess in level]
        self._favourites |= {
            at: max(offer, key=offer.__getitem__) for at, offer in zip(level, offers, strict=True) if offer
        }
        return offers

    def advance(self, outcome: Outcome) -> None:
        walked = zip((outcome.tree.guesses[index] for index in outcome.path), outcome.written, strict=True)
        hits = [self._favourites[guess] == token for guess, token in walked if guess in self._favourites]
        self._hits.add(sum(hits), len(hits))
        self._lookahead.advance(outcome)
        self._text += outcome.written
        self._predictions, self._favourites = {}, {}

    def _seconds(self, slots: int) -> float:
        return self._costs(slots, len(self._text), slots * len(self._text))

    def _pays(self, parent: Guess, depth: int) -> bool:
        """Whether a step of the draft model after `parent` is expected to earn its time and its guesses' slots."""
        price, room = self.search.draft_price, self._runner.limits.positions.drafting_limit - DRAFT_LOOKAHEAD
        if price is None or self._row.pending > 1 or not 0 < len(self._text) < room - depth:
            return False
        gain = parent.chance * (hits := self._hits.value)
        if not depth:  # Other sources would get some first guesses too. The next level may make up for that.
            first, second = gain - DRAFT_HITS_ELSEWHERE, gain * hits
            gain = max(first, (first + second) / 2)
        return parent.chance >= DRAFT_LEAST_CHANCE and gain > price(self._seconds(1) / self._levels.value, depth)

    def _tree_after(self, branch: Branch) -> Tree:
        """Returns the tree for a step whose root ends `branch`, with the guesses that earn their slots."""
        self._along.branch, root = branch, Guess(self._text[-1])
        search = Search(len(branch) + DRAFT_LOOKAHEAD, LEAST_WIDTH, DRAFT_LEAST_CHANCE, without_masks=False)
        guesses = self._lookahead.grow(root, search)[len(branch) :]
        for token in branch:
            root = root.children[token]
        root.parent = None
        levels = list(itertools.accumulate((guess.chance for guess in guesses), initial=1.0))
        count = max(range(len(levels)), key=lambda count: levels[count] / self._seconds(1 + count))
        return Tree.of(root, guesses[:count], [])

    def _predict(self, branch: Branch) -> None:
        """Runs the draft model over what its KV cache lacks up to the end of `branch`, and over guesses from there."""
        runner, before_root, tree = self._runner, len(self._text) - 1, self._tree_after(branch)
        if self._is_copy and not self._predictions:
            assert isinstance(runner, NativeRunner) and isinstance(self._verifier, NativeRunner)
            runner.close(self._number)
            self._number, self._held, self._ahead = runner.share(self._verifier, self._row.number), before_root, []
        wanted = [*self._text[self._held :], *branch][:-1]
        same = common_length(self._ahead, wanted)
        self._number = shortened(runner, self._number, len(self._ahead) - same)
        (part,) = Plan().add(self._number, tree, wanted[same:], likely=DRAFT_CANDIDATES).rows
        # One model's embeddings may have spare rows that the other's lack.
        part.tokens[:] = [token if token < runner.limits.vocabulary else 0 for token in part.tokens]
        (output,) = runner.run(Plan([part]))
        self._predictions |= {
            branch + _branch_of(at): likely for at, likely in zip(tree.guesses, output.likely, strict=True)
        }
        path = [0]
        while (likely := output.likely[path[-1]]) and (child := tree.child(path[-1], likely[0][0])) is not None:
            path.append(child)
        runner.keep([path])
        self._ahead = [*wanted[before_root - self._held :], *(tree.guesses[index].token for index in path)]
        self._held, self.seconds = before_root, self.seconds + self._seconds(len(tree.guesses))
        self._levels.add(len(path), self._seconds(len(tree.guesses)) / self._seconds(1))
