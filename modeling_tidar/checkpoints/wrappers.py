"""Takes the stock causal LM out of a multimodal model, or out from under a PEFT adapter."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, is_peft_available

from ..backbone.adapter import Backbone
from ..internals import forget_adapter
from ..runners.probe import differ
from ..vision.families import FAMILIES
from .damage import naming_damage
from .downloads import find_file

_QUANTIZED = ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")


def say_left_out(model_type: str, parts: Iterable[str]) -> None:
    if model_type in FAMILIES:
        if parts := sorted(part for part in parts if "audio" in part):
            warnings.warn(f"Using this {model_type} without its {', '.join(parts)}. It reads no audio.", stacklevel=4)
    elif parts := sorted(parts):
        message = (
            f"Using only the language model of this {model_type}, without its {', '.join(parts)}. It reads only text."
        )
        warnings.warn(message, stacklevel=4)


@torch.no_grad()
def language_model_of(whole: Any) -> PreTrainedModel:
    """Returns the causal LM within a multimodal model, with the same weights. Any other model is returned as it is."""
    if "text_config" not in whole.config.sub_configs:
        return whole
    config, decoder, kind = whole.config.text_config, whole.get_decoder(), whole.config.model_type
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{kind} cannot be a TiDAR backbone: Transformers has no causal LM for its {config.model_type}."
        )
    ids, modes = torch.arange(1, 5, device=Backbone(whole).device)[None], whole.training
    expected = whole.eval()(input_ids=ids, use_cache=False).logits
    if decoder.get_output_embeddings() is not None:
        stock, decoder = decoder, Backbone(decoder).decoder
    else:
        config.tie_word_embeddings = whole.get_output_embeddings().weight is decoder.get_input_embeddings().weight
        with torch.device("meta"):
            stock = AutoModelForCausalLM.from_config(config)
        setattr(
            stock, next(name for name, child in stock.named_children() if child is Backbone(stock).decoder), decoder
        )
        stock.set_output_embeddings(whole.get_output_embeddings())
        stock.config = decoder.config
    is_empty, is_offloaded = (any(weight.is_meta for weight in part.parameters()) for part in (stock, decoder))
    if is_empty != is_offloaded or differ(stock.eval()(input_ids=ids, use_cache=False).logits, expected):
        raise ValueError(f"{kind} cannot be a TiDAR backbone: its language model alone gives other logits.")
    stock.generation_config, stock.name_or_path = whole.generation_config, whole.name_or_path
    stock.config.name_or_path, stock.config.dtype = whole.name_or_path, decoder.dtype
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if getattr(stock.config, name, None) is None:
            setattr(stock.config, name, getattr(whole.config, name, None))
    if quantization := getattr(whole.config, "quantization_config", None):
        stock.config.quantization_config = quantization
        vars(stock).update({name: vars(whole)[name] for name in _QUANTIZED if name in vars(whole)})
    used = set(stock.parameters())
    others = {name: set(part.parameters()) for name, part in whole.base_model.named_children()}
    say_left_out(kind, [name for name, weights in others.items() if weights and weights.isdisjoint(used)])
    return stock.train(modes)


def base_of_adapter(name: str | os.PathLike[str], **hub: Any) -> tuple[str, dict[str, str]] | None:
    """If a folder or repository holds a PEFT adapter and no model, returns its base model and that one's `revision`."""
    try:
        path = find_file(name, CONFIG_NAME, ADAPTER_CONFIG_NAME, **hub)
    except (HfHubHTTPError, HFValidationError):  # It names nothing, and loading it is going to say so.
        return None
    if path is None or not path.endswith(ADAPTER_CONFIG_NAME):
        return None
    settings = json.loads(Path(path).read_bytes())
    if not (base := settings.get("base_model_name_or_path")) or str(base) == str(name):
        raise ValueError(f"The adapter {str(name)!r} does not name its base model. Pass a PeftModel in its place.")
    return base, {"revision": settings["revision"]} if settings.get("revision") else {}


def tensors_of_adapter(name: str | os.PathLike[str], **hub: Any) -> list[str]:
    """Returns the names of an adapter's tensors."""
    path = find_file(name, "adapter_model.safetensors", "adapter_model.bin", **hub)
    with naming_damage(name, hub):
        return list(load_state_dict(path, map_location="meta")) if path else []


def with_adapter(base: nn.Module, name: str | os.PathLike[str], **hub: Any) -> nn.Module:
    """Returns the `PeftModel`. A tensor of the adapter that finds no place is an error."""
    if not is_peft_available():
        raise ImportError(f"{str(name)!r} is an adapter, which needs the package peft.")
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(base, str(name), **hub)
        except UserWarning as error:
            raise ValueError(f"The adapter {str(name)!r} does not fit its base model: {error!s:.300}") from None


def is_peft_model(model: object) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def merged(model: Any) -> PreTrainedModel:
    """Returns the stock model, with the adapter of a `PeftModel`, or one that Transformers loaded, in its weights."""
    if is_peft_model(model):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("An adapter that learns a prompt cannot be merged into a backbone.")
        model = model.merge_and_unload()
    if vars(model).pop("peft_config", None):
        for name, layer in reversed(list(model.named_modules())):
            if unload := getattr(layer, "unload_and_optionally_merge_module", None):
                model.set_submodule(name, unload(merge=True, safe_merge=False, adapter_names=None))
            elif hasattr(layer, "merge") and hasattr(layer, "get_base_layer"):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
        forget_adapter(model)
    return model
