"""The previous-token head in generation: it reads guesses from a block of masks, or makes them alone."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ..backbone.output_head import OutputHead
from ..model.parts import ModelParts
from .constants import SHORTLIST
from .hints import Noise


class Lines(ABC):
    """Takes the head along each branch of a growing tree of guesses. Without a head, each mask guesses by itself."""

    @abstractmethod
    def start_from(self, state: Tensor) -> None:
        """For a head with a reach: gives it the (width,) hidden state of the token before the root."""

    @abstractmethod
    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        """Returns, for each of `tokens`, the `width` likeliest tokens of the mask after it, with their probabilities.

        A tree takes one call for each level. The first passes as `known` the tokens that the block's first masks
        turned out to be, and the last of those as its only token. Later calls pass no `known` tokens. Their `parents`
        are indices in the `tokens` of the call before. A head with a reach may go past the last mask.
        """


class Head(ABC):
    """The head as a runner computes it. `TensorHead` uses PyTorch's operators, and the native runner has one in C++."""

    @abstractmethod
    def over_block(self, states: Tensor, logits: Tensor | None) -> Lines:
        """Returns lines over a block with these (masks, width) hidden states, and their logits if those are at hand."""

    def alone(self, state: Tensor) -> Lines:
        """For a head with a reach: returns lines without masks, from the (width,) state before the root."""
        lines = self.over_block(state[None][:0], None)
        lines.start_from(state)
        return lines


class TensorHead(Head):
    """The head of a model, with the layers that it needs.

    Attributes:
        embed: From tokens to their embeddings.
        output_head: From hidden states to logits.
        guessable: The ids that the drafter may guess.
    """

    def __init__(self, model: ModelParts, output_head: OutputHead | None = None) -> None:
        self.embed = model.backbone.embeddings
        self.output_head = output_head or model.backbone.head()
        self.guessable = slice(model.drafter.vocabulary)
        self._head = model.drafter.head
        self._dtype = model.backbone.stock.dtype

    def over_block(self, states: Tensor, logits: Tensor | None) -> Lines:
        return _TensorLines(self, states, logits)

    @functools.cached_property
    def correct(self) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """The previous-token head, if there is one, with its weights cast once to the backbone's dtype."""
        if self._head is None or self._head.mix.is_meta:  # Offloaded weights come in only for a call.
            return self._head
        return functools.partial(self._head, products=self._head.products(self._dtype))


def _shortlist(logits: Tensor) -> Tensor:
    """Returns the ids that are among the likeliest for any mask, from (masks, vocabulary) logits.

    The threshold comes from the best of each group of tokens, which is quicker than ranking the whole vocabulary.
    """
    masks, vocabulary = logits.shape
    size = max(1, vocabulary // (8 * SHORTLIST))
    groups = logits[:, : vocabulary // size * size].view(masks, size, -1).amax(1)
    least = groups.topk(min(SHORTLIST, groups.shape[1])).values[:, -1:]
    return (~((logits - least).amax(0) < 0)).nonzero()[:, 0]


def top_offers(logits: Tensor, width: int, noise: Noise | None, ids: Tensor | None = None) -> list[dict[int, float]]:
    """Returns the `width` likeliest tokens of each line of `logits`. `ids` are the tokens of its columns."""
    if noise:
        uniforms = torch.as_tensor(noise.uniforms)
        uniforms = uniforms[: logits.shape[1]] if ids is None else uniforms[ids.to(uniforms.device)]
        logits = logits.to(uniforms.device) - noise.weight * uniforms.neg().log1p().neg().log()
    chances, top = logits.float().softmax(-1).topk(min(width, logits.shape[1]))
    tokens = top if ids is None else ids[top]
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), chances.tolist(), strict=True)]


class _TensorLines(Lines):
    """It copies the hidden `states` and the `logits` of its block. Without `logits` it computes them."""

    def __init__(self, layers: TensorHead, states: Tensor, logits: Tensor | None) -> None:
        self._layers, self._states = layers, states.clone()
        if logits is None:
            logits = layers.output_head(states) if len(states) else states  # Without masks, none is read.
        self._logits = logits[:, layers.guessable].clone()
        self._start: Tensor | None = None
        # The mask that the last offers were for, and the head's corrected state there for each branch.
        self._mask, self._branches = 0, self._states[:1]

    def start_from(self, state: Tensor) -> None:
        self._start = state[None].clone()

    @torch.inference_mode()  # Each of its many small operators then costs less.
    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        output_head, guessable = self._layers.output_head, self._layers.guessable
        if self._layers.correct is None:
            self._mask = len(known) or self._mask + 1
            return top_offers(self._logits[self._mask : self._mask + 1], width, noise) * len(tokens)
        if known and self._start is not None:
            self._mask, self._branches = len(known) - 1, self._start
        elif known:
            self._mask, self._branches = 0, self._states[:1]
            for token in known[:-1]:
                self._extend([0], [token])
        self._extend(parents, tokens)
        if self._mask >= len(self._states):
            return top_offers(output_head(self._branches)[:, guessable], width, noise)
        if known:
            # The masks have not seen the root, and so may not think of what follows it.
            after_root = [] if self._start is None else [output_head(self._branches)[:, guessable]]
            self._ids = _shortlist(torch.cat([*after_root, self._logits[len(known) :]]).float())
            self._shortlist_head = output_head.restricted(self._ids, torch.float32)
        return top_offers(self._shortlist_head(self._branches), width, noise, self._ids)

    def _extend(self, parents: list[int], tokens: list[int]) -> None:
        """Moves on to the next mask, with a branch for each of `tokens` after the branch at its index in `parents`."""
        assert self._layers.correct is not None
        self._mask += 1
        parent, token = torch.tensor([parents, tokens], device=self._branches.device)
        before = self._branches[parent]
        has_mask = self._mask < len(self._states)
        states = self._states[self._mask].expand(len(tokens), -1) if has_mask else torch.zeros_like(before)
        self._branches = self._layers.correct(states, before, self._layers.embed(token))
