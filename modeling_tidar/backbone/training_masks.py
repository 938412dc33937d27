"""The attention masks of training. For flex attention, nothing is built that grows with the square of the slots."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import PreTrainedConfig

from ..internals import attention_of
from ..layout import Layout, Slots, first_seen
from .attention_masks import attention_masks, for_each_window, map_masks

_TILE = 128  # Flex attention's kernels are tuned for it.
MOST_DENSE_SLOTS = 4096


def training_masks(config: PreTrainedConfig, layout: Layout, dtype: torch.dtype) -> Callable[[int, int], Any]:
    """Returns what gives the masks of the slots from `start` to `stop`, whose keys are all slots up to `stop`."""
    slots = layout.slots()
    if attention_of(config) == "flex_attention":
        return lambda start, stop: for_each_window(config, lambda window: _block_mask(slots, start, stop, window))
    if slots.reach.shape[1] > MOST_DENSE_SLOTS and slots.reach.is_cuda:
        warnings.warn(
            "Rows this long need a large attention mask, most of it empty. Load the model with "
            "attn_implementation='flex_attention', which builds none and skips the empty parts.",
            stacklevel=1,
        )
    dense = attention_masks(config, layout, dtype)
    return lambda start, stop: map_masks(lambda mask: mask[:, :, start:stop, :stop], dense)


def _span(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the least and the most of each tile of (rows, slots) values."""
    filled = torch.cat([values, values[:, -1:].expand(-1, -values.shape[1] % _TILE)], 1)
    return filled.unflatten(1, (-1, _TILE)).aminmax(dim=2)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many tiles of each line are true, and the columns with those first."""
    tiles = tiles[:, None].int()
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _block_mask(slots: Slots, start: int, stop: int, window: int | None) -> BlockMask:
    """Returns flex attention's mask. A tile is skipped or taken whole where its extreme slots settle who sees whom."""
    index = torch.arange(stop, device=slots.reach.device)[None]
    (view_low, view_high), (group_low, group_high), (depth_low, depth_high) = (
        (end[:, :, None] for end in _span(field[:, start:stop]))
        for field in (slots.viewpoint, slots.block, slots.depth)
    )
    (key_low, key_high), (reach_low, reach_high), (block_low, block_high), (key_depth_low, key_depth_high) = (
        (end[:, None] for end in _span(field[:, :stop])) for field in (index, slots.reach, slots.block, slots.depth)
    )
    some = (key_low <= view_high) & (view_low < reach_high)
    every = (key_high <= view_low) & (view_high < reach_low)
    if window is not None:
        some &= key_depth_high >= first_seen(depth_low, window)
        every &= key_depth_low >= first_seen(depth_high, window)
    some |= (group_high >= block_low.clamp(min=0)) & (
        block_high >= (0 if slots.full_context else group_low.clamp(min=0))
    )
    # A tile that sticks out past the end is left to the kernel's own checks.
    every[:, (stop - start) // _TILE :] = False
    every[:, :, stop // _TILE :] = False

    # The compiled kernel takes the tensors that the rule reads as inputs. As a number, `start` would be compiled in.
    rule = dataclasses.replace(slots, block=slots.block.contiguous())
    first = torch.full((), start, device=index.device)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=_TILE,
        mask_mod=lambda row, _, slot, key: rule.sees(row, slot + first, key, window),
        seq_lengths=(stop - start, stop),
    )
