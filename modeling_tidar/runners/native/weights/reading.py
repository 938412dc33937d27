"""Loads a stock model that is going to be quantized, so that its linear layers take no memory until then.

A weight that is mapped from its file costs nothing. But Transformers joins the experts of most mixtures, widens FP8,
and on Windows maps no file. So it gets deferred weights to do that with, which are read one at a time afterwards.
"""

import copy
import functools
import sys
from collections.abc import Collection
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype
from transformers.pytorch_utils import Conv1D
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from ....checkpoints import prequantized
from ....checkpoints.conversion import LoadingInfo
from ....checkpoints.downloads import find_file, has_file
from ....checkpoints.resolving import ModelFiles
from ....checkpoints.tensor_files import download_weights
from .deferred import DeferredWeight
from .mxfp4 import with_packed_experts
from .packed import PackedWeight
from .pages import MappedFiles
from .quantize import replace_weights

_FOR_AUTO_CLASS = "config", "code_revision"


def read_deferred(
    auto_class: Any, files: ModelFiles, options: dict[str, Any], adapted: Collection[str]
) -> tuple[PreTrainedModel, LoadingInfo]:
    """Does what `auto_class.from_pretrained` does with these `options`, but in the dtype of the model's config.

    An adapter is going to be merged into the modules that have the names `adapted`, such as "q_proj". Those are read.
    """
    options = options | {"dtype": "auto", "output_loading_info": True}
    paths = download_weights(files.name, _weight_files(options), files.hub) if _can_defer(files, options) else []
    if not paths:
        return auto_class.from_pretrained(files.name, **options)

    config, options = _config_and_rest(files, options)
    may_map = sys.platform != "win32" and not options.get("disable_mmap")  # On Windows, a mapping counts as memory.
    tensors: dict[str, Tensor] = {}
    for path in paths:
        tensors |= _in_safetensors(path, may_map) if path.endswith(".safetensors") else _in_pickle(path, may_map)
    is_mxfp4 = prequantized.quantization_in(files.config_dict).get("quant_method") == "mxfp4"
    if is_mxfp4 and config.model_type == "gpt_oss":
        options["dtype"] = config.dtype or torch.bfloat16
        tensors = with_packed_experts(tensors, options["dtype"])
        options.pop("quantization_config", None)
        vars(config).pop("quantization_config", None)
    options.setdefault("generation_config", _generation_config(files))

    model_class, config = _class_and_config(auto_class, config)
    stock, loading_info = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    stock.name_or_path = files.name
    stock.config.name_or_path = files.name
    _read_all_but(stock, _linear_weights(stock, adapted))
    return stock, loading_info


def _can_defer(files: ModelFiles, options: dict[str, Any]) -> bool:
    """Whether the model is no more than its config and its tensors, and stays on the CPU."""
    is_quantized = options.get("quantization_config") or files.config_dict.get("quantization_config")
    if is_quantized and not prequantized.quantization_in(files.config_dict):
        return False
    if options.get("trust_remote_code") and "auto_map" in files.config_dict:
        return False
    if "transformers_weights" in files.config_dict or not prequantized.goes_to_cpu(options.get("device_map")):
        return False
    return not has_file(files.name, ADAPTER_CONFIG_NAME, **files.hub)


def _weight_files(options: dict[str, Any]) -> list[str]:
    """Returns the names that the weights or their index may have, in the order in which Transformers looks."""
    names: list[str] = []
    if options.get("use_safetensors") is not False:
        names += SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
    if not options.get("use_safetensors"):
        names += WEIGHTS_NAME, WEIGHTS_INDEX_NAME
    if variant := options.get("variant"):
        return [f".{variant}.".join(name.rsplit(".", 1)) for name in names]
    return names


def _config_and_rest(files: ModelFiles, options: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Returns the model's config with the `options` that set its fields, and those that are left for the weights."""
    rest = {name: value for name, value in options.items() if name not in (*_FOR_AUTO_CLASS, *files.hub)}
    if isinstance(options.get("config"), PreTrainedConfig):
        return copy.deepcopy(options["config"]), rest
    for_weights = {name: rest.pop(name) for name in ("dtype", "quantization_config") if name in rest}
    config, unused = AutoConfig.from_pretrained(files.name, return_unused_kwargs=True, **rest, **files.hub)
    return config, for_weights | {name: value for name, value in rest.items() if name in unused}


def _class_and_config(auto_class: Any, config: PreTrainedConfig) -> tuple[Any, PreTrainedConfig]:
    """Chooses as the `auto_class` would, which takes no state dict. A causal LM may take only the config for text."""
    is_causal = auto_class is AutoModelForCausalLM
    mapping = MODEL_FOR_CAUSAL_LM_MAPPING if is_causal else MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in mapping:
        raise ValueError(f"{auto_class.__name__} of Transformers does not know {config.model_type} models.")
    model_class: Any = mapping[type(config)]
    if model_class.config_class is not config.sub_configs.get("text_config"):
        return model_class, config
    text_config = config.get_text_config()
    if quantization := getattr(config, "quantization_config", None):
        text_config.quantization_config = quantization
    return model_class, text_config


def _generation_config(files: ModelFiles) -> GenerationConfig:
    if find_file(files.name, GENERATION_CONFIG_NAME, **files.hub):
        return GenerationConfig.from_pretrained(files.name, **files.hub)
    return GenerationConfig.from_model_config(copy.deepcopy(files.config_dict))


def _in_safetensors(path: str, may_map: bool) -> dict[str, Tensor]:
    file = safe_open(path, "pt", backend="pread")
    mapped = load_state_dict(path) if may_map else {}
    tensors: dict[str, Tensor] = {}
    for name in list(file.keys()):
        header = file.get_slice(name)
        meta = torch.empty(header.get_shape(), dtype=str_to_torch_dtype[header.get_dtype()], device="meta")
        tensors[name] = DeferredWeight.like(meta, functools.partial(file.get_tensor, name), mapped.get(name))
    return tensors


def _in_pickle(path: str, may_map: bool) -> dict[str, Tensor]:
    """Such a file can only be mapped, so reading a tensor gives up its pages again."""
    mapped = load_state_dict(path)
    mapped_files = MappedFiles()

    def read(tensor: Tensor) -> Tensor:
        values = tensor.clone()
        mapped_files.release(nn.Parameter(tensor, requires_grad=False))
        return values

    return {
        name: DeferredWeight.like(tensor.to("meta"), functools.partial(read, tensor), tensor if may_map else None)
        for name, tensor in mapped.items()
    }


def _linear_weights(stock: nn.Module, adapted: Collection[str]) -> set[int]:
    """Returns the ids of the weights of linear layers and experts, but for those that are embeddings too."""
    linear: set[int] = set()
    embeddings: set[int] = set()
    for name, module in stock.named_modules():
        weights = list(module.parameters(recurse=False))
        if isinstance(module, nn.Embedding):
            embeddings.update(map(id, weights))
        elif name.rpartition(".")[2] in adapted:
            continue
        elif type(module) in (nn.Linear, Conv1D):
            linear.add(id(module.weight))
        elif hasattr(module, "is_transposed"):
            linear.update(id(weight) for weight in weights if weight.ndim == 3)
    return linear - embeddings


def _read_all_but(stock: nn.Module, waiting: set[int]) -> None:
    """Gives a model ordinary tensors, except for the weights with the ids `waiting` that would take memory."""
    originals: dict[int, Tensor] = {}
    for tensor in (*stock.parameters(), *stock.buffers()):
        if isinstance(tensor, DeferredWeight) and tensor.mapped is not None:
            originals[id(tensor)] = tensor.mapped
        elif isinstance(tensor, DeferredWeight) and id(tensor) not in waiting:
            originals[id(tensor)] = tensor.read()
        elif isinstance(tensor, PackedWeight) and id(tensor) not in waiting:
            originals[id(tensor)] = tensor.widened()
    replace_weights(stock, originals)
