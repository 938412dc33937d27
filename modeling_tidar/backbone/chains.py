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
    """The place in a chain after so many of its tokens."""

    chain: int
    offset: int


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
        self.masks = self._padded([slots for slots, _ in self.blocks], least=2) if self.blocks else None

    def _padded(self, lines: list[Sequence[int]], least: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the slots of `lines` as a rectangle, the places in it that are no padding, and their slots."""
        width = max(least, *map(len, lines))
        rectangle = [[*line, *[line[-1]] * (width - len(line))] for line in lines]
        real = [row * width + place for row, line in enumerate(lines) for place in range(len(line))]
        slots, places = (torch.tensor(values, device=self.device) for values in (rectangle, real))
        return slots, places, slots.flatten()[places]

    @classmethod
    def of_documents(cls, layout: Layout) -> Self:
        """For training, where the tokens of a document all reach to its end."""
        (_, blocks, size), length = layout.mask_positions.shape, layout.reach.shape[1]
        chains: list[Sequence[int]] = []
        starts: list[tuple[range, Point]] = []
        for row, (reach, anchors) in enumerate(zip(layout.reach.tolist(), layout.anchors.tolist(), strict=True)):
            first, points = row * (length + blocks * size), {-1: Point(0, 0)}
            for _, group in itertools.groupby(sorted(range(length), key=reach.__getitem__), reach.__getitem__):
                tokens = list(group)
                points |= {token: Point(len(chains), offset) for offset, token in enumerate(tokens, 1)}
                chains.append([first + token for token in tokens])
            for mask, anchor in zip(itertools.count(first + length, size), anchors):
                starts.append((range(mask, mask + size), points[anchor]))
        return cls(chains, starts, layout.reach.device)
