"""Turns a `LoadPlan` into a model."""

import copy
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from ..backbone.adapter import Backbone, unfrozen
from ..checkpoints import nemotron
from ..checkpoints.conversion import (
    LoadingInfo,
    Stock,
    cast,
    copy_backbone,
    note_loaded_from,
    nothing_missing,
    read_backbone,
)
from ..checkpoints.damage import check_none_missing, naming_damage
from ..checkpoints.downloads import loading
from ..checkpoints.resolving import ModelFiles
from ..checkpoints.saving import SOURCE_FILE
from ..checkpoints.tokenizer_files import read_tokenizer
from ..checkpoints.tower_files import read_tower
from ..configuration_tidar import TiDARConfig
from ..internals import mark_initialized
from ..model.drafter import renamed
from ..runners.native.obstacles import known_obstacle
from ..runners.native.weights.packed import is_packed
from ..runners.native.weights.quantize import quantizing_in_place
from ..runners.native.weights.reading import read_deferred
from ..runners.probe import check_backbone
from ..vision.tower import Tower
from . import default_small_model
from .draft_models import TokenizerLoader, check_can_run, load_default_small_model, load_draft_model
from .guessers import OPTIONAL_COPY, Guessers
from .loaded_model import LoadedModel
from .plan import LoadPlan, only_device
from .towers import tower_of

_MEAN_OF_TOKENS = 1024  # A new mask starts from the mean embedding of so many tokens.


def build(plan: LoadPlan, model_class: Any, read_checkpoint: Callable[..., Any]) -> tuple[Any, LoadingInfo]:
    """Returns the model in eval mode. `read_checkpoint` is Transformers' `from_pretrained` for the `model_class`."""
    if plan.is_checkpoint:
        model, loading_info = _from_checkpoint(plan, read_checkpoint)
    else:
        model, guessers, loading_info = _converted(plan, model_class)
        if plan.weights or (plan.gguf and is_packed(model)):
            _quantize_and_probe(model, plan)
        else:
            check_backbone(model.parts)
        _add_draft_models(model, plan, guessers)
        model.runtime.suggests_drafter = plan.suggests_drafter
    if plan.copy_cache:
        model.runtime.keep_copies_in(plan.copy_cache)
    return model, loading_info


def _from_checkpoint(plan: LoadPlan, read_checkpoint: Callable[..., Any]) -> tuple[Any, LoadingInfo]:
    assert isinstance(plan.backbone, ModelFiles)
    name, hub = plan.backbone.name, plan.backbone.hub
    options: dict[str, Any] = plan.options | {"output_loading_info": True}
    if not name:
        model, loading_info = read_checkpoint(None, *plan.positional, **options)
    else:
        with loading(name, (GENERATION_CONFIG_NAME,), hub), naming_damage(name, hub):
            model, loading_info = read_checkpoint(name, *plan.positional, **options)
        # A setting such as `drafter_rank` may ask for new weights, but only of the drafter.
        check_none_missing(name, [key for key in loading_info["missing_keys"] if key.startswith("backbone.")])
        adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path")
        note_loaded_from(model.backbone, adapter or name, hub.get("subfolder"))
        local_sources = Path(name, hub.get("subfolder", ""), SOURCE_FILE)
        if local_sources.is_file():
            model.config.update(json.loads(local_sources.read_bytes()))
        if settings := model.config.vision_language_config:
            model.tower = read_tower(_with_tower(plan.backbone), settings)
    _restore_draft_models(model, plan)
    return model, loading_info


def _with_tower(files: ModelFiles) -> ModelFiles:
    """An adapter's tower is among the files of its base model."""
    return _with_tower(files.base) if files.base else files


def _tokenizer_of_checkpoint(plan: LoadPlan, **hub: Any) -> PreTrainedTokenizerBase:
    assert isinstance(plan.backbone, ModelFiles)
    if plan.tokenizer is not None:
        return plan.load_tokenizer()
    if not plan.backbone.name:
        raise FileNotFoundError("This model was made from a state dict, and so has no tokenizer.")
    return read_tokenizer(plan.backbone.name, plan.backbone.hub | hub, trust_remote_code=False)


def _restore_draft_models(model: Any, plan: LoadPlan) -> None:
    """What "auto" once chose comes from the cache alone, since whoever loads a checkpoint has not asked for it."""
    load_tokenizer = functools.partial(_tokenizer_of_checkpoint, plan)
    if record := model.config.draft_model:
        try:
            model.runtime.draft_models = (load_draft_model(record, model.parts, load_tokenizer, **plan.hub),)
        except (OSError, ValueError) as error:
            warnings.warn(f"Going on without the draft model {record['name']!r}: {error}", stacklevel=5)
    if model.config.uses_small_model:
        cached = {"local_files_only": True, "force_download": False}
        _add_small_model(model, functools.partial(load_tokenizer, **cached), plan.hub | cached)


def _converted(plan: LoadPlan, model_class: Any) -> tuple[Any, Guessers, LoadingInfo]:
    """Returns the backbone with its drafter, and the guessers that have turned out to apply.

    The drafter is read first, since it is small, and may be damaged.
    """
    guessers = plan.guessers
    settings = dict(plan.settings)
    backbone_masks = _masks_of_backbone(plan)
    if backbone_masks and backbone_masks.rank:
        settings["drafter_rank"] = backbone_masks.rank
    saved = guessers.drafter.read() if guessers.drafter else None
    stock, tower, loading_info = _backbone_and_tower(plan)
    if saved and guessers.fallback and plan.strict_drafter and not saved.is_made_for(stock):
        guessers = guessers.fallback
        saved = None

    if plan.is_quantized:
        settings["freeze_backbone"] = True
    if saved:
        saved.check_made_for(stock, plan.strict_drafter)
        settings = saved.files.settings(settings)
    elif plan.is_quantized:  # Untrained, these would take a third as much memory as the backbone.
        settings.setdefault("drafter_rank", 0)
        settings.setdefault("previous_token_head", "head_width" in settings or "head_reach" in settings)
    model = _around(stock, settings, plan, model_class)
    model.tower = tower
    model.config.vision_language_config = tower.settings if tower else None

    if saved:
        model.drafter.load_state_dict(renamed(saved.weights, model.drafter.updates))
    elif backbone_masks:
        backbone_masks.put_into(model.drafter, Backbone(stock))
    else:
        _start_masks(model)
    return model.eval(), guessers, loading_info


def _masks_of_backbone(plan: LoadPlan) -> nemotron.Masks | None:
    files = plan.backbone
    if isinstance(files, ModelFiles) and nemotron.is_nemotron(files.config_dict):
        return nemotron.Masks(files.name, files.config_dict, **files.hub)
    return None


def _backbone_and_tower(plan: LoadPlan) -> tuple[PreTrainedModel, Tower | None, LoadingInfo]:
    """Any modules that were loaded beside the backbone are freed here."""
    stock = _stock_model(plan)
    tower = None if plan.gguf else tower_of(plan.backbone, stock.whole, plan.options)
    return stock.backbone, tower, stock.loading_info


def _stock_model(plan: LoadPlan) -> Stock:
    """A model that is going to be quantized keeps its dtype until then, so that nothing is rounded twice."""
    backbone, options = plan.backbone, plan.options
    dtype = None if plan.weights else options.get("dtype")
    if isinstance(backbone, LoadedModel):
        stock = copy_backbone(backbone.model, options.get("attn_implementation"))
        cast(stock.backbone, dtype)
        return stock
    if backbone.gguf:
        from ..runners.native.weights.gguf_weights import load_gguf  # Only this needs the package `gguf`.

        model = load_gguf(backbone.gguf, dtype, options.get("attn_implementation"))
        model = model.to(only_device(options.get("device_map")))
        return Stock(model, model, nothing_missing())
    if plan.weights:
        return read_backbone(backbone, options, read_deferred)
    return read_backbone(backbone, options)


def _around(stock: PreTrainedModel, settings: dict[str, Any], plan: LoadPlan, model_class: Any) -> Any:
    """Returns a TiDAR model that holds `stock` itself."""
    config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
    if config.freeze_backbone:
        config.backbone_source = plan.backbone.origin
    mark_initialized(stock)
    model = model_class(config, unfrozen(stock))
    model.generation_config = copy.deepcopy(stock.generation_config)
    if model.generation_config.use_cache is False:
        model.generation_config.use_cache = True  # Fine-tuning often leaves it off, and drafting needs it.
    return model


@torch.no_grad()
def _start_masks(model: Any) -> None:
    backbone, drafter = model.parts.backbone, model.parts.drafter
    ids = torch.arange(min(_MEAN_OF_TOKENS, model.config.vocab_size), device=model.backbone.device)
    drafter.mask_embeddings.weight += backbone.embed(ids).mean(0)
    drafter.first_sample = drafter.sample()
    model.config.untrained_sample = drafter.first_sample


def _quantize_and_probe(model: Any, plan: LoadPlan) -> None:
    if obstacle := known_obstacle(model.parts):
        raise plan.needs_native_runner(obstacle)
    try:
        if plan.weights:
            with quantizing_in_place(model.parts, plan.weights, plan.copy_cache) as has_passed:
                cast(model.backbone, plan.options.get("dtype"))
                model.config.dtype = model.backbone.config.dtype
                model.runtime.prepare_native(has_passed)
        else:
            from ..runners.native.weights.gguf_weights import pack_the_rest

            pack_the_rest(model.parts)
            model.runtime.prepare_native(has_passed=False)
    except NotImplementedError as obstacle:
        raise plan.needs_native_runner(str(obstacle)) from None


def _add_draft_models(model: Any, plan: LoadPlan, guessers: Guessers) -> None:
    if record := guessers.draft_model:
        try:
            check_can_run(record, model.parts)
            model.runtime.draft_models = (load_draft_model(record, model.parts, plan.load_tokenizer, **plan.hub),)
        except (ValueError, FileNotFoundError):
            if guessers.fallback is None:
                raise
            _add_draft_models(model, plan, guessers.fallback)
            return
        model.config.draft_model = record
    if guessers.wants_small_model and default_small_model.should_pay(model.backbone):
        model.config.uses_small_model = True
        _add_small_model(model, plan.load_tokenizer, plan.hub)


def _add_small_model(model: Any, load_tokenizer: TokenizerLoader, hub: dict[str, Any]) -> None:
    """It takes the place of the optional copy, and guesses beside any other draft model."""
    if small := load_default_small_model(model.parts, load_tokenizer, **hub):
        others = () if model.config.draft_model == OPTIONAL_COPY else model.runtime.draft_models
        model.runtime.draft_models = (*others, small)
