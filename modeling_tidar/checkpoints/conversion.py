"""Gets the stock model that `from_backbone` converts."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import GENERATION_CONFIG_NAME, extract_commit_hash

from ..checks import check_has_config, check_layers
from ..internals import forget_renaming
from . import nemotron, prequantized
from .damage import check_no_tidar_weights, naming_damage
from .downloads import find_file, hub_options_in, loading, naming_refusals, place_in
from .gguf.file import GgufFile
from .gguf.names import find_gguf
from .wrappers import (
    base_of_adapter,
    is_peft_model,
    language_model_of,
    merged,
    say_left_out,
    tensors_of_adapter,
    with_adapter,
)

Source = str | os.PathLike[str] | nn.Module
Report = dict[str, Any]


def check_saved_config(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """Returns a saved config, or that of an adapter's base model.

    Refuses a folder without one, and too many layers, before anything is built.
    """
    if not str(name).endswith(".json") and (path := find_gguf(name, hub)):
        return GgufFile(path).config.to_dict()
    if base := base_of_adapter(name, **hub):
        return check_saved_config(base[0], **hub_options_in(hub), **base[1])
    check_has_config(name, hub.get("subfolder"))
    with naming_refusals(name):
        settings = PreTrainedConfig.get_config_dict(name, **hub)[0]
    check_layers(settings)
    return settings


def settings_of(backbone: Source, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the model that `load_backbone` would return."""
    config, hub = getattr(backbone, "config", kwargs.get("config")), hub_options_in(kwargs) | place_in(kwargs)
    if isinstance(config, PreTrainedConfig) or isinstance(backbone, nn.Module):
        return config.to_dict() if isinstance(config, PreTrainedConfig) else {}
    return check_saved_config(config or backbone, **hub)


def config_of(backbone: Source, kwargs: dict[str, Any]) -> PreTrainedConfig:
    """The same as an object, with the defaults that a file leaves out. It runs no code from the backbone's files."""
    if isinstance(config := getattr(backbone, "config", None), PreTrainedConfig):
        return config
    if nemotron.is_nemotron(settings := settings_of(backbone, kwargs)):
        return nemotron.stock_config(settings)
    return AutoConfig.for_model(**settings)


def source_of(backbone: Source, kwargs: dict[str, Any]) -> dict[str, str] | None:
    """Returns where to find a backbone again: its folder, or its Hub id and the commit that was just loaded."""
    is_loaded = isinstance(backbone, nn.Module)
    if is_peft_model(backbone) or not (name := str(getattr(backbone, "name_or_path", "") if is_loaded else backbone)):
        return None
    source = {"name": os.path.abspath(name) if os.path.isdir(name) else name, "subfolder": kwargs.get("subfolder")}
    if not (is_loaded or os.path.exists(name)):
        hub: dict[str, Any] = hub_options_in(kwargs) | place_in(kwargs) | {"force_download": False}
        path = find_file(name, "config.json", "adapter_config.json", **hub)
        source["revision"] = extract_commit_hash(path, None) or kwargs.get("revision")
    return {key: value for key, value in source.items() if value}


def note_loaded_from(stock: nn.Module, name: str | os.PathLike[str], subfolder: str | None) -> None:
    place = os.path.abspath(name) if os.path.isdir(name) else str(name)
    vars(stock)["tidar_loaded_from"] = os.path.join(place, subfolder) if subfolder else place


def loaded_from(stock: PreTrainedModel) -> str:
    """Returns where a model's weights came from. `name_or_path` names the base of an adapter or a checkpoint."""
    return vars(stock).get("tidar_loaded_from", str(stock.name_or_path))


def _load(name: str | os.PathLike[str], kwargs: dict[str, Any], report: Report | None, whole: bool = False) -> Any:
    """Loads a stock model. Unless it is to be `whole`, Transformers may leave out what does not read text."""
    hub, has_config = hub_options_in(kwargs) | place_in(kwargs), "config" not in kwargs
    if has_config and (base := base_of_adapter(name, **hub)):
        # An adapter's tensors are named after the model that it was trained on.
        whole = any(".language_model." in key for key in tensors_of_adapter(name, **hub))
        rest = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
        return merged(with_adapter(_load(base[0], rest | base[1], report, whole), name, **hub))
    saved = check_saved_config(name, **hub) if has_config else {}
    if nemotron.is_nemotron(saved):
        nemotron.check_tensors(str(name), saved, **hub)
        kwargs = kwargs | {"config": nemotron.stock_config(saved), "key_mapping": nemotron.KEY_MAPPING}
    is_causal = saved.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    needs_whole = "text_config" in saved and (whole or not is_causal)
    auto_class = AutoModelForImageTextToText if needs_whole else AutoModelForCausalLM
    check_no_tidar_weights(name, saved, hub)
    with loading(name, (GENERATION_CONFIG_NAME,), hub), naming_damage(name, hub):
        stock = _read(auto_class, name, saved or settings_of(name, kwargs), kwargs, report)
    check_no_tidar_weights(name, saved, hub)  # Those of a repository are at hand only now.
    if nemotron.is_nemotron(saved):
        forget_renaming(stock)
    if "text_config" in saved and "text_config" not in stock.config.sub_configs:
        parts = [key for key in saved if key.endswith("_config") and key not in ("text_config", "quantization_config")]
        say_left_out(saved["model_type"], [f"{key.removesuffix('_config')} model" for key in parts if saved[key]])
    return stock


def _read(
    auto_class: Any, name: str | os.PathLike[str], saved: dict[str, Any], kwargs: dict[str, Any], report: Report | None
) -> Any:
    """Calls `from_pretrained`. For the CPU, that widens a model in MXFP4 or FP8, which must then be complete."""
    quantization = prequantized.quantization_in(saved)
    widening = prequantized.widening_options(quantization, kwargs)
    if not widening and report is None:
        return auto_class.from_pretrained(name, **kwargs)
    if widening and not kwargs.get("variant"):
        prequantized.check_tensors(name, quantization, **hub_options_in(kwargs), **place_in(kwargs))
    stock, found = auto_class.from_pretrained(name, **kwargs | widening, output_loading_info=True)
    if widening:
        prequantized.check_loaded(name, stock, found)
        vars(stock.config.get_text_config()).pop("quantization_config", None)
    if report is not None:
        report.update(found)
    return stock


def cast(stock: PreTrainedModel, dtype: Any) -> None:
    if dtype not in (None, "auto"):
        stock.config.dtype = dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        # As in `from_pretrained`, rotary frequencies stay in float32. Tables of positions do not.
        tables = [buffer for buffer in stock.buffers() if buffer.ndim > 1 and buffer.is_floating_point()]
        for weight in (*stock.parameters(), *tables):
            weight.data = weight.data.to(dtype)


def load_backbone(backbone: Source, kwargs: dict[str, Any], report: Report | None = None) -> PreTrainedModel:
    """Loads or copies a stock model, so that nobody else holds it. `kwargs` are for `from_pretrained`.

    `report` is updated with what `output_loading_info` gives.
    """
    if not isinstance(backbone, nn.Module):
        stock = language_model_of(merged(_load(backbone, kwargs, report)))
        note_loaded_from(stock, backbone, kwargs.get("subfolder"))
        return stock
    inner = backbone.get_base_model() if is_peft_model(backbone) else backbone  # type: ignore[operator]
    if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
        raise ValueError(f"The backbone must be a causal LM with its output layer, got {type(inner).__name__}.")
    for name in kwargs.keys() - {"dtype", "attn_implementation", *hub_options_in(dict.fromkeys(kwargs, True))}:
        raise ValueError(f"{name}={kwargs[name]!r} is no setting of TiDARConfig, and the backbone is already loaded.")
    stock = language_model_of(merged(copy.deepcopy(backbone)))
    cast(stock, kwargs.get("dtype"))
    if attention := kwargs.get("attn_implementation"):
        stock.set_attn_implementation(attention)
    return stock
