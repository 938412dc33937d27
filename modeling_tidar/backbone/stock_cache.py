"""Moves keys and values into and out of the caches that Transformers' models take.

Outside this module they are a flat list: the keys of the first layer, its values, the keys of the second, and so on.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache


class RecordingCache(DynamicCache):
    """Shows each layer its `past` keys and values, which it leaves as they are, and records the `fresh` ones."""

    def __init__(self, past: Sequence[Tensor]) -> None:
        super().__init__()
        self.past = past
        self.fresh: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.fresh += [key_states, value_states]
        if not self.past:
            return key_states, value_states
        keys, values = self.past[len(self.fresh) - 2 : len(self.fresh)]
        return torch.cat([keys, key_states], dim=-2), torch.cat([values, value_states], dim=-2)


def row_of_cache(cache: DynamicCache, row: int, padding: int) -> list[Tensor]:
    """Returns one row's keys and values after its `padding`, each (heads, length, width). Empty if it has none."""
    if cache.get_seq_length() <= padding:
        return []
    layers: list[Any] = cache.layers
    return [part[row, :, padding:] for layer in layers for part in (layer.keys, layer.values)]


def extend_cache(cache: DynamicCache, rows: list[list[Tensor]], paddings: list[int]) -> None:
    """Adds what `cache` lacks of the keys and values in `rows`, each after its padding. Short rows end in zeros."""
    held = cache.get_seq_length()
    length = max(padding + kv[0].shape[1] for kv, padding in zip(rows, paddings, strict=True))

    def new_part(index: int) -> Tensor:
        parts = [(kv[index], padding) for kv, padding in zip(rows, paddings, strict=True)]
        return torch.stack([pad(part, (0, 0, left - held, length - left - part.shape[1])) for part, left in parts])

    for layer in range(len(rows[0]) // 2):
        cache.update(new_part(2 * layer), new_part(2 * layer + 1), layer)
