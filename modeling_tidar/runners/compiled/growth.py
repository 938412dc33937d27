"""Grows the masks' next guesses on the device, before the host has seen the step.

The device walks each tree as the host is going to. From the block that the host will take, it follows the likeliest
lines of guesses through the previous-token head. The host's guesser then finds its offers among those.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backbone.output_head import OutputHead
from ...drafter.parts import ModelParts
from ...drafting.block import Block, Noise
from ...drafting.plan import DRAWS_AHEAD
from .frame import Inputs
from .picks import noise_lines, roughly_top

_SHORTLIST = 256


class _Ending(NamedTuple):
    """Where the walks have ended.

    Attributes:
        slot: (rows, 1) The last of the path.
        written: (rows, 1) The tokens that the step writes.
        masks: (rows, block_size) The slots of the nearest block.
        known: (rows, 1) How many of its masks are used up. All, if the path has no block.
        before: (rows, block_size + 1) The token before each mask, as far as it is known.
    """

    slot: Tensor
    written: Tensor
    masks: Tensor
    known: Tensor
    before: Tensor


def _walk(inputs: Inputs, picks: Tensor, depth: Tensor, size: int) -> _Ending:
    slot = torch.arange(picks.shape[1], device=picks.device)
    is_wrong = (inputs.parent >= 0) & (inputs.ids != picks.gather(1, inputs.parent.clamp(min=0)))
    is_below_wrong = (is_wrong[:, None] & (slot <= slot[:, None]) & (slot[:, None] < inputs.reach[:, None])).any(2)
    on_path = ~is_below_wrong & (inputs.parent > -2) & (slot >= inputs.root)
    end = (slot * on_path).amax(1, keepdim=True)
    has_block = on_path & (inputs.first_mask >= 0)
    anchor = (slot * has_block).amax(1, keepdim=True)
    written, within = depth.gather(1, end) + 1, torch.arange(size + 1, device=picks.device)
    known = (written - depth.gather(1, anchor)).clamp(max=size).where(has_block.any(1, keepdim=True), size)
    by_depth = picks.new_zeros(len(picks), len(slot) + 1).scatter_(1, depth.where(on_path, len(slot)), picks)
    before = by_depth.gather(1, (written - known - 1 + within).clamp(0, len(slot)))
    masks = (inputs.first_mask.gather(1, anchor) + within[:size]).clamp(0, len(slot) - 1)
    return _Ending(end, written, masks, known, before)


def _at(values: Tensor, slots: Tensor) -> Tensor:
    return values.gather(1, slots[..., None].expand(-1, -1, values.shape[2]))


def _shortlist(mask_logits: Tensor, after_root: Tensor | None, known: Tensor) -> Tensor:
    """Returns (rows, count) tokens that a mask which is left finds likely, or the head right after the root."""
    is_used = torch.arange(mask_logits.shape[1], device=known.device) < known
    scores = (mask_logits - mask_logits.amax(2, keepdim=True)).masked_fill(is_used[..., None], -torch.inf)
    if after_root is not None:
        scores = torch.cat([scores, after_root - after_root.amax(2, keepdim=True)], 1)
    return roughly_top(scores.amax(1), _SHORTLIST)[1]


def grow(
    model: ModelParts,
    inputs: Inputs,
    states: Tensor,
    logits: Tensor,
    picks: Tensor,
    depth: Tensor,
    rings: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns what `GrownBlock` takes, for each row. `rings` is None if no row samples."""
    drafter, embed, output_head = model.drafter, model.backbone.embeddings, model.backbone.head()
    head, size, levels = drafter.head, drafter.block_size, drafter.block_size + drafter.reach
    ending, rows = _walk(inputs, picks, depth, size), len(picks)
    masks, mask_logits, known = _at(states, ending.masks), _at(logits, ending.masks), ending.known
    masks = torch.cat([masks, masks.new_zeros(rows, drafter.reach, masks.shape[2])], 1)
    start, after_root = _at(states, ending.slot), None
    if head is not None and head.reach:
        after_root = output_head(head(_at(masks, known), start, embed(picks.gather(1, ending.slot))))
    ids = _shortlist(mask_logits, after_root, known)
    bonus = _bonus(inputs, ending, ids, rings, levels)
    # The host's time grows with the offers, and many rows get small trees.
    offers = min(8 if rows <= 4 else 4, ids.shape[1])
    if head is None:
        chances, top = (mask_logits.gather(2, ids[:, None].expand(-1, size, -1)) + bonus).softmax(2).topk(offers)
        no_line = torch.zeros_like(top[..., :2])
        return known, torch.cat([no_line, ids.gather(1, top.flatten(1)).view_as(top), chances], 2)[:, :, None]

    width, listed = 2 * offers, _listed_head(output_head, ids)
    alone = torch.zeros(width, device=ids.device).masked_fill(torch.arange(width, device=ids.device) > 0, -torch.inf)
    lines, scores = masks[:, :1].expand(-1, width, -1), alone
    tokens = parents = ids.new_zeros(rows, width)
    grown = [torch.zeros(rows, width, 2 + 2 * offers, device=ids.device)]
    for mask in range(1, levels):
        if mask <= size:  # Until a row's known tokens end, all of its lines follow those.
            tokens, scores = tokens.where(known < mask, ending.before[:, mask, None]), scores.where(known < mask, alone)
            lines = lines.where(known[..., None] != mask, start) if head.reach else lines
        lines = head(masks[:, mask, None].expand_as(lines), lines, embed(tokens))
        chances, top = (listed(lines) + bonus[:, mask, None]).softmax(2).topk(offers)
        offered = ids.gather(1, top.flatten(1))
        grown.append(torch.cat([parents[..., None], tokens[..., None], offered.view_as(top), chances], 2))
        scores, best = (scores[..., None] + chances.log()).flatten(1).topk(width)
        tokens, parents = offered.gather(1, best), best // offers
        lines = _at(lines, parents)
    return known, torch.stack(grown, 1)


def _listed_head(head: OutputHead, ids: Tensor) -> OutputHead:
    """Returns the head for each row's own `ids`."""
    weight, bias = head.layer.weight[ids].mT, None if head.layer.bias is None else head.layer.bias[ids][:, None]
    return head.with_product(lambda lines: lines @ weight if bias is None else lines @ weight + bias)


def _bonus(inputs: Inputs, ending: _Ending, ids: Tensor, rings: Tensor | None, levels: int) -> Tensor:
    """Returns (rows, levels, ids): how much the numbers that will pick each mask's token favour each of `ids`."""
    if rings is None:
        return torch.zeros(1, levels, 1, device=ids.device)
    ahead = ending.written + torch.arange(levels, device=ids.device) - ending.known
    noise = rings.flatten(0, 1)[noise_lines(inputs, ahead)[..., None], ids[:, None]]
    return (-inputs.temperature[..., None] * noise.log()).where(
        ((inputs.ring >= 0) & (ahead < DRAWS_AHEAD))[..., None], 0
    )


class GrownBlock(Block):
    """One row's part of what `grow` gave. It has no offer for a line that the device did not follow.

    Args:
        grown: (masks, lines, 2 + 2 * offers) For each line that leads to a mask: the line before it, its last token,
            and the likeliest tokens of that mask, with their probabilities. Without a head, one line serves all.
        first: The first mask that is left.
        known: How many tokens the caller knew of the block when this was made.
    """

    def __init__(self, grown: np.ndarray, first: int, known: int) -> None:
        self._grown, self._first, self._known = grown, first, known
        self._mask = first
        self._lines: list[int | None] = []

    def logits(self) -> Tensor:
        raise NotImplementedError("The logits of masks stay on the device, unless the host picks the tokens.")

    def start_from(self, state: Any) -> None:
        """The device has started from it."""

    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        if known:
            self._mask, self._lines = self._first, [0]
            for token in known[self._known :]:  # A block serves on while later paths pass no other.
                self._extend([0], [token])
        else:
            self._extend(parents, tokens)
        if self._mask >= len(self._grown):
            return [{}] * len(tokens)
        offers = self._grown[self._mask, :, 2:].reshape(self._grown.shape[1], 2, -1)
        ids, values = offers[:, 0, :width].astype(np.int64).tolist(), offers[:, 1, :width].tolist()
        return [{} if line is None else dict(zip(ids[line], values[line], strict=True)) for line in self._lines]

    def _extend(self, parents: list[int], tokens: list[int]) -> None:
        self._mask += 1
        if self._mask >= len(self._grown) or self._grown.shape[1] == 1:
            self._lines = [0] * len(tokens)
        else:
            followed = {
                (before, token): line for line, (before, token) in enumerate(self._grown[self._mask, :, :2].tolist())
            }
            self._lines = [followed.get((self._lines[at], token)) for at, token in zip(parents, tokens, strict=True)]
