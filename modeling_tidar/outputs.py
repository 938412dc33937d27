"""Puts what decoding produced into the forms that stock `generate` returns."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from .compat import CACHE
from .decoding import Decoding, DraftStats
from .picker import Picker


@dataclass
class TiDARGenerateOutput(GenerateDecoderOnlyOutput):
    draft_stats: DraftStats | None = None


def _side_by_side(pickers: list[Picker], name: str) -> tuple[Tensor, ...] | None:
    """Returns the pickers' `scores` or `logits` for each token, with zeros in the rows that had finished."""
    by_token = list(itertools.zip_longest(*(getattr(picker, name) for picker in pickers)))
    if not by_token:
        return None
    blank = torch.zeros_like(by_token[0][0])
    return tuple(torch.cat([blank if part is None else part for part in parts]) for parts in by_token)


def result_of(pickers: list[Picker], cache: DynamicCache, stats: DraftStats) -> Tensor | TiDARGenerateOutput:
    config, length = pickers[0].config, max(picker.ids.shape[1] for picker in pickers)
    filler = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    sequences = torch.cat([pad(picker.ids, (0, length - picker.ids.shape[1]), value=filler) for picker in pickers])
    if not config.return_dict_in_generate:
        return sequences
    fields: dict[str, Any] = {"sequences": sequences, CACHE: cache, "draft_stats": stats}
    fields |= {name: _side_by_side(pickers, name) for name in ("scores", "logits")}
    return TiDARGenerateOutput(**fields)


def hand_back(cache: DynamicCache, decoding: Decoding) -> None:
    """Extends a stock cache to all tokens but the last, as stock `generate` leaves it."""
    rows = [(decoding.entries[row], padding) for row, padding in enumerate(decoding.paddings)]
    held, length = cache.get_seq_length(), max(padding + entries[0].shape[1] for entries, padding in rows)
    for layer in range(len(rows[0][0]) // 2):
        keys, values = (
            torch.stack([pad(own[i], (0, 0, left - held, length - left - own[i].shape[1])) for own, left in rows])
            for i in (2 * layer, 2 * layer + 1)
        )
        cache.update(keys, values, layer)


def with_stats(output: Any, prompts: Tensor) -> Any:
    """Adds the statistics of one token a forward to the result of stock decoding."""
    if isinstance(output, Tensor):
        return output
    rows, forwards = len(prompts), output.sequences.shape[1] - prompts.shape[1]
    stats = DraftStats(rows * forwards, forwards, [rows * forwards], [["model"] * forwards for _ in range(rows)])
    return TiDARGenerateOutput(**output, draft_stats=stats)
