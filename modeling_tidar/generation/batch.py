"""`generate_batch` on our engine: prompts of any lengths join as others finish."""

import copy
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import (
    ContinuousBatchingConfig,
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ..checks import check_number
from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..drafting.options import Options
from ..drafting.plan import Limits
from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..engine.stats import DraftStats
from ..internals import processors_for
from ..runners.interface import Runner
from .requests import random_streams

# The defaults of `max_requests_per_batch` and `max_batch_tokens`.
_MAX_ROWS = 64
MAX_PREFILL = 2048


@dataclass
class TiDARBatchOutput(GenerationOutput):
    draft_stats: DraftStats | None = None


def check_batch(prompts: list[list[int]], config: GenerationConfig, limits: Limits) -> None:
    """Refuses bad input before any work, and warns of settings that this call cannot honour."""
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str | Integral) or not all(isinstance(token, Integral) for token in prompt):
            raise ValueError(f"generate_batch takes a list of token ids for each prompt, got {prompt!r:.60}.")
        try:
            Prompt(prompt, list(prompt)).check(limits)
        except ValueError as error:
            raise ValueError(f"inputs[{index}]: {error}") from None
    for name in ("max_new_tokens", "num_return_sequences"):
        if getattr(config, name) is not None:
            check_number(name, getattr(config, name), 1, whole=True)
    ignored = [name for name in ("stop_strings", "max_time") if getattr(config, name)]
    for name in ignored + ["num_beams"] * ((config.num_beams or 1) > 1):
        warnings.warn(f"generate_batch ignores {name}, as it does for any model. Use generate.", stacklevel=3)
    if config.eos_token_id is None:
        warnings.warn("The generation config has no eos_token_id, so only its length ends an answer.", stacklevel=3)


def longest_text(model: ModelParts, prompt: list[int], config: GenerationConfig) -> int:
    """Returns the length at which a prompt and its answer end. Without `max_new_tokens`, the positions decide."""
    if config.max_new_tokens is None:
        return model.backbone.positions.limit + 1
    return len(prompt) + config.max_new_tokens


def sampler_for(
    model: ModelParts,
    prompt: list[int],
    config: GenerationConfig,
    generator: torch.Generator | None,
    first: Sequence[LogitsProcessor] = (),
    **more: Any,
) -> Sampler:
    """Returns a sampler for one prompt. The processors `first` precede the config's, and `more` goes to `Sampler`."""
    ids = torch.tensor([prompt], device=model.backbone.device)
    config = copy.copy(config)
    config.max_length = longest_text(model, prompt, config)
    if config.min_new_tokens is not None:
        config.min_length = len(prompt) + config.min_new_tokens
    criteria = StoppingCriteriaList([MaxLengthCriteria(config.max_length)])
    if config.eos_token_id is not None:
        criteria.append(EosTokenCriteria(config.eos_token_id))
    processors = LogitsProcessorList([*first, *processors_for(model.whole, config, ids)])
    return Sampler(ids, processors, criteria, bool(config.do_sample), generator, **more)


def _names(index: int, count: int) -> Iterator[str]:
    """Yields the names of one prompt's `count` answers, as Transformers has them."""
    yield from (f"req_{index}__child#{child}" for child in range(count - 1))
    yield f"req_{index}"


def run_batch(
    model: ModelParts,
    runner: Runner,
    costs: Costs | None,
    prompts: list[list[int]],
    config: GenerationConfig,
    options: Options,
    batching: ContinuousBatchingConfig,
    record_timestamps: bool,
    progress_bar: bool,
) -> dict[str, GenerationOutput]:
    """Answers all prompts, and returns the results by name, in the order of the prompts."""
    results = {
        name: TiDARBatchOutput(name, list(map(int, prompt)), timestamps=[] if record_timestamps else None)
        for index, prompt in enumerate(prompts)
        for name in _names(index, config.num_return_sequences or 1)
    }
    device = model.backbone.device
    streams = random_streams(len(results), device, batching.seed) if config.do_sample else [None] * len(results)
    max_prefill = min(filter(None, [batching.max_batch_tokens or MAX_PREFILL, config.prefill_chunk_size]))
    engine = Engine(runner, costs, batching.max_requests_per_batch or _MAX_ROWS, max_prefill)
    unfinished: dict[Request, TiDARBatchOutput] = {}
    # Prompts of like length are prefilled together, which wastes the least on padding. The longest start first.
    for result, stream in sorted(
        zip(results.values(), streams, strict=True), key=lambda pair: -len(pair[0].prompt_ids)
    ):
        prompt, logprobs = result.prompt_ids, list[float]() if batching.return_logprobs else None
        sampler = sampler_for(model, prompt, config, stream, logprobs=logprobs)
        engine.add(request := Request([Prompt(prompt, prompt)], sampler, options))
        unfinished[request] = result
    with tqdm(total=len(results), disable=not progress_bar, desc="Answering", unit="request") as bar:
        while unfinished:
            step_start = time.perf_counter()
            for request in engine.step():
                _record(unfinished[request], request, step_start)
                if request.is_done:
                    del unfinished[request]
                    bar.update()
    return dict(results)


def _record(result: TiDARBatchOutput, request: Request, step_start: float) -> None:
    """Brings a result up to date after a step that began at the time `step_start`."""
    now, answer = time.perf_counter(), request.sampler.ids[0, len(result.prompt_ids) :]
    if result.lifespan[0] < 0:
        result.lifespan = step_start, -1
    if result.timestamps is not None:
        result.timestamps += [now] * (len(answer) - len(result.timestamps))
    if request.is_done:
        result.generated_tokens, result.logprobs = answer.tolist(), request.sampler.logprobs or []
        result.lifespan, result.draft_stats = (result.lifespan[0], now), request.stats
        result.status = RequestStatus.FINISHED if request.error is None else RequestStatus.FAILED
        if request.error is not None:
            result.error = str(request.error)
            warnings.warn(f"{result.request_id} has failed: {result.error}", stacklevel=4)
