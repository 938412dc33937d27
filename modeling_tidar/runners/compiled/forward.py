"""One pass through the decoder. The host packs its inputs into one array, and the device reads nothing back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...backbone.attention_masks import attention_masks
from ...drafting.plan import Limits, RowPlan
from ...layout import Slots, walk_tree
from ...model.parts import ModelParts
from ..spans import put_spans, span_ends
from .attention import PassTensors
from .cache import TRASH_PAGE, ZERO_PAGE
from .decoder import Decode
from .passes import Segment, Shape

_FIELDS = 6


def pack(segments: Sequence[Segment], shape: Shape, limits: Limits) -> np.ndarray:
    """Returns the (rows, 6 * slots + keys) inputs of a pass.

    A row lists for its slots: the ids, with -1 less its index in the block for a mask; the positions; `viewpoint`,
    `subtree_end` and `block` as in `Slots`; and the pages to write. Then come the pages to read, with its slots' at
    the end.
    """
    packed, size = np.full((shape.rows, _FIELDS * shape.slots + shape.keys), ZERO_PAGE), limits.block_size
    fields, tables = packed[:, : -shape.keys].reshape(shape.rows, _FIELDS, -1), packed[:, -shape.keys :]
    slot = np.arange(shape.slots)
    fields[:] = np.broadcast_arrays(0, 0, slot, slot + 1, -1, TRASH_PAGE)  # Padding sees only itself.
    for (part, past, pages), row, table in zip(segments, fields, tables, strict=False):
        ids, positions, viewpoint, subtree_end, block, slot_pages = row
        tokens, slots = len(part.tokens), len(pages)
        ids[:tokens], slot_pages[:slots] = part.tokens, pages
        positions[:tokens], subtree_end[:tokens] = walk_tree(part.parents, len(past))
        if part.anchors:
            masks, (number, within) = slice(tokens, slots), np.divmod(slot[: slots - tokens], size)
            viewpoint[masks] = anchors = np.array(part.anchors)[number]
            starts = np.where(anchors < 0, len(past), positions[anchors] + 1)
            ids[masks], subtree_end[masks], block[masks] = -1 - within, 0, number
            positions[masks] = np.minimum(starts + within, limits.positions.drafting_limit - 1)
            ids[tokens] = part.tokens[0] if part.anchors[0] < 0 else ids[tokens]
        table[: len(past)], table[-shape.slots :][:slots] = past, pages
    return packed


def forward(
    model: ModelParts, decode: Decode, buffers: list[Tensor], parts: Sequence[RowPlan], slots: int, packed: Tensor
) -> Tensor:
    """Returns the (rows, slots, width) hidden states, then taps, for what `pack` gave. Writes the slots to the cache.

    Of `parts` it reads only their spans, and whether any has a block.
    """
    *fields, table = packed.split([slots] * _FIELDS + [packed.shape[1] - _FIELDS * slots], 1)
    ids, positions, viewpoint, subtree_end, block, slot_pages = fields
    embeds, is_mask = model.backbone.embed(ids.clamp(min=0)), block >= 0
    put_spans(parts, embeds)
    if has_masks := any(part.anchors for part in parts):
        masks = model.drafter.mask_embeddings((-1 - ids).clamp(min=0))
        embeds = masks.to(embeds).where(ids[..., None] < 0, embeds)
    layout, cached = (
        Slots(viewpoint, subtree_end, block, positions.gather(1, viewpoint.clamp(min=0))),
        table[:, :-slots] != ZERO_PAGE,
    )
    seen = attention_masks(model.backbone.config, layout, embeds.dtype, cached, span_ends(parts, positions))

    # The compiled code checks no strides, so each input is a tensor of its own.
    lines = (embeds.flatten(0, 1)[None], positions.flatten()[None], is_mask.flatten()[: None if has_masks else 0])
    line, positions, is_mask, slot_pages, table = (
        each.clone(memory_format=torch.contiguous_format) for each in (*lines, slot_pages.flatten(), table)
    )
    return decode(line, positions, seen, PassTensors(is_mask, slot_pages, table, buffers)).view(len(ids), slots, -1)
