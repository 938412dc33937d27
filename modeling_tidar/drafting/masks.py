"""The source that reads guesses from a block of masks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbone.output_head import OutputHead
from .source import Outcome, Source
from .tree import Guess

# The previous-token head chooses among about this many of each mask's likeliest tokens, not the whole vocabulary.
_SHORTLIST = 96


@dataclass(frozen=True)
class Corrector:
    """The previous-token head, with the layers before and after it, in the form that a runner computes fastest.

    Attributes:
        embed: From tokens to their embeddings.
        correct: From masks' hidden states, the corrected states before them and the embeddings of the tokens before
            them, to the corrected states.
        output_head: From those to logits.
    """

    embed: Callable[[Tensor], Tensor]
    correct: Callable[[Tensor, Tensor, Tensor], Tensor]
    output_head: OutputHead


def _shortlist(logits: Tensor) -> Tensor:
    """Returns the ids that are among the likeliest for any mask, from (masks, vocabulary) logits.

    The threshold comes from the best of each group of tokens, which is quicker than ranking the whole vocabulary.
    """
    masks, vocabulary = logits.shape
    size = max(1, vocabulary // (8 * _SHORTLIST))
    groups = logits[:, : vocabulary // size * size].view(masks, size, -1).amax(1)
    least = groups.topk(min(_SHORTLIST, groups.shape[1])).values[:, -1:]
    return (~((logits - least).amax(0) < 0)).nonzero()[:, 0]


def _top(logits: Tensor, width: int, ids: Tensor | None = None) -> list[dict[int, float]]:
    """Returns the `width` likeliest tokens of each line of `logits`. `ids` are the tokens of its columns."""
    chances, top = logits.float().softmax(-1).topk(min(width, logits.shape[1]))
    tokens = top if ids is None else ids[top]
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), chances.tolist(), strict=True)]


class _Correction:
    """Takes the previous-token head through a block, for each line of guesses in a growing tree."""

    def __init__(self, corrector: Corrector, states: Tensor, logits: Tensor, known: list[int]) -> None:
        self.corrector, self.states = corrector, states
        self.ids = _shortlist(logits[len(known) :].float())
        self.output_head = corrector.output_head.restricted(self.ids)
        # The corrected state after each guess of the last level, and the index of each guess among them.
        self.corrected = states[:1]
        self.index: dict[Guess | None, int] = {None: 0}
        for mask, token in enumerate(known[:-1], 1):
            self._correct(mask, [0], [token])

    def offer(self, level: list[Guess], mask: int, width: int) -> list[dict[int, float]]:
        self._correct(mask, [self.index[guess.parent] for guess in level], [guess.token for guess in level])
        self.index = {guess: index for index, guess in enumerate(level)}
        return _top(self.output_head(self.corrected), width, self.ids)

    def _correct(self, mask: int, parents: list[int], tokens: list[int]) -> None:
        parent, token = torch.tensor([parents, tokens], device=self.states.device)
        states = self.states[mask].expand(len(tokens), -1)
        self.corrected = self.corrector.correct(states, self.corrected[parent], self.corrector.embed(token))


class Masks(Source):
    """Remembers the block nearest to the end of the last path, and offers the tokens that its unused masks predict."""

    name = "mask"

    def __init__(self, block_size: int, corrector: Corrector | None) -> None:
        self._block_size, self._corrector = block_size, corrector
        self._block: tuple[Tensor, Tensor] | None = None
        # The tokens that the block's first masks turned out to be. The last of them is the root.
        self._known: list[int] = []
        self._correction: _Correction | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether the block hangs on the token before the root, so that all of its guesses are still ahead."""
        return self._block is not None and len(self._known) == 1

    def offer(self, level: list[Guess], depth: int, width: int) -> list[dict[int, float]]:
        mask = len(self._known) + depth
        if self._block is None or mask >= self._block_size:
            return [{}] * len(level)
        states, logits = self._block
        if self._corrector is None:
            return _top(logits[mask : mask + 1], width) * len(level)
        if self._correction is None or depth == 0:
            self._correction = _Correction(self._corrector, states, logits, self._known)
        return self._correction.offer(level, mask, width)

    def advance(self, outcome: Outcome) -> None:
        anchors = outcome.tree.anchors
        self._correction = None
        if anchored := [depth for depth, index in enumerate(outcome.path) if index in anchors]:
            self._block = outcome.output.block(anchors.index(outcome.path[anchored[-1]]), self._block_size)
            self._known = outcome.written[anchored[-1] :]
        elif self._block is not None:
            self._known += outcome.written
        if len(self._known) >= self._block_size:
            self._block = None
