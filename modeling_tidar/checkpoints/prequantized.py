"""Stock checkpoints that were published in MXFP4, as gpt-oss is, or in FP8, as Ministral 3 is.

Transformers computes with those through kernels from the Hub, which need Triton and mostly a GPU. It decides by what
the machine has, and not by where the model goes. On the CPU we have it widen them.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from .damage import check_none_missing
from .tensor_files import TensorFiles

_CONFIGS: dict[str, Any] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
BLOCKS, SCALES = "_blocks", "_scales"  # After the name of a weight in MXFP4, these name its two tensors.
_BLOCK_BYTES = 16
_FP8_TYPES = "F8_E4M3", "F8_E5M2"
_FP8_SCALES = "weight_scale_inv", "scale", "qscale_weight"  # The names that Transformers takes for a layer's scales.


def quantization_in(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `quantization_config` of a saved config, if that is of one of the two kinds."""
    found = config_dict.get("quantization_config") or (config_dict.get("text_config") or {}).get("quantization_config")
    return found if isinstance(found, dict) and found.get("quant_method") in _CONFIGS else {}


def goes_to_cpu(device_map: Any) -> bool:
    if device_map is None:
        return torch.get_default_device().type == "cpu"
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return not torch.accelerator.is_available()
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(str(device) in ("cpu", "disk") for device in devices)


def widening_options(quantization: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what to add to the `options` of `from_pretrained`. A model for a GPU is left to Transformers."""
    if not quantization or options.get("quantization_config") or not goes_to_cpu(options.get("device_map")):
        return {}
    return {
        "quantization_config": _CONFIGS[quantization["quant_method"]](dequantize=True),
        "use_kernels": options.get("use_kernels", False),
        "ignore_mismatched_sizes": True,  # `check_loaded` refuses those, by name.
    }


def check_tensors(name: str | os.PathLike[str], quantization: Mapping[str, Any], **hub: Any) -> None:
    """Raises `ValueError` if a weight lacks its scales, or they do not fit it. Only headers are downloaded."""
    files = TensorFiles(str(name), **hub)
    if quantization["quant_method"] == "mxfp4":
        fault = _fault_in_mxfp4(files.shapes())
    else:
        fault = _fault_in_fp8(files, quantization.get("weight_block_size"))
    if fault:
        raise ValueError(f"{str(name)!r} {fault}.")


def _fault_in_mxfp4(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    for weight in sorted({name.rpartition("_")[0] for name in shapes if name.endswith((BLOCKS, SCALES))}):
        blocks, scales = weight + BLOCKS, weight + SCALES
        if missing := {blocks, scales} - shapes.keys():
            return f"is damaged: it lacks the tensor {min(missing)}"
        if len(shapes[scales]) != 3 or shapes[blocks] != (*shapes[scales], _BLOCK_BYTES):
            return f"is damaged: {blocks} has the shape {shapes[blocks]}, and its scales have {shapes[scales]}"
    return None


def _fault_in_fp8(files: TensorFiles, block: list[int] | None) -> str | None:
    headers = files.headers()
    for name, (shape, dtype) in sorted(headers.items()):
        if dtype not in _FP8_TYPES or not name.endswith(".weight"):
            continue
        candidates = [name.removesuffix("weight") + ending for ending in _FP8_SCALES]
        if not (scales := next(filter(headers.__contains__, candidates), None)):
            return f"is damaged: it lacks the tensor {candidates[0]}"
        found = headers[scales].shape
        if not block:  # It has one scale, or a grid of them.
            is_grid = len(found) > 1 and all(
                count and size % count == 0 for size, count in zip(shape[-2:], found[-2:], strict=True)
            )
            if not (math.prod(found) == 1 or is_grid):
                return f"is damaged: {scales} has the shape {found}, and its weight has {shape}"
            continue
        sides = list(zip(shape[-2:], block, strict=True))
        grid = tuple(math.ceil(size / side) for size, side in sides)
        if found[-2:] != grid:
            return f"is damaged: {scales} has the shape {found}, and its weight needs {grid}"
        # Transformers gives each scale an equal share of the weight, which is wrong where the last block is short.
        if any(size > side and size % side for size, side in sides):
            return f"has {name} of the shape {shape}, in blocks of {tuple(block)}. Only whole blocks can be widened"
    return None


def check_loaded(name: str | os.PathLike[str], stock: PreTrainedModel, loading_info: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless all of a model's weights are right."""
    check_none_missing(name, loading_info["missing_keys"])
    # Transformers 5.17 compares no shapes in a quantized model.
    weights = stock.state_dict()
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in type(stock)(stock.config).state_dict().items()}
    mismatched = [(key, weights[key].shape, shape) for key, shape in shapes.items() if weights[key].shape != shape]
    mismatched += loading_info["mismatched_keys"]
    if mismatched:
        weight, found, needed = min(mismatched)
        raise ValueError(f"{str(name)!r} is damaged: {weight} has the shape {tuple(found)}, not {tuple(needed)}.")
    for scales in sorted(loading_info["unexpected_keys"]):
        if scales.endswith("_scale_inv") and scales.removesuffix("_scale_inv") in weights:
            raise ValueError(f"{str(name)!r} has the tensor {scales}, which this version of Transformers cannot apply.")
