"""Who sees whom in a forward. Training and every way of drafting share this one rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The slots of one forward: first the tokens, then the blocks of masks.

    Tokens form trees and are listed depth first, so the descendants of a token are the run of tokens that follows it.
    A document is a chain, whose tokens all reach to its end. Padding has no descendants.

    Attributes:
        positions: (rows, tokens) The position of each token.
        reach: (rows, tokens) The index just past each token's last descendant.
        anchors: (rows, blocks) The index of the token that each block hangs on, or -1 for none.
        mask_positions: (rows, blocks, block_size) The position of each mask.
        full_context: Whether a block also sees the earlier blocks that share its anchor.
    """

    positions: Tensor
    reach: Tensor
    anchors: Tensor
    mask_positions: Tensor
    full_context: bool = False

    @property
    def slot_positions(self) -> Tensor:
        """(rows, slots)"""
        return torch.cat([self.positions, self.mask_positions.flatten(1)], dim=1)


def sees(layout: Layout, cached: Tensor | None = None, window: int | None = None) -> Tensor:
    """Returns (rows, slots, entries + slots), true where a slot attends to a cache entry or another slot.

    `cached` is (rows, entries), true where the cache is filled. Entry `i` stands at position `i`.
    """
    rows, tokens = layout.positions.shape
    _, blocks, block_size = layout.mask_positions.shape
    device = layout.positions.device
    token = torch.arange(tokens, device=device)
    block = torch.arange(blocks, device=device).repeat_interleave(block_size)
    anchor = layout.anchors[:, block]

    # A token looks from where it stands, and a mask from the token that its block hangs on.
    viewpoint = torch.cat([token.expand(rows, -1), anchor], dim=1)[:, :, None]
    is_ancestor_or_self = (token <= viewpoint) & (viewpoint < layout.reach[:, None, :])
    cached = torch.zeros(rows, 0, dtype=torch.bool, device=device) if cached is None else cached
    sees_text = torch.cat([cached[:, None].expand(-1, viewpoint.shape[1], -1), is_ancestor_or_self], dim=2)
    if window is not None:
        position = torch.cat([torch.arange(cached.shape[1], device=device).expand(rows, -1), layout.positions], dim=1)
        own_position = layout.positions.gather(1, viewpoint[:, :, 0].clamp(min=0))
        sees_text &= position[:, None, :] > own_position[:, :, None] - window

    sees_mask = (block[:, None] == block).expand(rows, -1, -1)
    if layout.full_context:
        sees_mask = (block[:, None] >= block) & (anchor[:, :, None] == anchor[:, None, :])
    no_token_sees_a_mask = (0, 0, tokens, 0)
    return torch.cat([sees_text, torch.nn.functional.pad(sees_mask, no_token_sees_a_mask)], dim=2)


def tree_layout(
    trees: Sequence[tuple[list[int], list[int], int]], block_size: int, limit: int, device: torch.device
) -> Layout:
    """Returns a layout with a row for each `(parents, anchors, start)`. The rows must be of one size.

    `parents` lists a tree depth first. A token whose parent is -1 stands at position `start`. Masks that would stand
    at `limit` or past it share the last position, as they do in training.
    """
    rows = []
    for parents, anchors, start in trees:
        positions: list[int] = []
        for parent in parents:
            positions.append(start if parent < 0 else positions[parent] + 1)
        reach = list(range(1, len(parents) + 1))
        for token, parent in reversed(list(enumerate(parents))):
            if parent >= 0:
                reach[parent] = max(reach[parent], reach[token])
        masks = [min(positions[anchor] + 1 + slot, limit - 1) for anchor in anchors for slot in range(block_size)]
        rows.append(positions + reach + anchors + masks)
    tokens, blocks = len(trees[0][0]), len(trees[0][1])
    *fields, mask_positions = torch.tensor(rows, device=device).split([tokens, tokens, blocks, blocks * block_size], 1)
    return Layout(fields[0], fields[1], fields[2], mask_positions.view(len(trees), blocks, block_size))
