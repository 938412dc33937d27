"""The two halves of a step on the device. Neither reads a value back, so each can be captured whole."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...backbone.attention_masks import additive, for_each_window
from ...drafter.parts import ModelParts
from ...layout import Slots
from .cache import move_entries
from .frame import Frame
from .growth import grow
from .picks import pick, roughly_top

_LIKELY = 8


def forward(
    model: ModelParts, decode: Callable[..., Tensor], frame: Frame, whole: Tensor, keys: int, has_masks: bool
) -> Tensor:
    """Keeps the last step's paths and fills `frame.states`. Attention reads the first `keys` of slots and entries."""
    inputs, config = frame.inputs(), model.backbone.config
    move_entries(whole, *inputs.moves)
    embeds, is_mask = model.backbone.embeddings(inputs.ids.clamp(min=0)), inputs.ids < 0
    if has_masks:
        masks = model.drafter.mask_embeddings((-1 - inputs.ids).clamp(min=0))
        embeds = masks.to(embeds).where(is_mask[..., None], embeds)
    slots = Slots(inputs.viewpoint, inputs.reach, inputs.block, inputs.positions.gather(1, inputs.viewpoint))
    cached = torch.arange(keys - frame.slots, device=whole.device) < inputs.length
    sharing = config.num_attention_heads // whole.shape[2]

    def mask_for(window: int | None) -> Tensor:
        seen = torch.cat(slots.table(cached, window)[::-1], 2)
        return additive(seen.repeat(1, sharing, 1)[:, None], embeds.dtype)

    gate = is_mask.flatten().to(embeds) if has_masks else embeds.new_empty(0)
    line = embeds.flatten(0, 1)[None].clone(), inputs.positions.flatten()[None].clone()
    return frame.states.copy_(decode(*line, gate, for_each_window(config, mask_for), whole).view_as(frame.states))


def conclude(model: ModelParts, frame: Frame, rings: Tensor, ranked: int | None, grows: bool) -> list[Tensor]:
    """Picks after each slot, and grows the next guesses. Returns the fields of `Results`."""
    inputs, states = frame.inputs(), frame.states
    logits = model.backbone.head()(states)
    depth = inputs.positions - inputs.positions.gather(1, inputs.root)
    picks = pick(logits, inputs, depth, rings, ranked)
    values, likely = roughly_top(logits, _LIKELY)
    results = [
        states.sum((1, 2), dtype=torch.float32),
        logits.gather(2, picks[..., None])[..., 0],
        picks,
        likely,
        values,
    ]
    if grows:
        results += grow(model, inputs, states, logits, picks, depth, None if ranked is None else rings)
    return results


@dataclass(frozen=True)
class Results:
    """What comes to the host, for each row. It is all float32, which holds any token's id.

    Attributes:
        sums: The sum of its hidden states, which is finite only if each of them is.
        picked_logits: (slots,) The logit of each pick.
        picks: (slots,)
        likely: (slots, count) The likeliest tokens after each slot.
        likely_logits: Their logits.
        known: (1,) The used masks of its next block.
        grown: What `GrownBlock` takes.
    """

    sums: np.ndarray
    picked_logits: np.ndarray
    picks: np.ndarray
    likely: np.ndarray
    likely_logits: np.ndarray
    known: np.ndarray | None = None
    grown: np.ndarray | None = None
