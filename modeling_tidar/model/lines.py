"""Takes the previous-token head along the true text, in each of the ways in which generation starts it."""

import torch
from torch import Tensor

from .blocks import IGNORE, Targets
from .drafter import PreviousTokenHead

# A guess counts only if those before it were right. Each level of a line weighs this much beside the one before.
SURVIVAL = 0.7
# How often a line starts without a block. It starts at a fresh block's second mask half the time, and so on.
_WITHOUT_BLOCK = 0.25
# The share of the loss for the masks by themselves, from which generation shortlists tokens.
_UNCORRECTED = 0.1


def correct_slots(head: PreviousTokenHead, masks: Tensor, embeds: Tensor, targets: Targets) -> Tensor:
    """Passes `masks`, (rows, blocks, block_size, width), through the head, which is told the true previous tokens.

    Every fourth block stays as it is: generation shortlists guesses from the slots alone, so those have to learn too.
    """
    tokens = embeds[torch.arange(len(masks), device=masks.device)[:, None, None], targets.covered]
    slots = [masks[:, :, 0]]
    for slot in range(1, masks.shape[2]):
        slots.append(head(masks[:, :, slot], slots[-1], tokens[:, :, slot - 1]))
    stays = torch.arange(masks.shape[1], device=masks.device) % 4 == 3
    return torch.where(stays[:, None, None], masks, torch.stack(slots, dim=2))


def _share(weights: Tensor, share: float) -> Tensor:
    """Scales each row of `weights` to sum to `share`."""
    return weights * (share / weights.sum(1, keepdim=True).clamp(min=1e-9))


def follow_lines(
    head: PreviousTokenHead, tokens: Tensor, masks: Tensor, embeds: Tensor, targets: Targets
) -> tuple[Tensor, Targets]:
    """Returns the (rows, guesses, 1, width) states of a head that has a `reach`, and what they are to predict.

    A line starts at a root, from the AR state of the token before it. It goes through the masks that are left of a
    block, and then `reach` tokens further. Each mask of a block but the first starts one, and so does each label
    without any mask. `tokens` and `masks` are hidden states.
    """
    rows, blocks, block_size, width = masks.shape
    row = torch.arange(rows, device=masks.device)[:, None]
    labelled, following = targets.labels != IGNORE, targets.previous.argsort(1)
    labels = labelled.argsort(dim=1, descending=True, stable=True)[:, : max(1, int(labelled.sum(1).max()))]
    # Lines with more masks come first, so that those which go on at any level are the first ones.
    at = torch.cat([targets.covered[:, :, :-1].mT.flatten(1), labels], 1)
    is_real = targets.weights.any(2).float()
    shares = [_share(is_real, 0.5**used) for used in range(1, block_size)]
    weight = torch.cat([*shares, _share(labelled[row, labels].float(), _WITHOUT_BLOCK)], 1) * labelled[row, at]
    state = tokens[row, targets.previous[row, at]].detach()
    products = head.products(masks.dtype)
    states, covered, weights = [], [], []
    for level in range(block_size - 1 + head.reach):
        count = at.shape[1] if level < head.reach else blocks * (block_size - 1 + head.reach - level)
        left = masks[:, :, 1 + level :].transpose(1, 2).flatten(1, 2)
        left = torch.cat([left, left.new_zeros(rows, count - left.shape[1], width)], 1)
        state = head(left, state[:, :count], embeds[row, at[:, :count]].detach(), products)
        at = following[row, at[:, :count]]
        weight = weight[:, :count] * labelled[row, at]
        states.append(state)
        covered.append(at)
        weights.append(weight)
        weight = weight * SURVIVAL
    stays = slice(0, None, 4)
    states.append(masks[:, stays].flatten(1, 2))
    covered.append(targets.covered[:, stays].flatten(1))
    weights = [
        _share(torch.cat(weights, 1), 1 - _UNCORRECTED),
        _share(targets.weights[:, stays].flatten(1), _UNCORRECTED),
    ]
    weight = _share(torch.cat(weights, 1), 1) * labelled.sum(1, keepdim=True)
    lines = Targets(targets.labels, targets.previous, torch.cat(covered, 1)[..., None], weight[..., None])
    return torch.cat(states, 1)[:, :, None], lines
