"""Who sees whom in a forward. Training and every way of drafting share this one rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


class Chunk(int):
    """As a window, it does not slide: positions are cut into chunks of this size, and a slot sees only its own."""


def first_seen(position: Tensor, window: int) -> Tensor:
    """Returns the first position that a slot sees from `position`."""
    return position - position % int(window) if isinstance(window, Chunk) else position - window + 1


@dataclass(frozen=True)
class Layout:
    """The slots of one forward: first the tokens, then the blocks of masks.

    Tokens form trees and are listed depth first, so the descendants of a token are the run of tokens that follows it.
    A document is a chain, whose tokens all reach to its end. Padding has no descendants.

    Attributes:
        positions: (rows, tokens) The position of each token.
        subtree_end: (rows, tokens) The index just past each token's last descendant.
        anchors: (rows, blocks) The index of the token that each block hangs on, or -1 for none.
        mask_positions: (rows, blocks, block_size) The position of each mask.
        full_context: Whether a block also sees the earlier blocks that share its anchor.
    """

    positions: Tensor
    subtree_end: Tensor
    anchors: Tensor
    mask_positions: Tensor
    full_context: bool = False

    @property
    def slot_positions(self) -> Tensor:
        """(rows, slots)"""
        return torch.cat([self.positions, self.mask_positions.flatten(1)], dim=1)

    def slots(self) -> "Slots":
        (rows, tokens), (_, blocks, block_size) = self.positions.shape, self.mask_positions.shape
        token = torch.arange(tokens, device=self.positions.device).expand(rows, -1)
        block = torch.arange(blocks * block_size, device=token.device) // block_size
        viewpoint = torch.cat([token, self.anchors[:, block]], dim=1)
        subtree_end = pad(self.subtree_end, (0, len(block)))
        block = pad(block, (tokens, 0), value=-1).expand(rows, -1)
        return Slots(viewpoint, subtree_end, block, self.positions.gather(1, viewpoint.clamp(min=0)), self.full_context)


@dataclass(frozen=True)
class Slots:
    """A layout slot by slot, in which tokens and masks may take any share. Each tensor is (rows, slots).

    Attributes:
        viewpoint: A token looks from its own index, and a mask from that of the token that its block hangs on.
        subtree_end: The index just past a token's last descendant. 0 for a mask.
        block: A number for each block, which rises along the row. -1 for a token.
        depth: The position of the viewpoint.
        full_context: As in `Layout`.
    """

    viewpoint: Tensor
    subtree_end: Tensor
    block: Tensor
    depth: Tensor
    full_context: bool = False

    def sees(self, row: Tensor, slot: Tensor, key: Tensor, window: int | None = None) -> Tensor:
        """The rule, for indices that broadcast: whether a `slot` attends to the slot `key`."""
        viewpoint, block, other = self.viewpoint[row, slot], self.block[row, slot], self.block[row, key]
        sees_token = (key <= viewpoint) & (viewpoint < self.subtree_end[row, key])
        if window is not None:
            sees_token = sees_token & (self.depth[row, key] >= first_seen(self.depth[row, slot], window))
        sees_mask = (block >= other) & (viewpoint == self.viewpoint[row, key]) if self.full_context else block == other
        return sees_token | (sees_mask & (other >= 0))

    def table(self, cached: Tensor | None = None, window: int | None = None, span_ends: Tensor | None = None) -> Tensor:
        """Returns (rows, slots, length + slots), true where a slot attends to a cached token or to another slot.

        `cached` is (rows, length), true where the KV cache is filled. Its token `i` stands at position `i`.
        `span_ends` is (rows, slots). A token also sees those after it and before that index, whatever the window.
        """
        (rows, slots), device = self.subtree_end.shape, self.subtree_end.device
        slot = torch.arange(slots, device=device)
        of_slots = self.sees(torch.arange(rows, device=device)[:, None, None], slot[:, None], slot, window)
        if span_ends is not None:
            of_slots = of_slots | ((slot[:, None] < slot) & (slot < span_ends[..., None]))
        of_cache = of_slots[..., :0] if cached is None else cached[:, None].expand(-1, slots, -1)
        if window is not None:
            cached_positions = torch.arange(of_cache.shape[2], device=device)
            of_cache = of_cache & (cached_positions >= first_seen(self.depth, window)[..., None])
        return torch.cat([of_cache, of_slots], dim=2)


def walk_tree(parents: list[int], start: int) -> tuple[list[int], list[int]]:
    """Returns the position and the `subtree_end` of each token of a tree that is listed depth first."""
    positions: list[int] = []
    for parent in parents:
        positions.append(start if parent < 0 else positions[parent] + 1)
    subtree_end = list(range(1, len(parents) + 1))
    for token in range(len(parents) - 1, 0, -1):
        if (parent := parents[token]) >= 0 and subtree_end[token] > subtree_end[parent]:
            subtree_end[parent] = subtree_end[token]
    return positions, subtree_end


def tree_layout(
    trees: Sequence[tuple[list[int], list[int], int]], block_size: int, limit: int, device: torch.device
) -> Layout:
    """Returns a layout with a row for each `(parents, anchors, start)`. The rows must be of one size.

    `parents` lists a tree depth first. A token whose parent is -1 stands at position `start`. Masks that would stand
    at `limit` or past it share the last position, as they do in training.
    """
    rows = []
    for parents, anchors, start in trees:
        positions, subtree_end = walk_tree(parents, start)
        firsts = [start if anchor < 0 else positions[anchor] + 1 for anchor in anchors]
        masks = [min(first + slot, limit - 1) for first in firsts for slot in range(block_size)]
        rows.append(positions + subtree_end + anchors + masks)
    tokens, blocks = len(trees[0][0]), len(trees[0][1])
    *fields, mask_positions = torch.tensor(rows, device=device).split([tokens, tokens, blocks, blocks * block_size], 1)
    return Layout(fields[0], fields[1], fields[2], mask_positions.view(len(trees), blocks, block_size))
