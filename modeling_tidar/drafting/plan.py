"""The data that passes between the planner and a runner: what it can take, what it is to run, and what came out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ..backbone.positions import Positions
from ..drafter.parts import ModelParts
from .block import Block
from .options import LAYOUTS, MAX_SLOTS
from .tree import Tree

DRAWS_AHEAD = 16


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
        reach: How many tokens the previous-token head guesses without a mask.
        is_untrained: Whether the drafter is known to be so. Then `auto` spends no slots on it.
        grain: Its products work on this many slots at once, so fewer cost nearly as much.
        is_recurrent: Whether rows have a state that cannot branch or go back. Their guesses must form a chain.
        shape: If it runs only a few shapes of step, rounds rows and the slots of each up to one.
        picks_on: If it can pick tokens itself, by a `SamplingParams`, the device where it does.
    """

    block_size: int
    vocabulary: int
    positions: Positions
    pads: bool
    layouts: tuple[str, ...] = LAYOUTS
    slots: int = MAX_SLOTS
    reach: int = 0
    is_untrained: bool = False
    grain: int = 1
    is_recurrent: bool = False
    shape: Callable[[int, int], tuple[int, int]] | None = None
    picks_on: torch.device | None = None

    @classmethod
    def of(cls, model: ModelParts, pads: bool, grain: int = 1) -> Self:
        backbone, drafter = model.backbone, model.drafter
        sizes = drafter.block_size, backbone.vocabulary, backbone.positions
        return cls(*sizes, pads, reach=drafter.reach, is_untrained=drafter.is_untrained, grain=grain)


class Draws(Protocol):
    """The random numbers of a row's next `DRAWS_AHEAD` tokens."""

    def fill(self, ring: Tensor) -> int:
        """Brings the (`DRAWS_AHEAD`, vocabulary) `ring` up to date, and returns the line of the next token."""


@dataclass(frozen=True)
class SamplingParams:
    """How to pick a token from logits alone. Without `draws` it is the likeliest. 0 for `top_k` keeps all."""

    draws: Draws | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass
class Plan:
    """The work of one forward, as flat lists over all of its rows.

    A row's tokens are a chain of prompt tokens, which may be empty, and then its tree. They are listed depth first.
    `parents`, `anchors` and `roots` hold indices among the row's own tokens.

    Attributes:
        rows: The runner's number for each row.
        tokens: The ids of the tokens. Row `i` has those from `token_starts[i]` to `token_starts[i + 1]`.
        parents: The parent of each token. That of a row's first token is -1: it follows the row's cache.
        anchors: The tokens that carry a block. Row `i` has those from `anchor_starts[i]` to `anchor_starts[i + 1]`.
        roots: Where each row's tree starts. The tokens before it get no logits.
        embeds: For each row, None or (count, width) embeddings that take the place of its first tokens' own.
        params: For each row, None or how a runner that picks is to pick.
    """

    rows: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    token_starts: list[int] = field(default_factory=lambda: [0])
    anchors: list[int] = field(default_factory=list)
    anchor_starts: list[int] = field(default_factory=lambda: [0])
    roots: list[int] = field(default_factory=list)
    embeds: list[Tensor | None] = field(default_factory=list)
    params: list[SamplingParams | None] = field(default_factory=list)

    def add(
        self,
        row: int,
        tree: Tree,
        before_root: Sequence[int] = (),
        embeds: Tensor | None = None,
        params: SamplingParams | None = None,
    ) -> "Plan":
        """Adds a row, whose `tree` follows the prompt tokens `before_root`. Returns the plan."""
        root = len(before_root)
        self.rows.append(row)
        self.tokens += [*before_root, *(guess.token for guess in tree.guesses)]
        self.parents += [*range(-1, root - 1), *(root + parent for parent in tree.parents)]
        self.token_starts.append(len(self.tokens))
        self.anchors += [root + anchor for anchor in tree.anchors]
        self.anchor_starts.append(len(self.anchors))
        self.roots.append(root)
        self.embeds.append(embeds)
        self.params.append(params)
        return self

    def part(self, index: int) -> tuple[list[int], list[int], list[int]]:
        """Returns the tokens, the parents and the anchors of the row at `index`."""
        tokens = slice(*self.token_starts[index : index + 2])
        return self.tokens[tokens], self.parents[tokens], self.anchors[slice(*self.anchor_starts[index : index + 2])]

    @property
    def drafts(self) -> bool:
        """Whether any row has a guess or a block."""
        return bool(self.anchors) or len(self.tokens) > sum(self.roots) + len(self.rows)


def likeliest(logits: Tensor) -> Tensor:
    """`argmax` over the vocabulary. On a CPU, NumPy's is several times faster."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


@dataclass
class RowOutput:
    """What a forward gave one row. A runner that has a quicker way overrides the methods.

    Attributes:
        token_logits: (tokens, vocabulary) The AR logits of the tree, from the root on.
        block: Returns the block at an index of the tree's anchors. For None it returns one without masks.
        state: Returns the hidden state of the token at an index of the tree, as the runner's blocks take it.
        is_finite: False if any slot of the row overflowed or is NaN. Attention may have spread that to the others.
        picks: If the runner has followed the row's params, the token that it picked after each token of the tree.
    """

    token_logits: Tensor
    block: Callable[[int | None], Block]
    state: Callable[[int], Any]
    is_finite: bool
    picks: list[int] | None = None

    def logits(self, token: int) -> Tensor:
        """Returns the AR logits after the token at this index of the tree."""
        return self.token_logits[token]

    def top_tokens(self) -> list[int]:
        """Returns the likeliest next token after each token of the tree."""
        return likeliest(self.token_logits).tolist()

    def likely_tokens(self, count: int) -> list[list[tuple[int, float]]]:
        """Returns the `count` likeliest next tokens after each token of the tree, with their shares among them."""
        logits, tokens = self.token_logits.topk(min(count, self.token_logits.shape[1]))
        lines = zip(tokens.tolist(), logits.float().softmax(-1).tolist(), strict=True)
        return [list(zip(*line, strict=True)) for line in lines]
