"""Puts what requests have written into the forms that stock `generate` returns."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from ..engine.sampler import Sampler
from ..engine.stats import DraftStats
from ..internals import CACHE


@dataclass
class TiDARGenerateOutput(GenerateDecoderOnlyOutput):
    draft_stats: DraftStats | None = None


def sequences_of(samplers: list[Sampler]) -> Tensor:
    """Returns the (rows, length) texts of all samplers, padded on the right."""
    length, filler = max(sampler.ids.shape[1] for sampler in samplers), samplers[0].pad_token or 0
    return torch.cat([pad(own.ids.to(own.device), (0, length - own.ids.shape[1]), value=filler) for own in samplers])


def _side_by_side(records: list[list[Tensor] | None]) -> tuple[Tensor, ...] | None:
    """Joins the samplers' scores or logits for each token, with zeros in the rows that had finished."""
    by_token = list(itertools.zip_longest(*(record or () for record in records)))
    if not by_token:
        return None
    blank = torch.zeros_like(by_token[0][0])
    return tuple(torch.cat([blank if part is None else part for part in parts]) for parts in by_token)


def output_of(samplers: list[Sampler], cache: DynamicCache | None, stats: DraftStats) -> TiDARGenerateOutput:
    fields: dict[str, Any] = {"sequences": sequences_of(samplers), CACHE: cache, "draft_stats": stats}
    fields["scores"] = _side_by_side([sampler.scores for sampler in samplers])
    fields["logits"] = _side_by_side([sampler.logits for sampler in samplers])
    return TiDARGenerateOutput(**fields)


def with_stats(output: Tensor | GenerateDecoderOnlyOutput, prompts: Tensor) -> Tensor | TiDARGenerateOutput:
    """Adds the statistics of one token a forward to the result of stock decoding."""
    if isinstance(output, Tensor):
        return output
    rows, forwards = len(prompts), output.sequences.shape[1] - prompts.shape[1]
    stats = DraftStats(rows * forwards, forwards, [rows * forwards], [["model"] * forwards for _ in range(rows)])
    return TiDARGenerateOutput(**output, draft_stats=stats)
