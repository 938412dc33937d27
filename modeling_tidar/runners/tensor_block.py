"""A block of masks, read with PyTorch's operators."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbone.output_head import OutputHead
from ..drafting.block import Block, Noise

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


def _top(logits: Tensor, width: int, noise: Noise | None, ids: Tensor | None = None) -> list[dict[int, float]]:
    """Returns the `width` likeliest tokens of each line of `logits`. `ids` are the tokens of its columns."""
    if noise:
        uniforms = torch.from_numpy(noise.uniforms)[... if ids is None else ids]
        logits = logits - noise.weight * uniforms.neg().log1p().neg().log()
    chances, top = logits.float().softmax(-1).topk(min(width, logits.shape[1]))
    tokens = top if ids is None else ids[top]
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), chances.tolist(), strict=True)]


class TensorBlock(Block):
    """The block at `index` among a row's masks, whose hidden `states` and `logits` are given. None is no masks."""

    def __init__(
        self, states: Tensor, logits: Tensor, corrector: Corrector | None, size: int, index: int | None
    ) -> None:
        masks = slice(0) if index is None else slice(index * size, (index + 1) * size)
        self._states, self._logits, self._corrector = states[masks], logits[masks], corrector
        self._start: Tensor | None = None
        # The mask that the last offers were for, and the corrected state of each line of guesses there.
        self._mask, self._lines = 0, self._states[:1]

    def logits(self) -> Tensor:
        return self._logits

    def start_from(self, state: Tensor) -> None:
        self._start = state[None]

    @torch.inference_mode()  # Each of its many small operators then costs less.
    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        if (corrector := self._corrector) is None:
            self._mask = len(known) or self._mask + 1
            return _top(self._logits[self._mask : self._mask + 1], width, noise) * len(tokens)
        if known and self._start is not None:
            self._mask, self._lines = len(known) - 1, self._start
        elif known:
            self._mask, self._lines = 0, self._states[:1]
            for token in known[:-1]:
                self._extend(corrector, [0], [token])
        self._extend(corrector, parents, tokens)
        if self._mask >= len(self._states):
            return _top(corrector.output_head(self._lines), width, noise)
        if known:
            # The masks have not seen the root, and so may not think of what follows it.
            after_root = [] if self._start is None else [corrector.output_head(self._lines)]
            self._ids = _shortlist(torch.cat([*after_root, self._logits[len(known) :]]).float())
            self._output_head = corrector.output_head.restricted(self._ids, torch.float32)
        return _top(self._output_head(self._lines), width, noise, self._ids)

    def _extend(self, corrector: Corrector, parents: list[int], tokens: list[int]) -> None:
        self._mask += 1
        parent, token = torch.tensor([parents, tokens], device=self._lines.device)
        before = self._lines[parent]
        has_mask = self._mask < len(self._states)
        states = self._states[self._mask].expand(len(tokens), -1) if has_mask else torch.zeros_like(before)
        self._lines = corrector.correct(states, before, corrector.embed(token))
