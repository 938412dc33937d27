"""`generate`, as a client of the engine."""

import functools
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self

from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.streamers import BaseStreamer

from ..backbone.stock_cache import extend_cache
from ..checks import check_no_audio_or_video, drop_token_types
from ..drafting.options import Options
from ..engine.sampler import Sampler
from ..engine.scheduler import Policy
from ..engine.stats import DraftStats
from ..internals import CACHE, GenerationOverrides, is_users_cache, pad_token_of
from ..model.parts import ModelParts
from ..vision.inputs import TOKEN_TYPES, image_inputs_in, is_for_images
from ..vision.tower import Tower
from .attachments import attachment_of
from .images import NOT_CACHED, check_reads_images, has_placeholders, obstacle_in_images, with_images
from .options import OPTION_NAMES, decline, option_values, read_options
from .outputs import GenerateCall, output_of, sequences_of
from .prefixes.options import ReuseOptions
from .requests import make_requests, obstacle_in, paddings_of, prompts_of
from .runtime import Runtime
from .stock_images import LeftToStock, check_cache_needs_no_images, generate_as_stock

RESCALED = "a text that may outgrow the original length of its scaled rotary positions"
# `generate` passes nothing on to the methods that it calls, and several threads may be in it at once.
_CALL: ContextVar[GenerateCall] = ContextVar("call")


class TiDARGenerationMixin(GenerationOverrides):
    """Generation with the options in `OPTION_NAMES`."""

    backbone: PreTrainedModel
    generation_config: GenerationConfig
    tower: Tower | None = None
    _option_names = OPTION_NAMES

    @property
    def parts(self) -> ModelParts:
        raise NotImplementedError

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        raise NotImplementedError

    @property
    def runtime(self) -> Runtime:
        """What this model has prepared for generation. A copy of the model gets one of its own."""
        runtime = vars(self).setdefault("_runtime", Runtime()).bound_to(self)
        vars(self)["_runtime"] = runtime
        return runtime

    def optimize_for_generation(self, weights: str | None = None) -> Self:
        """Prepares the fastest runner that this model can have, and returns the model.

        The native runner takes seconds, which the first call to `generate` would otherwise spend. Any other model is
        compiled, and the code is cached on disk. Where that is not possible, this warns and the plain runner stays.

        Args:
            weights: "int8" or "int4" has the native runner generate with quantized copies of the weights. That changes
                the text, and never the parameters. None goes back to the original weights.
        """
        self.runtime.optimize(weights)
        return self

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        call = GenerateCall(assistant=self.runtime.assistant_for(kwargs))
        if kwargs.get("assistant_model") is None:
            self.runtime.suggest_drafter()
        if call.assistant is not None:
            kwargs["assistant_model"] = None
            kwargs.pop("assistant_tokenizer", None)
        check_no_audio_or_video(kwargs)
        call.images = self._images_among(kwargs)
        for_text = {name: value for name, value in kwargs.items() if name not in call.images}
        token = _CALL.set(call)
        try:
            try:
                return call.with_stats(super().generate(*args, **for_text))  # type: ignore[misc]
            except LeftToStock:
                pass  # Outside this clause, an error of the stock model does not seem to come of it.
            return call.with_stats(generate_as_stock(self, call, args, kwargs))
        finally:
            _CALL.reset(token)

    def _images_among(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of `generate` that hold images, with those that mark their tokens."""
        pixels = image_inputs_in(arguments)
        if not pixels:
            if arguments.get("position_ids") is None:
                check_cache_needs_no_images(arguments.get(CACHE))
            return {}
        check_reads_images(self, pixels)
        if arguments.get("custom_generate") is not None or arguments.get("cache_implementation") == "paged":
            raise ValueError('Images cannot go with custom_generate or cache_implementation="paged".')
        return pixels | {name: arguments[name] for name in TOKEN_TYPES if name in arguments}

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        _CALL.get(GenerateCall()).forwards += 1  # Each mode of stock decoding calls this once for each forward.
        return self.backbone.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)  # type: ignore[operator]

    def _option_values(self, given: Mapping[str, Any], config: GenerationConfig | None) -> dict[str, Any]:
        return option_values(given, config, self.generation_config)

    def _check_inputs(self, inputs: dict[str, Any]) -> None:
        for name in [name for name, value in inputs.items() if value is None and is_for_images(name)]:
            del inputs[name]
        drop_token_types(self.backbone, inputs)

    def _check_prompts(self, prompts: Tensor, name: str, inputs: dict[str, Any]) -> None:
        """Refuses empty `prompts`, which are the argument called `name`. `inputs` are the model's other ones."""
        mask, ids = inputs.get("attention_mask"), prompts if name == "input_ids" else inputs.get("input_ids")
        if not prompts.numel():
            raise ValueError(f"The prompt is empty: it has the shape {tuple(prompts.shape)}. Give it a token or more.")
        if mask is not None and mask.ndim == 2 and (empty := (~mask.any(1).bool()).nonzero().flatten().tolist()):
            raise ValueError(f"The prompt in row {empty[0]} is empty: its attention_mask is all zeros.")
        call = _CALL.get(GenerateCall())
        call.prompt_length = 0 if ids is None else ids.shape[1]
        if not call.images and inputs.get(CACHE) is None and name == "input_ids" and has_placeholders(self, ids):
            message = (
                "The prompt has placeholders for an image, and no image was given. Pass all the processor's output."
            )
            warnings.warn(message, stacklevel=2)

    def _decline(self, options: Options, runner_name: str, obstacle: str, is_hidden: bool = False) -> None:
        """Raises if the call needs more than stock decoding, to which `obstacle` leaves it. See `decline`."""
        self.runtime.check_weights(obstacle)
        decline(options, runner_name, obstacle, is_hidden or obstacle == "use_cache=False")
        call = _CALL.get(GenerateCall())
        call.reason = obstacle
        if call.images:
            raise LeftToStock

    def _reuse_options(self, config: GenerationConfig) -> ReuseOptions:
        """Returns those of a call, and frees the caches of prefixes and images if they turn those off."""
        reuse = ReuseOptions.of(config, self.generation_config)
        if not reuse.is_on:
            self.runtime.prefixes.clear()
            self.runtime.image_cache.clear()
        return reuse

    def _check_mode(self, mode: str, config: GenerationConfig) -> None:
        options, runner_name = read_options(config, self.parts.drafter.block_size)
        self._reuse_options(config)
        if mode not in ("greedy_search", "sample"):
            self._decline(options, runner_name, mode)

    def _decode(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **inputs: Any,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        """Takes the place of stock `generate`'s loop, for greedy decoding and sampling."""
        config = generation_config
        options, runner_name = read_options(config, self.parts.drafter.block_size)
        attachment = attachment_of(self.parts)
        call = _CALL.get(GenerateCall())
        call.has_streamed_prompt = True
        if obstacle := self._obstacle(input_ids, config, inputs, synced_gpus) or attachment:
            self._decline(options, runner_name, obstacle, is_hidden=obstacle == attachment)
            arguments = logits_processor, stopping_criteria, config, synced_gpus, streamer
            return self._decode_as_stock(input_ids, *arguments, **inputs)

        as_dict, embeds = config.return_dict_in_generate, inputs.get("inputs_embeds")
        whole = Sampler(
            input_ids,
            logits_processor,
            stopping_criteria,
            samples=bool(config.do_sample),
            pad_token=pad_token_of(config),
            streamer=streamer,
            scores=[] if as_dict and config.output_scores else None,
            logits=[] if as_dict and config.output_logits else None,
        )
        is_given = is_users_cache(inputs[CACHE])
        prompts = prompts_of(input_ids, None if embeds is None else self._embed(None, embeds), inputs)
        reuse = self._reuse_options(config)
        if call.images:
            copies = config.num_return_sequences or 1
            prompts = with_images(self, prompts[::copies], call.images, reuse.salt if reuse.is_on else NOT_CACHED)
            prompts = [prompt for prompt in prompts for _ in range(copies)]
        prompts = list(map(reuse.with_privacy, prompts))
        keeps_cache = bool(is_given or as_dict) and not self.parts.backbone.is_recurrent
        requests = make_requests(whole, prompts, options, keeps_cache)
        max_prefill = config.prefill_chunk_size and config.prefill_chunk_size * len(prompts)
        engine = self.runtime.engine(
            requests[0].options,
            runner_name,
            Policy(max_prefill=max_prefill),
            reuse.settings,
            call.assistant,
        )
        for request in requests:
            engine.add(request)
        while stepped := engine.step():
            for request in stepped:
                if request.error is not None:
                    raise request.error
        if streamer is not None:
            streamer.end()

        # The cache that `generate` makes has sliding layers, which forget what a later turn's drafting needs.
        cache = inputs[CACHE] if is_given else DynamicCache() if keeps_cache else None
        if cache is not None:
            extend_cache(cache, [kv for request in requests for kv in request.kv], paddings_of(inputs, len(input_ids)))
        samplers = [request.sampler for request in requests]
        if not as_dict:
            return sequences_of(samplers)
        reason = self.runtime.why_plain if engine.runner.name == "plain" != runner_name else None
        return output_of(samplers, cache, DraftStats.joined([part.stats for part in requests], engine.forwards, reason))

    def _obstacle(self, ids: Tensor, config: GenerationConfig, inputs: dict[str, Any], synced_gpus: bool) -> str | None:
        """Returns why a call must be left to stock decoding, if it must. Raises if a prompt is too long for either."""
        positions, mask = self.parts.backbone.positions, inputs.get("attention_mask")
        width = (ids if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]).shape[1]
        positions.check(width if mask is None else int(mask.sum(1).max()), "prompt")
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:
            return "a replaced prepare_inputs_for_generation, as in prompt tuning"
        # Past it, stock rotates all rows of a batch by the length of the longest, even after that one has finished.
        is_apart = positions.rope_type == "dynamic" and len(ids) == 1
        if positions.rescales_at(config.max_length + width - ids.shape[1]) and not is_apart:
            return RESCALED
        if self.parts.backbone.is_recurrent and inputs.get(CACHE) is not None and is_users_cache(inputs[CACHE]):
            return "a given cache with recurrent layers"
        if self.parts.backbone.reads_ids and inputs.get("inputs_embeds") is not None:
            return "inputs_embeds for a model whose layers read the ids of tokens"
        if images := _CALL.get(GenerateCall()).images:
            if inputs.get("inputs_embeds") is not None:
                return "images beside inputs_embeds"
            if obstacle := obstacle_in_images(self, ids[:: config.num_return_sequences or 1], images):
                return obstacle
        return obstacle_in(config, inputs, width, synced_gpus)
