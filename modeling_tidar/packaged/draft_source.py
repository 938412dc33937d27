"""The source that has another network guess: a 4-bit copy of the model, or a smaller model with the same tokens."""

import itertools
import math
import operator
import weakref

import torch

from ..drafting.constants import (
    COPY_SHARPNESS_AND_HITS,
    DRAFT_CANDIDATES,
    DRAFT_HITS_ELSEWHERE,
    DRAFT_LEAST_CHANCE,
    DRAFT_PRIOR_STEPS,
    DRAFT_SHARE,
    SMALL_SHARPNESS_AND_HITS,
)
from ..drafting.costs import Costs
from ..drafting.guesser import Ratio
from ..drafting.plan import Likely, Plan
from ..drafting.source import Foresight, Outcome, Source
from ..drafting.tree import Guess, Tree
from ..engine.row import Row
from ..runners.interface import Runner
from ..runners.native.runner import NativeRunner


class DraftSource(Source):
    """Offers what a draft model predicts after the likeliest guess of each level, at one of its steps a level.

    Args:
        runner: Computes the draft model, for this row alone.
        costs: What its steps cost.
        row: The row to guess for.
        foresight: What is known of the row's next tokens.
        verifier: The runner of the model itself.
        is_copy: Whether the draft model is a copy of it. A copy reads the verifier's KV cache, so it needs no prefill.
    """

    name = "draft"

    def __init__(
        self, runner: Runner, costs: Costs, verifier: Runner, is_copy: bool, row: Row, foresight: Foresight
    ) -> None:
        self._runner, self._costs, self._foresight, self._verifier = runner, costs, foresight, verifier
        self._is_copy = is_copy
        self._row = weakref.proxy(row)  # The row holds this source.
        self._number = runner.open()
        is_whole = isinstance(row.prompt.tokens, list) and not row.prompt.kv
        self._text = [token for token in (row.tokens if is_whole else row.prompt.text) if token >= 0]
        # The KV cache holds the first `_held` tokens of the text, and then those of `_ahead`, which may be guesses.
        self._held, self._ahead = 0, list[int]()
        self._sharpness, prior = COPY_SHARPNESS_AND_HITS if is_copy else SMALL_SHARPNESS_AND_HITS
        self._hits = Ratio(prior, DRAFT_PRIOR_STEPS)
        self._favourites: dict[Guess, int] = {}  # The token that it offered first after each guess of this step.

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        self._favourites = self._favourites if depth else {}
        offers: list[dict[int, float]] = [{}] * len(level)
        seconds = self._costs(1, len(self._text), len(self._text))
        if self._pays(best := level[0], depth, seconds):
            offers[0] = self._chances(self._predict(best), depth)
            self._favourites[best] = max(offers[0], key=offers[0].__getitem__, default=-1)
            self.seconds += seconds
        return offers

    def advance(self, outcome: Outcome) -> None:
        walked = zip((outcome.tree.guesses[index] for index in outcome.path), outcome.written, strict=True)
        hits = [self._favourites[guess] == token for guess, token in walked if guess in self._favourites]
        self._hits.add(sum(hits), len(hits))
        self._text += outcome.written

    def _pays(self, parent: Guess, depth: int, seconds: float) -> bool:
        """Whether a step of the draft model after `parent` is expected to earn its `seconds` and its guess's slot."""
        price, limit = self.search.draft_price, self._runner.limits.positions.drafting_limit
        if price is None or self._row.pending > 1 or not 0 < len(self._text) < limit - depth:
            return False
        gain = parent.chance * (self._hits.value - DRAFT_HITS_ELSEWHERE * (not depth))
        return parent.chance >= DRAFT_LEAST_CHANCE and gain > price(seconds, depth)

    def _predict(self, guess: Guess) -> Likely:
        """Runs the draft model over what its KV cache lacks up to `guess`, and returns what it expects next."""
        branch: list[int] = []
        while guess.parent is not None:
            branch, guess = [guess.token, *branch], guess.parent
        runner, before_root = self._runner, len(self._text) - 1
        if self._is_copy and not self._favourites:
            assert isinstance(runner, NativeRunner) and isinstance(self._verifier, NativeRunner)
            runner.close(self._number)
            self._number, self._held, self._ahead = runner.share(self._verifier, self._row.number), before_root, []
        wanted = self._text[self._held :] + branch
        same = len([*itertools.takewhile(bool, map(operator.eq, self._ahead, wanted[:-1]))])
        self._number = runner.truncate(self._number, runner.length(self._number) - len(self._ahead) + same)
        # One model's embeddings may have spare rows that the other's lack.
        *before, last = [token if token < runner.limits.vocabulary else 0 for token in wanted[same:]]
        (output,) = runner.run(Plan().add(self._number, Tree([Guess(last)], [-1], []), before, likely=DRAFT_CANDIDATES))
        runner.keep([[0]])
        self._held, self._ahead = before_root, wanted[before_root - self._held :]
        return output.likely[0]

    def _chances(self, likely: Likely, depth: int) -> dict[int, float]:
        """Returns how likely the model is to pick each token: far more so for the draft's favourite than it claims."""
        scores = {
            token: math.log(share) for token, share in likely if share > 0 and token < self._verifier.limits.vocabulary
        }
        if noise := self._foresight.noise(depth):
            logs = torch.as_tensor(noise.uniforms)[list(scores)].neg().log1p().neg().log().tolist()
            scores = {token: scores[token] - noise.weight * log for token, log in zip(scores, logs, strict=True)}
        top = max(scores.values(), default=0.0)
        weights = {token: math.exp(self._sharpness * (score - top)) for token, score in scores.items()}
        total = sum(weights.values()) / DRAFT_SHARE
        return {token: weight / total for token, weight in weights.items()}
