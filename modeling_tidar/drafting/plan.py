"""The data that passes between the planner and a runner: what it can take, what it is to run, and what came out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..backbone.positions import Positions
from ..model.parts import ModelParts
from .options import LAYOUTS, MAX_SLOTS
from .tree import Tree

# Tokens with their shares among them, likeliest first.
Likely = list[tuple[int, float]]


@dataclass(frozen=True)
class Limits:
    """What a runner can take.

    Attributes:
        block_size: The masks in a block.
        vocabulary: The number of token ids.
        positions: How far a row may go.
        pads: Whether the runner fills all rows of a step up to the largest, so that a smaller row saves no time.
        layouts: The layouts that it can run.
        slots: The most slots that one row's tree and blocks may take.
        head_reach: How many tokens the previous-token head guesses without a mask.
        is_untrained: Whether the drafter is known to be so. Then `auto` spends no slots on it.
        grain: Its products work on this many slots at once, so fewer cost nearly as much.
        is_recurrent: Whether rows have a state that cannot branch or go back. Their guesses must form a chain.
        shape: If it runs only a few shapes of step, rounds rows and the slots of each up to one.
        picks_on: If it can pick tokens itself, by `SamplingParams`, the device where it does.
        width: That of its embeddings.
        span_token: The id that stands for each token of a span. Gemma 4's layers read it.
        axes: How many axes the rotary positions of a prompt may have. With 1, a token's position is its index.
    """

    block_size: int
    vocabulary: int
    positions: Positions
    pads: bool
    layouts: tuple[str, ...] = LAYOUTS
    slots: int = MAX_SLOTS
    head_reach: int = 0
    is_untrained: bool = False
    grain: int = 1
    is_recurrent: bool = False
    shape: Callable[[int, int], tuple[int, int]] | None = None
    picks_on: torch.device | None = None
    width: int | None = None
    span_token: int = 0
    axes: int = 1

    @classmethod
    def of(cls, model: ModelParts, pads: bool, grain: int = 1) -> Self:
        backbone, drafter = model.backbone, model.drafter
        return cls(
            drafter.block_size,
            backbone.vocabulary,
            backbone.positions,
            pads,
            head_reach=drafter.reach,
            is_untrained=drafter.is_untrained,
            grain=grain,
            width=getattr(backbone.embeddings, "embedding_dim", None),
            span_token=backbone.span_token,
            axes=backbone.position_axes,
        )


class SamplingParams(NamedTuple):
    """How to pick a row's next tokens. A runner that cannot apply one of the processors leaves them to the host.

    Attributes:
        processors: Turn logits into scores.
        text: The tokens that a repetition penalty counts, up to the root.
        draw: From a count and the vocabulary's size to the random numbers of the next tokens. None is greedy.
    """

    processors: Sequence[Any] = ()
    text: Any = ()
    draw: Callable[[int, int], list[Tensor]] | None = None


class Embedded(NamedTuple):
    """Embeddings that take the place of those of a run of tokens.

    Attributes:
        start: The index of the first of those tokens.
        embeds: (count, width)
        sees_itself: Whether they also see the later ones among them. They must then run in one forward.
    """

    start: int
    embeds: Tensor
    sees_itself: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.embeds)


def spans_between(spans: Sequence[Embedded], first: int, end: int) -> list[Embedded]:
    """Returns what lies of the spans from the token `first` to `end`, with indices that count from `first`."""
    pieces = []
    for span in spans:
        start = max(first, span.start)
        if start < min(end, span.end):
            embeds = span.embeds[start - span.start : end - span.start]
            pieces.append(Embedded(start - first, embeds, span.sees_itself))
    return pieces


def uncut(spans: Sequence[Embedded], index: int) -> tuple[int, int]:
    """Returns the nearest indices below and above, or `index` itself, at which no span that sees itself is cut."""
    for span in spans:
        if span.sees_itself and span.start < index < span.end:
            return span.start, span.end
    return index, index


class RowPlan(NamedTuple):
    """One row's part in a step: a chain of prompt tokens, which may be empty, and then its tree, depth first.

    Attributes:
        row: The runner's number for the row.
        tokens: Their ids.
        parents: The index of each token's parent. That of the first is -1: it follows the row's KV cache.
        anchors: The indices of the tokens that carry a block. A first one of -1 is the KV cache's last token.
            That block then has the first token's embedding in the place of its first mask's.
        root: The index where the tree starts. The tokens before it get no logits.
        spans: The runs of tokens that come as embeddings, in order.
        params: How a runner that picks tokens is to pick.
        likely: How many of the likeliest tokens after each token of the tree to return, as `RowOutput.likely`.
        needs_mask_logits: Whether `RowOutput.mask_logits` must be there.
        positions: (axes, count) The rotary positions of its first tokens, if those are not their indices in the row.
        shift: For its other tokens and its masks, the rotary position on all axes less the index in the row.
    """

    row: int
    tokens: list[int]
    parents: list[int]
    anchors: list[int]
    root: int
    spans: Sequence[Embedded] = ()
    params: SamplingParams | None = None
    likely: int = 0
    needs_mask_logits: bool = False
    positions: Tensor | None = None
    shift: int = 0

    @property
    def drafts(self) -> bool:
        """Whether it has a guess or a block."""
        return bool(self.anchors) or len(self.tokens) > self.root + 1

    def slots(self, block_size: int) -> int:
        return len(self.tokens) + len(self.anchors) * block_size

    def kept(self, path: list[int]) -> list[int]:
        """Returns the indices of the tokens that join the KV cache, given the `path` that `Runner.keep` takes."""
        return [*range(self.root), *(self.root + index for index in path)] if path else []


@dataclass
class Plan:
    """The work of one step. Rows that prefill and rows that decode may share it."""

    rows: list[RowPlan] = field(default_factory=list)

    def add(self, row: int, tree: Tree, before_root: Sequence[int] = (), *more: Any, **named: Any) -> Self:
        """Adds a row whose `tree` follows the prompt tokens `before_root`, with any later fields of `RowPlan`."""
        root = len(before_root)
        tokens = [*before_root, *(guess.token for guess in tree.guesses)]
        parents = [*range(-1, root - 1), *(root + parent for parent in tree.parents)]
        self.rows.append(RowPlan(row, tokens, parents, [root + at for at in tree.anchors], root, *more, **named))
        return self


class RowOutput(NamedTuple):
    """What a step gave one row. The runner may write over its tensors in the next step.

    Attributes:
        logits: (tokens, vocabulary) The AR logits of the tree, from the root on.
        states: (tokens, width) The final hidden states of those tokens.
        mask_states: (blocks, block_size, width) Those of the masks, with blocks in the order of their anchors.
        is_finite: False if any slot of the row overflowed or is NaN. Attention may have spread that to the others.
        mask_logits: (blocks, block_size, vocabulary) The masks' logits, if they were asked for or came cheaply.
        likely: The likeliest tokens after each token of the tree, if they were asked for.
        argmax: The likeliest token after each token of the tree, if it came cheaply.
        picks: The token that the runner picked after each token of the tree, if it has followed the row's `params`.
        taps: (tokens, width) The model's `taps` side by side, for each token of the row's part, with the prompt's.
    """

    logits: Tensor
    states: Tensor
    mask_states: Tensor
    is_finite: bool
    mask_logits: Tensor | None = None
    likely: Sequence[Likely] = ()
    argmax: list[int] | None = None
    picks: list[int] | None = None
    taps: Tensor | None = None


def likeliest(logits: Tensor) -> Tensor:
    """`argmax` over the vocabulary. On a CPU, NumPy's is several times faster."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def likely_tokens(logits: Tensor, count: int) -> list[Likely]:
    """Returns the `count` likeliest tokens of each line of (lines, vocabulary) logits. For 0 it does no work."""
    if not count:
        return []
    logits, tokens = logits.topk(min(count, logits.shape[1]))
    lines = zip(tokens.tolist(), logits.float().softmax(-1).tolist(), strict=True)
    return [list(zip(*line, strict=True)) for line in lines]
