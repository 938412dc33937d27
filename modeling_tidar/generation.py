"""Connects drafting to the `generate` of Transformers."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, GenerationConfig, GenerationMixin

from .compat import CACHE
from .costs import Costs, measure_costs
from .decoding import Decoding
from .options import OPTION_NAMES, Options
from .outputs import hand_back, result_of, with_stats
from .picker import make_pickers
from .planner import Planner
from .positions import check_length, drafting_limit, rope_type
from .step import Step
from .tuned import Tuning

# A prompt of up to this many tokens shares its forward with the first block. A longer one gets a causal pass.
_SHORT_PROMPT = 384
_UNDERSTOOD = {CACHE, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer"}


@dataclass
class _Prepared:
    """What a model has measured and compiled. A copy or a pickle of the model starts afresh."""

    tuning: Tuning | None = None
    costs: dict[tuple[Any, ...], Costs] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prepared, ()


def _is_given(cache: Any) -> bool:
    """Whether the cache is the caller's, and not one that `generate` has just made."""
    return cache.get_seq_length() > 0 or getattr(cache, "_is_user_defined", False)


def _obstacle(config: GenerationConfig, inputs: dict[str, Any], synced_gpus: bool) -> str | None:
    """Returns what in a call only stock decoding can honour, if anything."""
    cache: Any = inputs.get(CACHE)
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    for name in sorted(name for name, value in inputs.items() if name not in _UNDERSTOOD and value is not None):
        return name
    if synced_gpus or not inputs["use_cache"]:
        return "synced_gpus" if synced_gpus else "use_cache=False"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"a cache of type {config.cache_implementation or type(cache).__name__}"
    if _is_given(cache) and any(type(layer) is not DynamicLayer for layer in cache.layers):
        return "a given cache with sliding layers"
    if mask is not None and ((mask.long().diff() < 0).any() or not mask[:, -1].all()):
        return "padding that is not on the left"
    if positions is not None:
        real = torch.ones_like(positions) if mask is None else mask.long()
        if positions.shape[-1] != real.shape[-1] or ((positions - real.cumsum(1) + 1) * real).any():
            return "position_ids of your own"
    return None


class TiDARGenerationMixin(GenerationMixin):
    """`generate` with the options `drafting`, `draft_lookup`, `draft_slots` and `beta`."""

    backbone: Any
    config: Any

    @property
    def _prepared(self) -> _Prepared:
        return vars(self).setdefault("_prepared_state", _Prepared())

    def optimize_for_generation(self) -> Any:
        """Packs the weights, compiles the step and measures it, so that later calls to `generate` are faster.

        Compiled code is cached on disk. Where compiling is not possible, this warns and the plain path stays.
        Returns the model.
        """
        if self._prepared.tuning is None or not self._prepared.tuning.refresh(self, always=True):
            self._prepared.tuning = Tuning.build(self)
        self._costs(self._new_step(1))
        return self

    def _new_step(self, rows: int) -> Step:
        tuning = self._prepared.tuning
        if tuning is not None and not tuning.refresh(self):
            warnings.warn(
                "The model's shape, dtype or device has changed. Call optimize_for_generation again.", stacklevel=2
            )
            tuning = self._prepared.tuning = None
        return Step(self, rows) if tuning is None else tuning.new_step(self, rows)

    def _costs(self, step: Step) -> Costs:
        if self._prepared.tuning is not None:
            return self._prepared.tuning.costs
        key = step.device, self.backbone.dtype, torch.get_num_threads()
        if key not in self._prepared.costs:
            # In train mode, dropout would draw random numbers.
            with torch.random.fork_rng(
                [] if step.device.type == "cpu" else [step.device], device_type=step.device.type
            ):
                self._prepared.costs[key] = measure_costs(Step(self, 1), repeats=2)
        return self._prepared.costs[key]

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.backbone.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def _prepare_generation_config(self, generation_config: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs}
        config, inputs = super()._prepare_generation_config(generation_config, **kwargs)  # type: ignore[misc]
        for name in OPTION_NAMES:
            values = given.get(name), getattr(generation_config, name, None), getattr(config, name, None)
            setattr(config, name, next((value for value in values if value is not None), None))
        return config, inputs

    def _validate_generation_mode(self, generation_mode: Any, generation_config: Any, *args: Any) -> None:
        options = Options.read(generation_config, self.config.block_size)
        if generation_mode.value not in ("greedy_search", "sample"):
            options.decline(generation_mode.value)
        super()._validate_generation_mode(generation_mode, generation_config, *args)  # type: ignore[misc]

    def _sample(  # type: ignore[override]
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        options = Options.read(generation_config, self.config.block_size)
        prompt = input_ids if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        mask = inputs.get("attention_mask")
        check_length(self.backbone.config, prompt.shape[1] if mask is None else int(mask.sum(1).max()), "prompt")
        obstacle = _obstacle(generation_config, inputs, synced_gpus)
        longest = generation_config.max_length + prompt.shape[1] - input_ids.shape[1]
        if rope_type(self.backbone.config) == "longrope" and longest > drafting_limit(self.backbone.config):
            obstacle = "a text that may outgrow LongRoPE's original length"
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:
            obstacle = "a replaced prepare_inputs_for_generation, as in prompt tuning"
        if obstacle:
            options.decline(obstacle)
            arguments = logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
            return with_stats(super()._sample(input_ids, *arguments, **inputs), input_ids)  # type: ignore[misc]

        if prompt is not input_ids and options.beta < 1:
            options.decline("inputs_embeds")

        pickers = make_pickers(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        if options.drafting == "auto" and len(pickers) < len(input_ids):
            # Rows that advance together gain only when all of them guess right.
            options = dataclasses.replace(options, drafting="off", lookup=False)
        step = self._new_step(len(input_ids))
        planner = Planner(options, step, self._costs(step) if options.drafting == "auto" else None)
        is_given = _is_given(inputs[CACHE])
        keeps_cache = is_given or generation_config.return_dict_in_generate
        # The cache that `generate` makes has sliding layers, which forget what a later turn's drafting needs.
        cache: Any = inputs[CACHE] if is_given else DynamicCache()
        paddings = [0] * len(input_ids) if mask is None else (mask == 0).sum(1).tolist()
        decoding = Decoding(planner, pickers, paddings, keeps_cache)
        first_logits = None
        is_short = prompt is input_ids and len(prompt) == 1 and prompt.shape[1] <= _SHORT_PROMPT
        if is_given or generation_config.prefill_chunk_size or not is_short:
            first_logits = self._prefill(input_ids, generation_config, inputs | {CACHE: cache}).logits[:, -1]
            stop = None
            if options.beta < 1:
                # The first token needs a block too, so the prompt's last token goes through a step again.
                first_logits, stop = None, -1
            step.adopt([part[:, :, :stop] for layer in cache.layers for part in (layer.keys, layer.values)], paddings)
            if not is_given:
                cache.layers.clear()
        stats = decoding.run(first_logits)
        if streamer is not None:
            streamer.end()
        if keeps_cache:
            hand_back(cache, decoding)
        return result_of(pickers, cache, stats)
