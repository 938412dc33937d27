"""The forward of a step: a plan, filled up to a rectangle, goes through the model's own layers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..backbone.attention_masks import AttentionMasks
from ..backbone.chains import Chains
from ..backbone.output_head import OutputHead
from ..backbone.stock_cache import RecordingCache
from ..drafter.masked_decoder import MaskedDecoder
from ..drafter.parts import ModelParts
from ..layout import Layout


@dataclass(frozen=True)
class PaddedPlan:
    """A plan as tensors, with the same number of tokens and of blocks in each row.

    Attributes:
        ids: (rows, tokens)
        embeds: For each row, None or the embeddings of its first tokens.
        sizes: How many of each row's tokens are real. The spare ones after them repeat its first.
        layout: Who sees whom.
        is_causal: True if all rows are plain text with an empty cache, which needs no attention mask.
        stores: The stores of a `KVCache`, whose first places hold the rows.
        cached: (rows, entries) True where a row has a cache entry.
        wanted: The indices, among the slots of all rows, of those that get logits.
        chains: What recurrent layers are to read, if there are any.
    """

    ids: Tensor
    embeds: list[Tensor | None]
    sizes: list[int]
    layout: Layout
    is_causal: bool
    stores: list[Tensor]
    cached: Tensor
    wanted: Tensor
    chains: Chains | None = None


@dataclass(frozen=True)
class PaddedOutput:
    """What the forward of a `PaddedPlan` gives.

    Attributes:
        states: (wanted, width) The hidden states of the slots that were asked for.
        logits: (wanted, vocabulary) Their logits.
        sums: (rows,) The sum of all hidden states, which is finite only if each of them is.
        fresh: The keys and values of all slots, as `KVCache.add` takes them.
    """

    states: Tensor
    logits: Tensor
    sums: Tensor
    fresh: list[Tensor]


class Layers(Protocol):
    """The decoder and the output head, in the form that one runner uses."""

    output_head: OutputHead

    def decode(self, embeds: Tensor, seen: AttentionMasks | None, plan: PaddedPlan) -> tuple[Tensor, list[Tensor]]:
        """Returns the (rows, slots, width) hidden states for `embeds`, and the slots' keys and values."""


class StockLayers:
    """The backbone's own modules, with their hooks, adapters and offloading."""

    def __init__(self, model: ModelParts) -> None:
        self.decoder = MaskedDecoder(model)
        self.output_head = model.backbone.head()

    def decode(self, embeds: Tensor, seen: AttentionMasks | None, plan: PaddedPlan) -> tuple[Tensor, list[Tensor]]:
        rows, entries = plan.cached.shape
        past = [store[..., :rows, :, :entries, :] for store in plan.stores] if entries else []
        cache = RecordingCache(list(past[0]) if len(past) == 1 else past)
        output = self.decoder(embeds, plan.ids.shape[1], plan.layout.slot_positions, seen, cache, plan.ids, plan.chains)
        return output[0], cache.fresh


def run_plan(model: ModelParts, plan: PaddedPlan, layers: Layers) -> PaddedOutput:
    """Embeds the tokens, adds the masks, decodes, and computes logits. `TiDARForCausalLM.forward` calls this."""
    embeds = model.backbone.embed(plan.ids)
    for row, given in enumerate(plan.embeds):
        if given is not None:
            embeds[row, : len(given)], embeds[row, plan.sizes[row] :] = given, given[0]
    embeds = model.drafter.append_masks(embeds, plan.layout.anchors.shape[1])
    seen = None if plan.is_causal else model.backbone.attention_masks(plan.layout, embeds.dtype, plan.cached)
    hidden, fresh = layers.decode(embeds, seen, plan)
    states = hidden.flatten(0, 1).index_select(0, plan.wanted.to(hidden.device))
    return PaddedOutput(states, layers.output_head(states[None])[0], hidden.sum((1, 2), dtype=torch.float32), fresh)
