"""Takes the previous-token head along the true text, in each of the ways in which generation starts it."""

import torch
from torch import Tensor

from .blocks import IGNORE, Targets, true_first
from .drafter import PreviousTokenHead

# A guess counts only if those before it were right. Each level of a line weighs this much beside the one before.
SURVIVAL = 0.7
# How often a line starts without a block. It starts at a fresh block's second mask half the time, and so on.
_WITHOUT_BLOCK = 0.25
# The share of the loss for the masks by themselves, from which generation shortlists tokens.
_UNCORRECTED = 0.1
# One block in so many is scored without the head, for the same reason.
_UNCORRECTED_EVERY = 4


def correct_slots(head: PreviousTokenHead, masks: Tensor, embeds: Tensor, targets: Targets) -> Tensor:
    """Passes `masks`, (rows, blocks, block_size, width), through the head, which is told the true previous tokens.

    Every fourth block stays as it is: generation shortlists guesses from the masks alone, so those have to learn too.
    """
    rows, blocks, block_size, _ = masks.shape
    true_embeds = embeds[torch.arange(rows, device=masks.device)[:, None, None], targets.covered]
    states = [masks[:, :, 0]]
    for offset in range(1, block_size):
        states.append(head(masks[:, :, offset], states[-1], true_embeds[:, :, offset - 1]))
    skips_head = torch.arange(blocks, device=masks.device) % _UNCORRECTED_EVERY == _UNCORRECTED_EVERY - 1
    return torch.where(skips_head[:, None, None], masks, torch.stack(states, dim=2))


def _scaled_to(total: float, weights: Tensor) -> Tensor:
    """Scales each row of `weights` to sum to `total`."""
    return weights * (total / weights.sum(1, keepdim=True).clamp(min=1e-9))


def _line_starts(targets: Targets) -> tuple[Tensor, Tensor]:
    """Returns the index of the root of each line, and the line's weight. Both are (rows, lines).

    Each mask of a block but the first starts a line, and so does each label without any mask. Lines with more masks
    come first, so that those which go on at any level are the first ones.
    """
    is_labelled = targets.labels != IGNORE
    without_block = true_first(is_labelled)
    roots = torch.cat([targets.covered[:, :, :-1].mT.flatten(1), without_block], 1)
    is_real_block = targets.weights.any(2).float()
    shares = [_scaled_to(0.5**used, is_real_block) for used in range(1, targets.covered.shape[2])]
    shares.append(_scaled_to(_WITHOUT_BLOCK, is_labelled.gather(1, without_block).float()))
    return roots, torch.where(is_labelled.gather(1, roots), torch.cat(shares, 1), 0.0)


def follow_lines(
    head: PreviousTokenHead, tokens: Tensor, masks: Tensor, embeds: Tensor, targets: Targets
) -> tuple[Tensor, Targets]:
    """Returns the (rows, guesses, 1, width) states of a head that has a `reach`, and what they are to predict.

    A line starts at a root, from the AR state of the token before it. It goes through the masks that are left of a
    block, and then `reach` tokens further. `tokens` and `masks` are hidden states.
    """
    rows, blocks, block_size, width = masks.shape
    row = torch.arange(rows, device=masks.device)[:, None]
    is_labelled = targets.labels != IGNORE
    following = targets.previous.argsort(1)
    newest, weight = _line_starts(targets)
    state = tokens[row, targets.previous[row, newest]].detach()
    products = head.products(masks.dtype)
    states = []
    covered = []
    weights = []
    levels = block_size - 1 + head.reach
    for level in range(levels):
        num_lines = newest.shape[1] if level < head.reach else blocks * (levels - level)
        masks_left = masks[:, :, 1 + level :].transpose(1, 2).flatten(1, 2)
        masks_left = torch.cat([masks_left, masks.new_zeros(rows, num_lines - masks_left.shape[1], width)], 1)
        newest = newest[:, :num_lines]
        state = head(masks_left, state[:, :num_lines], embeds[row, newest].detach(), products)
        newest = following[row, newest]
        weight = torch.where(is_labelled[row, newest], weight[:, :num_lines], 0.0)
        states.append(state)
        covered.append(newest)
        weights.append(weight)
        weight = weight * SURVIVAL

    uncorrected = slice(0, None, _UNCORRECTED_EVERY)
    states.append(masks[:, uncorrected].flatten(1, 2))
    covered.append(targets.covered[:, uncorrected].flatten(1))
    of_lines = _scaled_to(1 - _UNCORRECTED, torch.cat(weights, 1))
    of_masks = _scaled_to(_UNCORRECTED, targets.weights[:, uncorrected].flatten(1))
    weight = _scaled_to(1, torch.cat([of_lines, of_masks], 1)) * is_labelled.sum(1, keepdim=True)
    line_targets = Targets(targets.labels, targets.previous, torch.cat(covered, 1)[..., None], weight[..., None])
    return torch.cat(states, 1)[:, :, None], line_targets
