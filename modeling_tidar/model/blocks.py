"""Hangs blocks on training rows, and says what each of their masks has to predict."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backbone.positions import Positions
from ..configuration_tidar import TiDARConfig
from ..layout import Layout

IGNORE = -100


@dataclass(frozen=True)
class Targets:
    """What a batch is scored on.

    Attributes:
        labels: (rows, tokens) The labels that count, and `IGNORE` elsewhere.
        previous: (rows, tokens) The index of the real token before each token: the one whose AR logits predict it.
        covered: (rows, blocks, block_size) The index of the token that each mask predicts.
        weights: (rows, blocks, block_size) How much each mask counts. A row's weights sum to its number of labels.
    """

    labels: Tensor
    previous: Tensor
    covered: Tensor
    weights: Tensor


def longest_row(config: TiDARConfig) -> int:
    """Returns the most tokens in a training row. Under `full_context` its masks take half of the positions."""
    return Positions.of(config.text_config).limit // (2 if config.training_mask == "full_context" else 1)


def _block_starts(config: TiDARConfig, depth: Tensor, labelled: Tensor, training: bool) -> Tensor:
    """Returns (rows, tokens), true at the first token of each block. `depth` counts from each document's start."""
    if training and config.num_anchors:
        draw = torch.rand(labelled.shape, device=depth.device).masked_fill(~labelled, -1)
        chosen = draw.topk(min(config.num_anchors, draw.shape[1])).indices
        return torch.zeros_like(labelled).scatter(1, chosen, True) & labelled
    shift: Tensor | int = 0
    if training and config.training_mask == "prefix" and not Positions.of(config.text_config).are_rotary:
        # Learned positions would otherwise teach blocks to draft on the grid alone.
        shift = torch.randint(config.block_size, (len(depth), 1), device=depth.device)
    return ((depth + shift) % config.block_size == 0) | (depth == 0)


def hang_blocks(
    config: TiDARConfig, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, training: bool
) -> tuple[Layout, Targets]:
    """Lays out a batch. A document starts wherever `position_ids` do not go up by one."""
    rows, width = labels.shape
    index = torch.arange(width, device=labels.device).expand(rows, -1)
    is_real = torch.ones_like(labels, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    positions = is_real.cumsum(1) - 1 if position_ids is None else position_ids.expand(rows, -1)
    positions = positions.masked_fill(~is_real, 0)
    full_context = config.training_mask == "full_context"
    limit = Positions.of(config.text_config).limit
    length = int(positions.max()) + 1
    if length > (room := longest_row(config)):
        raise ValueError(f"A row of {length} tokens is longer than the model's {room} positions.")

    # The work is done on rows whose real tokens are moved to the front. `order` leads back to the rows as given.
    order = is_real.argsort(dim=1, descending=True, stable=True)
    real, position = is_real.gather(1, order), positions.gather(1, order)
    opens = pad(position.diff() != 1, (1, 0), value=True) | ~real
    first = index.masked_fill(~opens, 0).cummax(1).values
    last = index.masked_fill(~opens.roll(-1, 1), width).flip(1).cummin(1).values.flip(1)
    label = labels.gather(1, order).masked_fill(opens, IGNORE)
    starts = _block_starts(config, index - first, label != IGNORE, training)

    slot = torch.arange(config.block_size, device=labels.device)
    covered = torch.minimum(index[..., None] + slot, last[..., None])
    counts = starts[..., None] & (index[..., None] + slot <= last[..., None])
    counts &= label.gather(1, covered.flatten(1)).view_as(covered) != IGNORE
    if not (training and config.num_anchors):
        block = starts.cumsum(1)
        counts &= block.gather(1, covered.flatten(1)).view_as(covered) == block[..., None]

    # One block stays even in a batch without labels, so that every weight gets a gradient.
    kept = counts.any(2)
    start = kept.argsort(dim=1, descending=True, stable=True)[:, : max(1, int(kept.sum(1).max()))]
    row = torch.arange(rows, device=labels.device)[:, None]
    weights = counts[row, start] * torch.tensor(config.slot_weights or 1.0, device=labels.device).float()
    weights = weights * ((label != IGNORE).sum(1) / weights.sum((1, 2)).clamp(min=1e-9))[:, None, None]

    previous = order.roll(1, 1)
    anchors = previous.masked_fill(opens, -1)[row, start]
    mask_positions = position[row, start][..., None] + slot
    if full_context:
        anchors = order.gather(1, last)[row, start]
        mask_positions = mask_positions + position.gather(1, last)[row, start][..., None] + 1
    back = order.argsort(1)
    reach = (order.gather(1, last) + 1).gather(1, back)
    layout = Layout(positions, reach, anchors, mask_positions.clamp(max=limit - 1), full_context)
    covered = order[row[..., None], covered[row, start]]
    return layout, Targets(label.gather(1, back), previous.gather(1, back), covered, weights)
