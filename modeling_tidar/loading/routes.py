"""Builds a model from a checkpoint, from a drafter alone, or from a stock model. `cls` is the model's class."""

import copy
import functools
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from ..backbone.adapter import Backbone, unfrozen
from ..checkpoints import nemotron
from ..checkpoints.conversion import Report, note_loaded_from
from ..checkpoints.damage import check_none_missing, naming_damage
from ..checkpoints.downloads import hub_options_in, loading, place_in
from ..checkpoints.drafter_files import bundled_for, find_backbone, find_drafter, read_drafter
from ..checkpoints.saving import SOURCE_FILE
from ..checks import check_choice
from ..configuration_tidar import SETTING_NAMES, SIZE_NAMES, TiDARConfig
from ..draft_models.causal_lm import CausalDraft
from ..draft_models.dflash_format import is_published
from ..internals import attention_of, mark_initialized
from ..model.drafter import renamed
from ..runners.native.weights.copy_cache import CopyCache
from .choice import KEYWORDS, SECOND_PASS, automatic, draft_model_in, load_draft_model, mtp_in
from .kinds import kind_of
from .source import BackboneSource

# What the Auto classes add to a call.
_FROM_AUTO = ("_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path")


def load(
    cls: Any, read_checkpoint: Callable[..., Any], source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Does `from_pretrained`. `read_checkpoint` is Transformers' own."""
    kind = kind_of(source, kwargs)
    if kind == "checkpoint":
        return _from_checkpoint(read_checkpoint, source, args, kwargs)
    if args:
        raise TypeError(f"{str(source)!r} is no TiDAR checkpoint, so from_pretrained takes only keyword arguments.")
    report: Report | None = None
    if kwargs.pop("output_loading_info", False):
        report = {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}
    if kind == "drafter":
        model = _from_drafter(cls, source, kwargs | {"_report": report})
    else:
        given = {key: value for key, value in kwargs.items() if key not in _FROM_AUTO}
        model = cls.from_backbone(source, **given, _report=report)
        model.runtime.suggests_drafter = given.get("drafter") is None
    return model if report is None else (model, report)


def _from_checkpoint(
    read_checkpoint: Callable[..., Any], source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if weights := kwargs.pop("weights", None):
        raise ValueError(f"Load a whole checkpoint first, then call optimize_for_generation({weights!r}).")
    if source is None:
        model, report = read_checkpoint(None, *args, **kwargs | {"output_loading_info": True})
    else:
        hub = hub_options_in(kwargs) | place_in(kwargs)
        with loading(source, (GENERATION_CONFIG_NAME,), hub), naming_damage(source, hub):
            model, report = read_checkpoint(source, *args, **kwargs | {"output_loading_info": True})
        # A setting such as `drafter_rank` may ask for new weights, but only of the drafter.
        check_none_missing(source, [name for name in report["missing_keys"] if name.startswith("backbone.")])
        adapter = (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path")
        note_loaded_from(model.backbone, adapter or source, hub.get("subfolder"))
        if (path := Path(source, hub.get("subfolder", ""), SOURCE_FILE)).is_file():
            model.config.update(json.loads(path.read_bytes()))
    if draft := model.config.draft_model:
        try:
            model.runtime.draft_model = load_draft_model(draft, model.parts, **hub_options_in(kwargs))
        except (OSError, ValueError) as error:
            warnings.warn(f"Going on without the draft model {draft['name']!r}: {error}", stacklevel=4)
    return (model, report) if kwargs.get("output_loading_info") else model


def _from_drafter(cls: Any, source: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    """Does `from_pretrained` for a drafter without its backbone. `revision` and `subfolder` are the drafter's."""
    if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise ValueError(f"Load the drafter {str(source)!r} first, then the adapter by PeftModel.from_pretrained.")
    hub, place = hub_options_in(kwargs), place_in(kwargs)
    config = kwargs.get("config") or find_drafter(source, dict, **hub, **place)[1]
    name, backbone_place = find_backbone(source, config, **hub)
    left_out = (*_FROM_AUTO, "proxies", "config", "revision", "subfolder")
    given = {key: getattr(config, key) for key in SETTING_NAMES}
    given |= {"attn_implementation": attention_of(config)} if attention_of(config) else {}
    given |= {key: value for key, value in kwargs.items() if key not in left_out}
    given |= {f"drafter_{key}": value for key, value in place.items()} | backbone_place
    given["trust_remote_code"] = False  # It was not given for a model that a file names.
    return cls.from_backbone(name, drafter=source, **given)


def convert(
    cls: Any,
    backbone: str | os.PathLike[str] | PreTrainedModel,
    drafter: str | os.PathLike[str] | None,
    drafter_revision: str | None,
    drafter_subfolder: str | None,
    strict_drafter: bool,
    weights: str | None,
    _cache: CopyCache | None,
    _report: Report | None,
    kwargs: dict[str, Any],
) -> Any:
    """Does `from_backbone`."""
    settings = {name: kwargs.pop(name) for name in SETTING_NAMES if name in kwargs}
    for name in kwargs.keys() & SIZE_NAMES:
        raise ValueError(f"{name}={kwargs[name]!r} was given beside a backbone, which has its own sizes.")
    check_choice("strict_drafter", strict_drafter, (True, False))
    place = place_in({"revision": drafter_revision, "subfolder": drafter_subfolder})
    if place and drafter in (None, *KEYWORDS):
        raise ValueError(f"drafter_{min(place)} needs a Hub id or a folder as drafter, got {drafter!r}.")
    source = BackboneSource(backbone, weights, kwargs)
    settings, sizes = source.settings(settings), functools.cache(source.sizes)
    hub, draft, own_masks = hub_options_in(kwargs), None, None
    if not isinstance(backbone, torch.nn.Module) and is_published(sizes()):
        raise ValueError(f"{str(backbone)!r} is a drafter. Name its model, and give this as its drafter.")
    if not isinstance(backbone, torch.nn.Module) and nemotron.is_nemotron(sizes()):
        own_masks = nemotron.Masks(str(backbone), sizes(), **hub, **place_in(kwargs))
        settings = settings | {"drafter_rank": own_masks.rank} if own_masks.rank else settings
        drafter, draft = (None, dict(SECOND_PASS)) if drafter in (None, "auto") else (drafter, None)
    if is_auto := drafter == "auto":
        drafter = "bundled" if bundled_for(sizes()) else None
    if drafter == "mtp":
        draft = mtp_in(source.place(), source.config(), **hub)
    elif drafter is not None:
        draft = draft_model_in(drafter, source.config, **place, **hub)
    saved = None if drafter is None or draft else read_drafter(drafter, sizes, **place, **hub)
    draft = dict(SECOND_PASS) if saved and own_masks else draft
    with warnings.catch_warnings(action="ignore"):
        TiDARConfig(**saved.settings(settings) if saved else settings)  # Refuses a bad one before the download.
    stock = source.load(_report)
    if is_auto and saved is not None and strict_drafter and not saved.is_made_for(stock):
        saved = None
    has_drafter = saved is not None
    if saved is not None:
        saved.check_made_for(stock, strict_drafter)
        settings = saved.settings(settings)
    elif source.is_quantized:  # Untrained, these would take a third as much memory as the backbone.
        settings = {
            "drafter_rank": 0,
            "previous_token_head": "head_width" in settings or "head_reach" in settings,
        } | settings
    config = TiDARConfig(stock.config, dtype=stock.dtype, **settings)
    config.backbone_source = source.origin() if config.freeze_backbone else None
    mark_initialized(stock)
    model = cls(config, unfrozen(stock))
    model.generation_config = copy.deepcopy(stock.generation_config)
    if model.generation_config.use_cache is False:
        model.generation_config.use_cache = True  # Fine-tuning often leaves it off, and drafting needs it.
    if saved is not None:
        model.drafter.load_state_dict(renamed(saved.weights, model.drafter.updates))
    elif own_masks is not None:
        own_masks.put_into(model.drafter, Backbone(stock))
    else:
        with torch.no_grad():
            ids = torch.arange(min(1024, config.vocab_size), device=stock.device)
            model.drafter.mask_embeddings.weight += Backbone(stock).embed(ids).mean(0)
        config.untrained_sample = model.drafter.first_sample = model.drafter.sample()
    del saved  # The probe brings the backbone's weights into memory, which sets the peak.
    source.finish(model.eval(), _cache)
    if is_auto and not has_drafter:
        model.runtime.draft_model, config.draft_model = automatic(source.place(), model.parts, **hub)
    elif draft:
        model.runtime.draft_model, config.draft_model = load_draft_model(draft, model.parts, **hub), draft
    if draft and isinstance(other := model.runtime.draft_model, CausalDraft):
        other.check_fits(model.eval().parts, source.place(), draft, **hub)
    return model.eval()
