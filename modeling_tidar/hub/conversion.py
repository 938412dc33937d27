"""Gets the stock model that `from_backbone` converts."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, extract_commit_hash

from ..checks import check_has_config, check_layers
from .downloads import find_file, naming_refusals

HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")


def unfrozen(stock: PreTrainedModel) -> PreTrainedModel:
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock


def check_saved_config(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """Returns a saved config. Refuses a folder without one, and too many layers, before anything is built."""
    check_has_config(name, hub.get("subfolder"))
    with naming_refusals(name):
        settings = PreTrainedConfig.get_config_dict(name, **hub)[0]
    check_layers(settings)
    return settings


def _place(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in ("revision", "subfolder", "proxies") if kwargs.get(name)}


def settings_of(
    backbone: str | os.PathLike[str] | nn.Module, kwargs: dict[str, Any], hub: dict[str, Any]
) -> dict[str, Any]:
    """Returns the config of the model that `own_backbone` would load."""
    if isinstance(config := getattr(backbone, "config", kwargs.get("config")), PreTrainedConfig):
        return config.to_dict()
    gguf = {"gguf_file": kwargs["gguf_file"]} if "gguf_file" in kwargs else {}
    return (
        {}
        if isinstance(backbone, nn.Module)
        else PreTrainedConfig.get_config_dict(config or backbone, **gguf, **_place(kwargs), **hub)[0]
    )


def source_of(
    backbone: str | os.PathLike[str] | nn.Module, kwargs: dict[str, Any], hub: dict[str, Any]
) -> dict[str, str] | None:
    """Returns where to find a backbone again: its folder, or its Hub id and the commit that was just loaded."""
    is_loaded = isinstance(backbone, nn.Module)
    if not (name := str(getattr(backbone, "name_or_path", "") if is_loaded else backbone)):
        return None
    source = {"name": os.path.abspath(name) if os.path.isdir(name) else name, "subfolder": kwargs.get("subfolder")}
    if not (is_loaded or os.path.exists(name)):
        fetching = {key: value for key, value in (_place(kwargs) | hub).items() if key != "force_download"}
        path = find_file(name, CONFIG_NAME, **fetching)
        source["revision"] = extract_commit_hash(path, None) or kwargs.get("revision")
    return {key: value for key, value in source.items() if value}


def own_backbone(
    backbone: str | os.PathLike[str] | nn.Module, kwargs: dict[str, Any], hub: dict[str, Any]
) -> PreTrainedModel:
    """Loads or copies a stock model, so that nobody else holds it. `kwargs` and `hub` are for `from_pretrained`."""
    if not isinstance(backbone, nn.Module):
        if not kwargs.keys() & {"config", "gguf_file"}:
            check_saved_config(backbone, **_place(kwargs), **hub)
        with naming_refusals(backbone):
            return AutoModelForCausalLM.from_pretrained(backbone, **kwargs, **hub)
    if not isinstance(backbone, PreTrainedModel) or backbone.get_output_embeddings() is None:
        raise ValueError(f"The backbone must be a causal LM with its output layer, got {type(backbone).__name__}.")
    for name in kwargs.keys() - {"dtype", "attn_implementation"}:
        raise ValueError(f"{name}={kwargs[name]!r} is no setting of TiDARConfig, and the backbone is already loaded.")
    stock = copy.deepcopy(backbone)
    if (dtype := kwargs.get("dtype")) not in (None, "auto"):
        stock.config.dtype = dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        # Buffers keep their dtype, as they do in `from_pretrained`: rotary frequencies need float32.
        for weight in stock.parameters():
            weight.data = weight.data.to(dtype)
    if attention := kwargs.get("attn_implementation"):
        stock.set_attn_implementation(attention)
    return stock
