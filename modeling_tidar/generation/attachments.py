"""Finds what a user has attached to a model: hooks, replaced or patched code, and modules of their own.

Such code expects the forwards of stock `generate`: a prompt, and then one token at a time. In a step with guesses and
masks it would act on other positions, or more often. So a model that carries any is decoded as stock decodes it.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..backbone.origins import OURS, is_from, wrappers_of
from ..internals import attention_of, has_global_hooks, hooks_of, offloading_hooks_of
from ..model.parts import ModelParts

# These packages' layers and wrappers treat all positions alike, as adapters, quantized layers and offloading do.
_LIBRARIES = frozenset(
    {OURS, "torch", "transformers", "kernels", "accelerate", "peft", "trl", "bitsandbytes", "torchao"}
)
# Their hooks record outputs or compute a weight. Those of the other libraries pass arguments for each row.
_HOOKING_LIBRARIES = frozenset({OURS, "torch", "transformers"})


@functools.cache
def _functions_in(module: ModuleType) -> list[str]:
    """Returns the names of the functions that a module's source defines, such as `apply_rotary_pos_emb`."""
    return re.findall(r"^def (\w+)", inspect.getsource(module), re.MULTILINE)


def _patch_in(kind: type, packages: frozenset[str]) -> str | None:
    """Returns the name of a method of a module's class, or of a function beside it, that comes from elsewhere."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    functions = {f"{kind.__name__}.{name}": getattr(kind, name) for name in ("forward", "__call__")}
    if owner.__module__.startswith("transformers.models."):
        module = sys.modules[owner.__module__]
        functions |= {name: getattr(module, name, None) for name in _functions_in(module)}
        functions |= {f"{kind.__name__}.{name}": found for name, found in vars(owner).items() if callable(found)}
    return next((name for name, function in functions.items() if not is_from(function, packages)), None)


def attachment_of(model: ModelParts) -> str | None:
    """Describes something on the model that only stock decoding can honour, if there is any."""
    if has_global_hooks():
        return "a hook on all modules"
    stock = model.backbone.stock
    packages = _LIBRARIES | {type(stock).__module__.partition(".")[0]}
    is_quantized, kinds = hasattr(stock.config, "quantization_config"), dict[type, None]()
    for name, module in [("the model", model.whole), *stock.named_modules(prefix="backbone")]:
        # A runner calls the decoder and the output layer, and so passes by these two and their hooks, such as FSDP's.
        hooking = frozenset({OURS}) if module is model.whole or module is stock else _HOOKING_LIBRARIES
        if any(not is_from(hook, hooking) for hook in hooks_of(module)):
            return f"a hook on {name}"
        around = [module.forward, *offloading_hooks_of(module)] if "forward" in vars(module) else []
        if not all(is_from(wrapper, packages) for wrapper in around):
            return f"the replaced forward of {name}"
        if not (is_quantized and hasattr(module, "in_features")):  # A quantizer's layers may come from any package.
            kinds[type(module)] = None
    if patch := next(filter(None, (_patch_in(kind, packages) for kind in kinds)), None):
        return f"your own or patched code in {patch}"
    attention = ALL_ATTENTION_FUNCTIONS.get(attention_of(stock.config) or "eager")
    return None if is_from(attention, packages) else "an attention function of your own"


def autocast_of(model: nn.Module) -> Callable[[], Any]:
    """Returns what enters the autocast that training in mixed precision has left around a model's `forward`."""
    for wrapper in filter(inspect.isfunction, wrappers_of(vars(model).get("forward"))):
        for found in (cell.cell_contents for cell in wrapper.__closure__ or ()):
            if isinstance(found, torch.autocast):
                return functools.partial(torch.autocast, found.device, found.fast_dtype)
    return contextlib.nullcontext
