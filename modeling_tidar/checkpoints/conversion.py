"""Gets the stock model that `from_backbone` converts."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    extract_commit_hash,
)

from ..checks import check_has_config, check_layers
from .downloads import find_file, naming_refusals
from .wrappers import (
    base_of_adapter,
    is_peft_model,
    language_model_of,
    merge_injected,
    merged,
    say_left_out,
    with_adapter,
)

HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")


def unfrozen(stock: PreTrainedModel) -> PreTrainedModel:
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock


def check_saved_config(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """Returns a saved config, or that of an adapter's base model.

    Refuses a folder without one, and too many layers, before anything is built.
    """
    if base := base_of_adapter(name, **hub):
        return check_saved_config(base[0], **{key: hub[key] for key in HUB_ARGUMENTS if key in hub}, **base[1])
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
    if not isinstance(backbone, nn.Module) and base_of_adapter(backbone, **_place(kwargs), **hub):
        return check_saved_config(backbone, **_place(kwargs), **hub)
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
    if is_peft_model(backbone) or not (name := str(getattr(backbone, "name_or_path", "") if is_loaded else backbone)):
        return None
    source = {"name": os.path.abspath(name) if os.path.isdir(name) else name, "subfolder": kwargs.get("subfolder")}
    if not (is_loaded or os.path.exists(name)):
        fetching = {key: value for key, value in (_place(kwargs) | hub).items() if key != "force_download"}
        path = find_file(name, CONFIG_NAME, **fetching) or find_file(name, ADAPTER_CONFIG_NAME, **fetching)
        source["revision"] = extract_commit_hash(path, None) or kwargs.get("revision")
    return {key: value for key, value in source.items() if value}


def _load(name: str | os.PathLike[str], kwargs: dict[str, Any], hub: dict[str, Any], whole: bool = False) -> Any:
    """Loads a stock model. Unless it is to be `whole`, Transformers may leave out what does not read text."""
    place = _place(kwargs)
    if not kwargs.keys() & {"config", "gguf_file"} and (base := base_of_adapter(name, **place, **hub)):
        rest = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
        # An adapter's tensors are named after the model that it was trained on.
        stock = _load(base[0], rest | base[1], hub, whole=_is_for_whole(name, place | hub))
        return merged(with_adapter(stock, name, **place, **hub))
    saved = {} if kwargs.keys() & {"config", "gguf_file"} else check_saved_config(name, **place, **hub)
    is_causal = saved.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto: Any = (
        AutoModelForImageTextToText if "text_config" in saved and (whole or not is_causal) else AutoModelForCausalLM
    )
    with naming_refusals(name):
        stock = auto.from_pretrained(name, **kwargs, **hub)
    if "text_config" in saved and "text_config" not in stock.config.sub_configs:
        parts = [key for key in saved if key.endswith("_config") and key not in ("text_config", "quantization_config")]
        say_left_out(saved["model_type"], [f"{key.removesuffix('_config')} model" for key in parts if saved[key]])
    return stock


def _is_for_whole(adapter: str | os.PathLike[str], hub: dict[str, Any]) -> bool:
    path = find_file(adapter, ADAPTER_SAFE_WEIGHTS_NAME, **hub) or find_file(adapter, ADAPTER_WEIGHTS_NAME, **hub)
    return path is not None and any(".language_model." in name for name in load_state_dict(path, map_location="meta"))


def own_backbone(
    backbone: str | os.PathLike[str] | nn.Module, kwargs: dict[str, Any], hub: dict[str, Any]
) -> PreTrainedModel:
    """Loads or copies a stock model, so that nobody else holds it. `kwargs` and `hub` are for `from_pretrained`."""
    if not isinstance(backbone, nn.Module):
        return language_model_of(merge_injected(_load(backbone, kwargs, hub)))
    inner = backbone.get_base_model() if is_peft_model(backbone) else backbone  # type: ignore[operator]
    if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
        raise ValueError(f"The backbone must be a causal LM with its output layer, got {type(inner).__name__}.")
    for name in kwargs.keys() - {"dtype", "attn_implementation"}:
        raise ValueError(f"{name}={kwargs[name]!r} is no setting of TiDARConfig, and the backbone is already loaded.")
    stock = copy.deepcopy(backbone)
    stock = language_model_of(merged(stock) if is_peft_model(stock) else merge_injected(stock))
    if (dtype := kwargs.get("dtype")) not in (None, "auto"):
        stock.config.dtype = dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        # As in `from_pretrained`, rotary frequencies stay in float32. Tables of positions do not.
        tables = [own for own in stock.buffers() if own.ndim > 1 and own.is_floating_point()]
        for weight in (*stock.parameters(), *tables):
            weight.data = weight.data.to(dtype)
    if attention := kwargs.get("attn_implementation"):
        stock.set_attn_implementation(attention)
    return stock
