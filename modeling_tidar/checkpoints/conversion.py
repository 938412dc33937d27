"""Gets the stock model that `from_backbone` converts: it reads one from its files, or copies one that is loaded."""

import copy
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import GENERATION_CONFIG_NAME

from ..internals import forget_renaming
from . import nemotron, prequantized
from .damage import check_no_tidar_weights, naming_damage
from .downloads import Name, loading
from .resolving import ModelFiles, resolve_repository
from .wrappers import language_model_of, merged, say_left_out, tensors_of_adapter, with_adapter

LoadingInfo = dict[str, Any]  # What `output_loading_info` gives.
# Takes an Auto class, the files, the options of `from_pretrained`, and the names of the modules with an adapter.
Reader = Callable[[Any, ModelFiles, dict[str, Any], Collection[str]], tuple[PreTrainedModel, LoadingInfo]]


def read_whole(
    auto_class: Any, files: ModelFiles, options: dict[str, Any], adapted: Collection[str]
) -> tuple[PreTrainedModel, LoadingInfo]:
    return auto_class.from_pretrained(files.name, **options | {"output_loading_info": True})


class Stock(NamedTuple):
    """A stock model, with any adapter merged.

    Attributes:
        backbone: Its causal LM.
        whole: That, or the multimodal model around it.
        loading_info: What was found in its files.
    """

    backbone: PreTrainedModel
    whole: PreTrainedModel
    loading_info: LoadingInfo


def nothing_missing() -> LoadingInfo:
    return {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}


def read_backbone(files: ModelFiles, options: dict[str, Any], reader: Reader = read_whole) -> Stock:
    """Returns the model in these files. `options` are for `from_pretrained`."""
    model, loading_info = _with_adapters(files, options, reader, adapted=set())
    whole = merged(model)
    backbone = language_model_of(whole)
    note_loaded_from(backbone, files.name, files.hub.get("subfolder"))
    return Stock(backbone, whole, loading_info)


def load_backbone(name: Name, options: dict[str, Any]) -> PreTrainedModel:
    """Does `read_backbone` for a folder or a Hub id."""
    return read_backbone(resolve_repository(name, options), options).backbone


def copy_backbone(model: nn.Module, attn_implementation: str | None) -> Stock:
    """Returns a copy of a loaded model, which nobody else holds."""
    whole = merged(copy.deepcopy(model))
    backbone = language_model_of(whole)
    if attn_implementation:
        backbone.set_attn_implementation(attn_implementation)
    return Stock(backbone, whole, nothing_missing())


def _with_adapters(
    files: ModelFiles, options: dict[str, Any], reader: Reader, adapted: set[str]
) -> tuple[Any, LoadingInfo]:
    """`adapted` has each part of the names of the tensors in the adapters that lie above these `files`."""
    if files.base is None:
        return _read_stock(files, options, reader, adapted)
    adapted = adapted | {part for name in tensors_of_adapter(files.name, **files.hub) for part in name.split(".")}
    base, loading_info = _with_adapters(files.base, options, reader, adapted)
    return merged(with_adapter(base, files.name, **files.hub)), loading_info


def _read_stock(
    files: ModelFiles, options: dict[str, Any], reader: Reader, adapted: set[str]
) -> tuple[PreTrainedModel, LoadingInfo]:
    name, config_dict, hub = files.name, files.config_dict, files.hub
    options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")} | hub
    if nemotron.is_nemotron(config_dict):
        nemotron.check_tensors(name, config_dict, **hub)
        options |= {"config": nemotron.stock_config(config_dict), "key_mapping": nemotron.KEY_MAPPING}
    quantization = prequantized.quantization_in(config_dict)
    widening = prequantized.widening_options(quantization, options)

    check_no_tidar_weights(name, config_dict, hub)
    with loading(name, (GENERATION_CONFIG_NAME,), hub), naming_damage(name, hub):
        if widening and not options.get("variant"):
            prequantized.check_tensors(name, quantization, **hub)
        stock, loading_info = reader(_auto_class_for(config_dict, adapted), files, options | widening, adapted)
        if widening:
            prequantized.check_loaded(name, stock, loading_info)
            vars(stock.config.get_text_config()).pop("quantization_config", None)
    check_no_tidar_weights(name, config_dict, hub)  # Those of a repository are at hand only now.

    if nemotron.is_nemotron(config_dict):
        forget_renaming(stock)
    if "text_config" in config_dict and "text_config" not in stock.config.sub_configs:
        say_left_out(config_dict["model_type"], _other_models_in(config_dict))
    return stock, loading_info


def _auto_class_for(config_dict: dict[str, Any], adapted: set[str]) -> Any:
    """Of some multimodal models Transformers loads the language model alone, but an adapter may name the whole."""
    has_causal_lm = config_dict.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if "text_config" in config_dict and (adapted & {"language_model", "visual"} or not has_causal_lm):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _other_models_in(config_dict: dict[str, Any]) -> list[str]:
    """Returns what a multimodal model has beside its language model, such as "vision model"."""
    keys = config_dict.keys() - {"text_config", "quantization_config"}
    return [f"{key.removesuffix('_config')} model" for key in keys if key.endswith("_config") and config_dict[key]]


def cast(stock: PreTrainedModel, dtype: Any) -> None:
    """Gives a loaded model the `dtype` that `from_pretrained` would have."""
    if dtype in (None, "auto"):
        return
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype)
    stock.config.dtype = dtype
    # Rotary frequencies stay in float32. Tables of positions do not.
    tables = [buffer for buffer in stock.buffers() if buffer.ndim > 1 and buffer.is_floating_point()]
    for weight in (*stock.parameters(), *tables):
        weight.data = weight.data.to(dtype)


def note_loaded_from(stock: nn.Module, name: Name, subfolder: str | None) -> None:
    repository = os.path.abspath(name) if os.path.isdir(name) else str(name)
    vars(stock)["tidar_loaded_from"] = os.path.join(repository, subfolder) if subfolder else repository


def loaded_from(stock: PreTrainedModel) -> str:
    """Returns where a model's weights came from. `name_or_path` names the base of an adapter or a checkpoint."""
    return vars(stock).get("tidar_loaded_from", str(stock.name_or_path))
