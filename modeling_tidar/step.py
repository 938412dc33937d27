"""One forward over a tree for each row, with the cache behind it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .attention_masks import AttentionMasks, attention_masks, for_attention
from .cache import PathCache
from .compat import CACHE
from .layout import tree_layout
from .masked_decoder import MaskedDecoder
from .output_head import OutputHead
from .positions import drafting_limit
from .tree import Tree


@dataclass(frozen=True)
class StepOutput:
    """`hidden` and `logits` are (rows, slots, ...): a row's tree from index 0, and its blocks from `first_mask`."""

    hidden: Tensor
    logits: Tensor
    first_mask: int


class _Recorder(DynamicCache):
    """Shows each layer its cached keys and values, and records the fresh ones."""

    def __init__(self, stores: list[Tensor], entries: int) -> None:
        super().__init__()
        self.stores, self.entries = stores, entries
        self.fresh: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.fresh += [key_states, value_states]
        if not self.entries:
            return key_states, value_states
        stores = self.stores[len(self.fresh) - 2 : len(self.fresh)]
        keys, values = (store[: len(key_states), :, : self.entries] for store in stores)
        return torch.cat([keys, key_states], dim=-2), torch.cat([values, value_states], dim=-2)


class Step:
    """The forwards of one `generate` call, on the backbone's own layers."""

    def __init__(self, model: Any, rows: int) -> None:
        self.model = model
        self.embed = model.get_input_embeddings()
        self.head = OutputHead(model.backbone)
        self.correct = model.drafter.head
        self.device = model.device
        self.limit = drafting_limit(model.backbone.config)
        self.cache = PathCache(rows)
        self._decoder: MaskedDecoder | None = None
        self._fresh: list[Tensor] = []
        self._before_root = 0

    def __call__(self, trees: list[Tree], before_root: Sequence[int] = ()) -> StepOutput:
        """`before_root` are tokens of a prompt that are not in the cache yet. They get no logits."""
        return self.model(_step=lambda: self._forward(trees, list(before_root)))

    def keep(self, paths: list[list[int]]) -> None:
        """Adds the path walked in each of the last step's trees to the cache."""
        skip = self._before_root
        self.cache.add(self._fresh, ([*range(skip), *(skip + index for index in path)] for path in paths))

    def adopt(self, fresh: list[Tensor], paddings: list[int]) -> None:
        """Fills the cache from a stock one's keys and values, given layer by layer and padded on the left."""
        self.cache.add(fresh, (range(padding, fresh[0].shape[-2]) for padding in paddings))

    def _forward(self, trees: list[Tree], before_root: list[int]) -> StepOutput:
        block_size = self.model.config.block_size
        skip = self._before_root = len(before_root)
        blocks = max(len(tree.anchors) for tree in trees)
        slots, entries = self._shape(skip + max(len(tree.guesses) for tree in trees) + blocks * block_size)
        tokens = slots - blocks * block_size
        ids, rows = [], []
        for tree, start in zip(trees, self.cache.lengths, strict=True):
            # Rows are filled up with tokens that have no parent and no child, and with blocks that hang on nothing.
            spare = tokens - skip - len(tree.guesses)
            ids.append(before_root + [guess.token for guess in tree.guesses] + [0] * spare)
            parents = [*range(-1, skip - 1), *(skip + parent for parent in tree.parents), *[-1] * spare]
            anchors = [skip + anchor for anchor in tree.anchors] + [-1] * (blocks - len(tree.anchors))
            rows.append((parents, anchors, start))
        embeds = self.model.drafter.append_masks(self.embed(torch.tensor(ids, device=self.device)), blocks)
        layout = tree_layout(rows, block_size, self.limit, embeds.device)
        cached = self.cache.filled(entries, embeds.device)
        masks = attention_masks(self.model.backbone.config, layout, embeds.dtype, cached)
        hidden, self._fresh = self._decode(embeds, tokens, layout.slot_positions, masks, entries)
        return StepOutput(hidden[:, skip:], self.head(hidden[:, skip:]), tokens - skip)

    def _shape(self, slots: int) -> tuple[int, int]:
        """Returns the slots of each row and the cache entries that the forward is to have."""
        return slots, max(self.cache.lengths)

    def _decode(
        self, embeds: Tensor, tokens: int, positions: Tensor, masks: AttentionMasks, entries: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the hidden states of all slots, and their keys and values."""
        self._decoder = self._decoder or MaskedDecoder(self.model.backbone.base_model, self.model.drafter)
        recorder = _Recorder(self.cache.stores, entries)
        masks = for_attention(self.model.backbone.config, masks)
        inputs = {"attention_mask": masks, "position_ids": positions, "use_cache": True, CACHE: recorder}
        return self._decoder(embeds, tokens, **inputs)[0], recorder.fresh
