"""Finds what keeps a model from the native runner. That runner calls no module, so it must know what each does."""

import re

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...backbone.origins import OURS, is_from
from ...internals import has_global_hooks, hooks_of, is_hooked, offloading_hooks_of, settings_of
from ...model.parts import ModelParts
from . import library
from .families import FAMILIES
from .weights.deferred import DeferredWeight
from .weights.packed import PackedWeight

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HOOKED = "has a hook, or its forward was replaced"
_PLAIN_LAYERS = (nn.Linear, Conv1D, nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.ModuleList, nn.Dropout, nn.SiLU, nn.ReLU)
# Around a model's `forward` these put autocast, or a way to compute their loss.
_TRAINERS = frozenset({OURS, "torch", "transformers", "accelerate", "trl"})
# Train mode changes what the known families compute only by settings with such names.
_NOISE = re.compile("dropout|jitter")


class DropoutError(NotImplementedError):
    """The model is in train mode, and so draws random numbers in its layers."""


def known_obstacle(model: ModelParts) -> str | None:
    """Returns any obstacle that shows without preparing the runner."""
    return obstacle_in_call(model) or obstacle_in_layers(model) or library.why_missing or None


def obstacle_in_call(model: ModelParts) -> str | None:
    """Looks at what surrounds the layers. This is quick."""
    if model.backbone.config.model_type not in FAMILIES:
        return f"it does not know {model.backbone.config.model_type} models"
    if model.backbone.device.type != "cpu":
        return f"it runs on a CPU, and the model is on {model.backbone.device}"
    if has_global_hooks():
        return "there are hooks on all modules"
    if is_hooked(model.whole) and not _is_only_wrapped_for_training(model.whole):
        return f"the model {HOOKED}"
    return f"backbone {HOOKED}" if is_hooked(model.backbone.stock) else None


def _is_only_wrapped_for_training(model: nn.Module) -> bool:
    has_own_hooks = all(is_from(hook, frozenset({OURS})) for hook in hooks_of(model))
    return has_own_hooks and not offloading_hooks_of(model) and is_from(vars(model).get("forward"), _TRAINERS)


def check_dropout(name: str, module: nn.Module) -> None:
    """Raises `DropoutError` if train mode changes what this module itself computes."""
    if not module.training:
        return
    rates = {key: value for key, value in settings_of(module).items() if _NOISE.search(key)}
    if isinstance(module, nn.Dropout):
        rates["dropout"] = module.p
    elif isinstance(dropout := getattr(module, "attn_dropout", None), nn.Dropout):
        rates["attn_dropout"] = dropout.p  # GPT-2's attention takes the rate from it, and goes by its own mode.
    for key, rate in rates.items():
        if isinstance(rate, int | float) and rate > 0:
            raise DropoutError(f"{name} is in train mode, with {key}={rate}. Call model.eval(), or set that to 0")


def obstacle_in_weight(name: str, weight: torch.Tensor) -> str | None:
    if type(weight) not in (nn.Parameter, PackedWeight, DeferredWeight) or not weight.is_cpu:
        return f"{name} is quantized, sharded or on another device"
    return None if weight.dtype in DTYPES else f"{name} is in {weight.dtype}"


def obstacle_in_layers(model: ModelParts) -> str | None:
    """Looks at each module and each weight."""
    homes = {type(model.backbone.stock).__module__, type(model.drafter).__module__, "transformers.activations"}
    if not type(model.backbone.stock).__module__.startswith("transformers.models."):
        return f"it does not know the class {type(model.backbone.stock).__name__}"
    for prefix, part in (("backbone", model.backbone.stock), ("drafter", model.drafter)):
        for name, module in part.named_modules(prefix=prefix):
            kind = type(module)
            if kind not in _PLAIN_LAYERS and kind.__module__ not in homes:
                advice = ". Merge and unload that adapter" if kind.__module__.startswith("peft.") else ""
                return f"it does not know {name}, a {kind.__module__}.{kind.__name__}{advice}"
            if is_hooked(module):
                return f"{name} {HOOKED}"
        for name, weight in part.named_parameters(prefix):
            if obstacle := obstacle_in_weight(name, weight):
                return obstacle
    return None
