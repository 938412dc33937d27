"""`generate_batch` on our engine: prompts of any lengths join as others finish."""

import copy
import dataclasses
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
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

from ..checks import check_no_audio_or_video, check_number
from ..drafting.options import Options
from ..drafting.plan import Limits
from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.row import Prompt
from ..engine.sampler import Sampler
from ..engine.scheduler import Policy
from ..engine.stats import DraftStats
from ..internals import processors_for
from ..model.parts import ModelParts
from ..runners.eval_mode import in_eval_mode
from ..vision.inputs import image_inputs_in
from .attachments import attachment_of
from .images import placeholder_of
from .mixin import RESCALED, TiDARGenerationMixin
from .options import read_options
from .prefixes.options import ReuseOptions
from .requests import random_streams

# The defaults of `max_requests_per_batch` and `max_batch_tokens`.
_MAX_ROWS = 64
MAX_PREFILL = 2048
_NO_IMAGES = "generate_batch takes no images, and no prompt with their placeholders. Give generate a padded batch."


@dataclass
class TiDARBatchOutput(GenerationOutput):
    draft_stats: DraftStats | None = None


def _check_batch(prompts: list[list[int]], config: GenerationConfig, limits: Limits) -> None:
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


def _new_results(prompts: list[list[int]], count: int, has_timestamps: bool) -> list[TiDARBatchOutput]:
    """Returns `count` empty results for each prompt, named as Transformers names them."""
    endings = [*(f"__child#{child}" for child in range(count - 1)), ""]
    return [
        TiDARBatchOutput(f"req_{index}{ending}", list(map(int, prompt)), timestamps=[] if has_timestamps else None)
        for index, prompt in enumerate(prompts)
        for ending in endings
    ]


def _requests_for(
    model: ModelParts,
    results: list[TiDARBatchOutput],
    config: GenerationConfig,
    options: Options,
    batching: ContinuousBatchingConfig,
    reuse: ReuseOptions,
) -> dict[Request, TiDARBatchOutput]:
    """Returns a request for each result, longest prompt first: those of like length waste the least on padding."""
    count, requests = len(results), {}
    streams = random_streams(count, model.backbone.device, batching.seed) if config.do_sample else [None] * count
    for result, stream in zip(results, streams, strict=True):
        prompt, logprobs = result.prompt_ids, list[float]() if batching.return_logprobs else None
        sampler = sampler_for(model, prompt, config, stream, logprobs=logprobs)
        requests[Request([reuse.with_privacy(Prompt(prompt, prompt))], sampler, options, group=id(results))] = result
    return dict(sorted(requests.items(), key=lambda pair: -len(pair[1].prompt_ids)))


def _finish(engine: Engine, unfinished: dict[Request, TiDARBatchOutput], shows_progress: bool) -> None:
    """Runs the requests and fills in their results. Each is let go as it ends."""
    for request in unfinished:
        engine.add(request)
    with tqdm(total=len(unfinished), disable=not shows_progress, desc="Answering", unit="request") as bar:
        while unfinished:
            step_start = time.perf_counter()
            for request in engine.step():
                _record(unfinished[request], request, step_start)
                if request.is_done:
                    del unfinished[request]
                    bar.update()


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


class BatchGenerationMixin(TiDARGenerationMixin):
    """Adds `generate_batch` with drafting."""

    @torch.no_grad()
    def generate_batch(
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: Any,
    ) -> dict[str, GenerationOutput]:
        """Transformers' call for many prompts of any lengths, with drafting. Each result also has `draft_stats`.

        `kwargs` may hold `max_new_tokens` and TiDAR's options. There is no manager to keep or to warm up.
        """
        self.runtime.suggest_drafter()
        check_no_audio_or_video(kwargs)
        if image_inputs_in(kwargs):
            raise ValueError(_NO_IMAGES)
        if not len(inputs):
            return {}
        config = copy.deepcopy(generation_config or self.generation_config)
        vars(config).update(self._option_values(kwargs, config))
        if kwargs.get("max_new_tokens") is not None:
            config.max_new_tokens = kwargs["max_new_tokens"]
        batching = continuous_batching_config or config.continuous_batching_config or ContinuousBatchingConfig()
        model = self.parts
        options, runner_name = read_options(config, model.drafter.block_size)
        reuse = self._reuse_options(config)
        if not batching.allow_block_sharing:
            reuse = dataclasses.replace(reuse, is_on=False)
        prompts = [prompt.tolist() if isinstance(prompt, Tensor) else prompt for prompt in inputs]
        _check_batch(prompts, config, Limits.of(model, pads=False))
        if self.tower and any(placeholder_of(self) in prompt for prompt in prompts):
            raise ValueError(_NO_IMAGES)
        attachment, longest = attachment_of(model), longest_text(model, max(prompts, key=len), config)
        if obstacle := RESCALED if model.backbone.positions.rescales_at(longest) else attachment:
            self._decline(options, runner_name, obstacle, is_hidden=obstacle == attachment)
            arguments = continuous_batching_config, record_timestamps, progress_bar, persistent_manager, warmup
            return super().generate_batch(prompts, config, *arguments, **kwargs)  # type: ignore[misc]
        max_rows = batching.max_requests_per_batch or _MAX_ROWS
        max_prefill = min(filter(None, [batching.max_batch_tokens or MAX_PREFILL, config.prefill_chunk_size]))
        with in_eval_mode(model.whole):  # Transformers' own call switches dropout off too.
            engine = self.runtime.engine(options, runner_name, Policy(max_rows, max_prefill), reuse.settings)
            results = _new_results(prompts, config.num_return_sequences or 1, record_timestamps)
            _finish(engine, _requests_for(model, results, config, options, batching, reuse), progress_bar)
        return {result.request_id: result for result in results}
