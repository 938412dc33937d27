"""Gets the stock model that `from_backbone` converts."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..checks import check_has_config, check_layers

HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")


def unfrozen(stock: PreTrainedModel) -> PreTrainedModel:
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock


def check_saved_config(name: str | os.PathLike[str], **hub: Any) -> None:
    """Refuses a folder without a config, and a config with too many layers, before Transformers builds anything."""
    check_has_config(name, hub.get("subfolder"))
    check_layers(PreTrainedConfig.get_config_dict(name, **hub)[0])


def own_backbone(
    backbone: str | os.PathLike[str] | nn.Module, kwargs: dict[str, Any], hub: dict[str, Any]
) -> PreTrainedModel:
    """Loads or copies a stock model, so that nobody else holds it. `kwargs` and `hub` are for `from_pretrained`."""
    if not isinstance(backbone, nn.Module):
        if not kwargs.keys() & {"config", "gguf_file"}:
            place = {name: kwargs[name] for name in ("revision", "subfolder", "proxies") if name in kwargs}
            check_saved_config(backbone, **place, **hub)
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
