"""Puts what requests have written into the forms that stock `generate` returns, with `draft_stats`."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from ..draft_models.base import DraftModel
from ..engine.sampler import Sampler
from ..engine.stats import DraftStats
from ..internals import CACHE


@dataclass
class TiDARGenerateOutput(GenerateDecoderOnlyOutput):
    draft_stats: DraftStats | None = None


@dataclass
class TiDARBeamOutput(GenerateBeamDecoderOnlyOutput):
    draft_stats: DraftStats | None = None


def sequences_of(samplers: list[Sampler]) -> Tensor:
    """Returns the (rows, length) texts of all samplers, padded on the right."""
    texts, filler = [sampler.ids.to(sampler.device) for sampler in samplers], samplers[0].pad_token or 0
    length = max(ids.shape[1] for ids in texts)
    return torch.cat([pad(ids, (0, length - ids.shape[1]), value=filler) for ids in texts])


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


@dataclass
class GenerateCall:
    """What is known of a call to `generate` while it runs."""

    assistant: DraftModel | None = None  # Its `assistant_model`, if that can guess in our engine.
    reason: str | None = None  # Why it was left to stock decoding, if it was.
    prompt_length: int = 0  # The width of the prompts' ids, with which the output's sequences start.
    forwards: int = 0  # How many stock decoding has run.
    images: dict[str, Any] = field(default_factory=dict)  # Its images and the types of its tokens, if it has images.
    has_streamed_prompt: bool = False

    def with_stats(self, output: Any) -> Any:
        """Adds `draft_stats` to an output of stock decoding. Any other result is returned as it is."""
        kinds: Any = {GenerateDecoderOnlyOutput: TiDARGenerateOutput, GenerateBeamDecoderOnlyOutput: TiDARBeamOutput}
        if type(output) not in kinds:
            return output
        rows, tokens = len(output.sequences), output.sequences.shape[1] - self.prompt_length
        histogram, sources = [rows * min(tokens, self.forwards)], [["model"] * tokens for _ in range(rows)]
        stats = DraftStats(rows * tokens, self.forwards, histogram, sources, "stock", self.reason)
        return kinds[type(output)](**output, draft_stats=stats)
