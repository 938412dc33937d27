"""Finds what keeps a model from the native runner. That runner calls no module, so it must know what each does."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...internals import has_global_hooks, is_hooked
from ...model.parts import ModelParts
from . import library
from .families import FAMILIES
from .weights.deferred import DeferredWeight
from .weights.packed import PackedWeight

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_LAYERS = (nn.Linear, Conv1D, nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.ModuleList, nn.Dropout, nn.SiLU, nn.ReLU)


def known_obstacle(model: ModelParts) -> str | None:
    """Returns any obstacle that shows without preparing the runner."""
    return obstacle_in_call(model) or obstacle_in_layers(model) or library.why_missing or None


def obstacle_in_call(model: ModelParts) -> str | None:
    """Looks at what surrounds the layers. This is quick."""
    if model.backbone.config.model_type not in FAMILIES:
        return f"it does not know {model.backbone.config.model_type} models"
    if model.backbone.device.type != "cpu":
        return f"it runs on a CPU, and the model is on {model.backbone.device}"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if has_global_hooks():
        return "there are hooks on all modules"
    return _disturbance("the model", model.whole) or _disturbance("backbone", model.backbone.stock)


def _disturbance(name: str, module: nn.Module) -> str | None:
    # `resize_token_embeddings` leaves a new output layer in train mode, which means nothing to it.
    if module.training and type(module) not in (nn.Linear, nn.Embedding):
        return f"{name} is in train mode. Call model.eval()"
    return f"{name} has a hook, or its forward was replaced" if is_hooked(module) else None


def obstacle_in_layers(model: ModelParts) -> str | None:
    """Looks at each module and each weight."""
    homes = {type(model.backbone.stock).__module__, type(model.drafter).__module__, "transformers.activations"}
    if not type(model.backbone.stock).__module__.startswith("transformers.models."):
        return f"it does not know the class {type(model.backbone.stock).__name__}"
    for prefix, part in (("backbone", model.backbone.stock), ("drafter", model.drafter)):
        for name, module in part.named_modules(prefix=prefix):
            kind = type(module)
            if kind not in _PLAIN_LAYERS and kind.__module__ not in homes:
                return f"it does not know {name}, a {kind.__module__}.{kind.__name__}. Merge and unload any adapter"
            if disturbance := _disturbance(name, module):
                return disturbance
        for name, weight in part.named_parameters(prefix):
            if type(weight) not in (nn.Parameter, PackedWeight, DeferredWeight) or not weight.is_cpu:
                return f"{name} is quantized, sharded or on another device"
            if weight.dtype not in DTYPES:
                return f"{name} is in {weight.dtype}"
    return None
