"""The order in which recurrent and convolutional layers are to read the slots of a forward.

Such a layer ignores the attention mask. So it gets each chain of tokens as a row of its own, and then each block as a
row that starts from the state at its anchor.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from ..layout import Layout

# What one layer remembers of one text: by kind and number, such as ("conv", 0).
State: TypeAlias = dict[tuple[str, int], Tensor]


class Point(NamedTuple):
    """The point in a chain after so many of its tokens."""

    chain: int
    offset: int


class Rectangle(NamedTuple):
    """Runs of slots of several lengths, as the rows of one batch.

    Attributes:
        slots: (runs, length) Each run repeats its last slot as padding.
        real: The indices in the flattened rectangle that are no padding.
        real_slots: The slots at those.
    """

    slots: Tensor
    real: Tensor
    real_slots: Tensor


@dataclass
class Chains:
    """Slots are counted through all rows.

    Attributes:
        tokens: The slots of each chain.
        blocks: The slots of each block, and the point that it starts from.
        device: The forward's.
        past: For each chain, the state before it, by the layer's name. Training has none.
        kept: The points whose states the caller may want.
        states: The layers leave those here, by their names.
    """

    tokens: list[Sequence[int]]
    blocks: list[tuple[range, Point]]
    device: torch.device
    past: list[dict[str, State]] | None = None
    kept: list[Point] = field(default_factory=list)
    states: dict[str, dict[Point, State]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # In training, chains of like length share a call. A batch has many of one token, since padding is such.
        groups = defaultdict(list)
        for chain, slots in enumerate(self.tokens):
            groups[len(slots).bit_length() if self.past is None else 0].append(chain)
        self.groups = [
            (members, self._padded([self.tokens[chain] for chain in members])) for members in groups.values()
        ]
        # A layer reads a lone token in place, which has no backward pass.
        self.masks = self._padded([slots for slots, _ in self.blocks], min_length=2) if self.blocks else None

    def _padded(self, runs: list[Sequence[int]], min_length: int = 1) -> Rectangle:
        length = max(min_length, *map(len, runs))
        padded = [[*run, *[run[-1]] * (length - len(run))] for run in runs]
        unpadded = [row * length + column for row, run in enumerate(runs) for column in range(len(run))]
        slots = torch.tensor(padded, device=self.device)
        real = torch.tensor(unpadded, device=self.device)
        return Rectangle(slots, real, slots.flatten()[real])

    @classmethod
    def of_documents(cls, layout: Layout) -> Self:
        """For training, where the tokens of a document all reach to its end."""
        _, num_blocks, block_size = layout.mask_positions.shape
        num_tokens = layout.subtree_end.shape[1]
        chains: list[Sequence[int]] = []
        blocks: list[tuple[range, Point]] = []
        for row, (ends, anchors) in enumerate(zip(layout.subtree_end.tolist(), layout.anchors.tolist(), strict=True)):
            first_slot = row * (num_tokens + num_blocks * block_size)
            point_after = {-1: Point(0, 0)}
            for _, document in itertools.groupby(sorted(range(num_tokens), key=ends.__getitem__), ends.__getitem__):
                tokens = list(document)
                point_after |= {token: Point(len(chains), offset) for offset, token in enumerate(tokens, 1)}
                chains.append([first_slot + token for token in tokens])
            for block, anchor in enumerate(anchors):
                first_mask = first_slot + num_tokens + block * block_size
                blocks.append((range(first_mask, first_mask + block_size), point_after[anchor]))
        return cls(chains, blocks, layout.subtree_end.device)
