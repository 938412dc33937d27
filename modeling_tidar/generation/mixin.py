"""`generate`, as a client of the engine."""

import functools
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
from ..checks import check_text_only, drop_token_types
from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..drafting.options import Options
from ..engine.engine import Engine
from ..engine.sampler import Sampler
from ..engine.stats import DraftStats
from ..internals import CACHE, GenerationOverrides, is_users_cache, pad_token_of
from ..runners.interface import Runner
from .attachments import attachment_of
from .options import OPTION_NAMES, decline, option_values, read_options
from .outputs import StockCall, output_of, sequences_of
from .requests import make_requests, obstacle_in, paddings_of, prompts_of
from .runners import Runners

RESCALED = "a text that may outgrow the original length of its scaled rotary positions"
# `generate` passes nothing on to the methods that it calls, and several threads may be in it at once.
_CALL: ContextVar[StockCall] = ContextVar("call")


class TiDARGenerationMixin(GenerationOverrides):
    """Generation with the options `drafting`, `draft_lookup`, `draft_slots`, `beta` and `runner`."""

    backbone: PreTrainedModel
    generation_config: GenerationConfig
    _option_names = OPTION_NAMES
    _runners_type = Runners

    @property
    def _parts(self) -> ModelParts:
        raise NotImplementedError

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        raise NotImplementedError

    @property
    def _runners(self) -> Runners:
        return vars(self).setdefault("_runners_state", self._runners_type())

    def optimize_for_generation(self, weights: str | None = None) -> Self:
        self._runners.optimize(self._parts, weights)
        return self

    def _costs(self, runner: Runner, options: Options) -> Costs | None:
        """Returns the runner's table of costs, if the layout needs one."""
        return self._runners.costs(self._parts, runner.name) if options.layout == "auto" else None

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        token = _CALL.set(call := StockCall())
        try:
            return call.with_stats(super().generate(*args, **kwargs))  # type: ignore[misc]
        finally:
            _CALL.reset(token)

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        _CALL.get(StockCall()).forwards += 1  # Each mode of stock decoding calls this once for each forward.
        return self.backbone.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)  # type: ignore[operator]

    def _option_values(self, given: Mapping[str, Any], config: GenerationConfig | None) -> dict[str, Any]:
        return option_values(given, config, self.generation_config)

    def _read_options(self, config: GenerationConfig) -> tuple[Options, str]:
        return read_options(config, self._parts.drafter.block_size)

    def _check_inputs(self, inputs: dict[str, Any]) -> None:
        check_text_only(inputs)
        drop_token_types(self.backbone, inputs)

    def _check_prompts(self, prompts: Tensor, name: str, inputs: dict[str, Any]) -> None:
        """Refuses empty `prompts`, which are the argument called `name`. `inputs` are the model's other ones."""
        mask, ids = inputs.get("attention_mask"), prompts if name == "input_ids" else inputs.get("input_ids")
        if not prompts.numel():
            raise ValueError(f"The prompt is empty: it has the shape {tuple(prompts.shape)}. Give it a token or more.")
        if mask is not None and mask.ndim == 2 and (empty := (~mask.any(1).bool()).nonzero().flatten().tolist()):
            raise ValueError(f"The prompt in row {empty[0]} is empty: its attention_mask is all zeros.")
        _CALL.get(StockCall()).prompt_length = 0 if ids is None else ids.shape[1]

    def _decline(self, options: Options, runner_name: str, obstacle: str, is_hidden: bool = False) -> None:
        """Raises if the call needs more than stock decoding, to which `obstacle` leaves it. See `decline`."""
        decline(options, runner_name, obstacle, is_hidden or obstacle == "use_cache=False")
        _CALL.get(StockCall()).reason = obstacle

    def _check_mode(self, mode: str, config: GenerationConfig) -> None:
        options, runner_name = self._read_options(config)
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
        options, runner_name = self._read_options(config)
        attachment = attachment_of(self._parts)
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
        keeps_cache = bool(is_given or as_dict) and not self._parts.backbone.is_recurrent
        requests = make_requests(whole, prompts, options, keeps_cache)
        runner = self._runners.new(self._parts, runner_name, options.beta)
        max_prefill = config.prefill_chunk_size and config.prefill_chunk_size * len(prompts)
        engine = Engine(runner, self._costs(runner, requests[0].options), max_prefill=max_prefill)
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
        reason = self._runners.why_plain if runner.name == "plain" != runner_name else None
        return output_of(samplers, cache, DraftStats.joined([part.stats for part in requests], engine.forwards, reason))

    def _obstacle(self, ids: Tensor, config: GenerationConfig, inputs: dict[str, Any], synced_gpus: bool) -> str | None:
        """Returns why a call must be left to stock decoding, if it must. Raises if a prompt is too long for either."""
        positions, mask = self._parts.backbone.positions, inputs.get("attention_mask")
        width = (ids if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]).shape[1]
        positions.check(width if mask is None else int(mask.sum(1).max()), "prompt")
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:
            return "a replaced prepare_inputs_for_generation, as in prompt tuning"
        # Past it, stock rotates all rows of a batch by the length of the longest, even after that one has finished.
        is_apart = positions.rope_type == "dynamic" and len(ids) == 1
        if positions.rescales_at(config.max_length + width - ids.shape[1]) and not is_apart:
            return RESCALED
        if self._parts.backbone.is_recurrent and inputs.get(CACHE) is not None and is_users_cache(inputs[CACHE]):
            return "a given cache with recurrent layers"
        if self._parts.backbone.reads_ids and inputs.get("inputs_embeds") is not None:
            return "inputs_embeds for a model whose layers read the ids of tokens"
        return obstacle_in(config, inputs, width, synced_gpus)
