"""Turns the arguments of a `generate` call into requests."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, GenerationConfig, LogitsProcessorList

from ..backbone.stock_cache import row_of_cache
from ..drafting.options import Options
from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..engine.spans import Span
from ..internals import CACHE, is_users_cache

_UNDERSTOOD = {CACHE, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer"}
# Stock processors and criteria that treat each row by itself and remember nothing.
_ROW_BY_ROW = {
    *(f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")),
    *(f"{name}LogitsProcessor" for name in ("RepetitionPenalty", "NoRepeatNGram", "NoBadWords", "SequenceBias")),
    *(f"{name}LogitsProcessor" for name in ("MinLength", "MinNewTokensLength", "ForcedBOSToken", "ForcedEOSToken")),
    *(f"{name}LogitsProcessor" for name in ("InfNanRemove", "SuppressTokens", "SuppressTokensAtBegin")),
    *("ExponentialDecayLengthPenalty", "LogitNormalization", "MaxLengthCriteria", "EosTokenCriteria"),
}


def obstacle_in(config: GenerationConfig, inputs: dict[str, Any], width: int, synced_gpus: bool) -> str | None:
    """Returns what in a call only stock decoding can honour, if anything. `width` is that of the prompts as given."""
    cache, mask, positions = inputs.get(CACHE), inputs.get("attention_mask"), inputs.get("position_ids")
    for name in sorted(name for name, value in inputs.items() if name not in _UNDERSTOOD and value is not None):
        return name
    if synced_gpus or not inputs["use_cache"]:
        return "synced_gpus" if synced_gpus else "use_cache=False"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"a cache of type {config.cache_implementation or type(cache).__name__}"
    if is_users_cache(cache) and any(type(layer) is not DynamicLayer for layer in cache.layers):
        return "a given cache with sliding layers"
    if not 0 < _whole_width(inputs, width) - int(cache.get_seq_length()) <= width:
        return "a given cache that does not end within the prompt"
    if mask is not None and ((mask.long().diff() < 0).any() or not mask[:, -1].all()):
        return "padding that is not on the left"
    if positions is not None:
        real = torch.ones_like(positions) if mask is None else mask.long()
        if positions.shape[-1] != real.shape[-1] or ((positions - real.cumsum(1) + 1) * real).any():
            return "position_ids of your own"
    return None


def _whole_width(inputs: dict[str, Any], width: int) -> int:
    """Returns the width of the padded texts. After a given cache, the prompts may hold just their new tokens."""
    covering = [inputs[name] for name in ("attention_mask", "position_ids") if inputs.get(name) is not None]
    return covering[0].shape[-1] if covering else width


def paddings_of(inputs: dict[str, Any], rows: int) -> list[int]:
    """Returns how many padding tokens each row starts with."""
    mask = inputs.get("attention_mask")
    return [0] * rows if mask is None else (mask == 0).sum(1).tolist()


def prompts_of(ids: Tensor, embeds: Tensor | None, inputs: dict[str, Any]) -> list[Prompt]:
    """Takes the padding off each row, and splits it into what the given cache holds and what has to be prefilled."""
    cache, given = inputs[CACHE], ids if embeds is None else embeds
    width, prompts = _whole_width(inputs, given.shape[1]), []
    for row, padding in enumerate(paddings_of(inputs, len(ids))):
        uncached = given[row, max(padding, int(cache.get_seq_length())) - width :]
        text = ids[row, padding - width :].tolist()
        kv = row_of_cache(cache, row, padding)
        if embeds is None:
            prompts.append(Prompt(text, uncached.tolist(), kv))
        else:
            span = Span(0, len(uncached), None, uncached.detach)
            prompts.append(Prompt(text, [0] * span.length, kv, spans=(span,)))
    return prompts


def make_requests(whole: Sampler, prompts: list[Prompt], options: Options, returns_kv: bool) -> list[Request]:
    """Returns a request for each row or, where something may look across the batch, one for all.

    `whole` is the sampler of the whole batch.
    """
    known = _ROW_BY_ROW | ({"StopStringCriteria"} if whole.pads else set())
    kinds = [type(part) for part in (*whole.processors, *whole.criteria)]
    are_apart = all(kind.__name__ in known and kind.__module__.startswith("transformers.") for kind in kinds)
    if len(prompts) == 1 or whole.streamer is not None or not are_apart:
        if len(prompts) > 1 and options.layout == "auto":
            # Rows that advance together gain only when all of them guess right.
            options = dataclasses.replace(options, layout="off", lookup=False)
        return [Request(prompts, whole, options, returns_kv)]
    generators = random_streams(len(prompts), whole.ids.device) if whole.samples else [None] * len(prompts)
    return [
        Request([prompt], _sampler_for(whole, row, generator), options, returns_kv, group=id(whole))
        for row, (prompt, generator) in enumerate(zip(prompts, generators, strict=True))
    ]


def random_streams(count: int, device: torch.device, seed: int | None = None) -> list[torch.Generator | None]:
    """Returns a stream for each row, which makes its text independent of how far the others have got.

    They come from `seed`, or else from PyTorch's global stream.
    """
    source = None if seed is None else torch.Generator().manual_seed(seed)
    seeds = torch.randint(1 << 62, (count,), generator=source).tolist()
    return [torch.Generator(device).manual_seed(number) for number in seeds]


def _sampler_for(whole: Sampler, row: int, generator: torch.Generator | None) -> Sampler:
    processors = LogitsProcessorList(map(copy.copy, whole.processors))
    for processor in processors:
        # The repetition penalty holds the length of each row's padding.
        if isinstance(paddings := getattr(processor, "prompt_ignore_length", None), Tensor):
            processor.prompt_ignore_length = paddings[row : row + 1]
    scores, logits = copy.copy(whole.scores), copy.copy(whole.logits)
    return dataclasses.replace(
        whole, ids=whole.ids[row : row + 1], processors=processors, generator=generator, scores=scores, logits=logits
    )
