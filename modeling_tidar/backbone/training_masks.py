"""The attention masks of training. For flex attention, nothing is built that grows with the square of the slots."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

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
    if slots.subtree_end.shape[1] > MOST_DENSE_SLOTS and slots.subtree_end.is_cuda:
        warnings.warn(
            "Rows this long need a large attention mask, most of it empty. Load the model with "
            "attn_implementation='flex_attention', which builds none and skips the empty parts.",
            stacklevel=1,
        )
    dense = attention_masks(config, layout, dtype)
    return lambda start, stop: map_masks(lambda mask: mask[:, :, start:stop, :stop], dense)


class _Span(NamedTuple):
    """The least and the most of some value in each tile."""

    low: Tensor
    high: Tensor


def _span(values: Tensor, new_axis: int) -> _Span:
    """Takes (rows, slots) values. The `new_axis` lets the tiles of queries and those of keys broadcast."""
    filled = torch.cat([values, values[:, -1:].expand(-1, -values.shape[1] % _TILE)], 1)
    low, high = filled.unflatten(1, (-1, _TILE)).aminmax(dim=2)
    return _Span(low.unsqueeze(new_axis), high.unsqueeze(new_axis))


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many tiles of each line are true, and the columns with those first."""
    tiles = tiles[:, None].int()
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _block_mask(slots: Slots, start: int, stop: int, window: int | None) -> BlockMask:
    """Returns flex attention's mask. A tile is skipped or taken whole where its extreme slots settle who sees whom."""
    index = torch.arange(stop, device=slots.subtree_end.device)[None]
    viewpoint, block, depth = (_span(field[:, start:stop], 2) for field in (slots.viewpoint, slots.block, slots.depth))
    key, key_reach, key_block, key_depth = (
        _span(field[:, :stop], 1) for field in (index, slots.subtree_end, slots.block, slots.depth)
    )
    some = (key.low <= viewpoint.high) & (viewpoint.low < key_reach.high)
    every = (key.high <= viewpoint.low) & (viewpoint.high < key_reach.low)
    if window is not None:
        some &= key_depth.high >= first_seen(depth.low, window)
        every &= key_depth.low >= first_seen(depth.high, window)
    first_block_seen = 0 if slots.full_context else block.low.clamp(min=0)
    some |= (block.high >= key_block.low.clamp(min=0)) & (key_block.high >= first_block_seen)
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
