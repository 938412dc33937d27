"""The present names of tensors that were saved under others."""

import re
import warnings
from collections.abc import Collection, Mapping

from torch import nn

from ..model.drafter import Drafter
from ..vision.tower import Tower
from ..vision.weights import stored_name

_ADAPTED = "base_model.model."  # PEFT's prefix for the names of tensors.


def present_names(saved: Collection[str], backbone: nn.Module, drafter: Drafter) -> dict[str, str]:
    """Returns a TiDAR model's name for each of the `saved` tensors that has another.

    Those are the drafter's in an older format, and all in an adapter of the stock model, multimodal or not.
    """
    children = [name for name, _ in backbone.named_children()]
    stock_prefixes = tuple(f"{_ADAPTED}{child}." for child in children)
    our_prefixes = tuple(f"{_ADAPTED}backbone.{child}." for child in children)  # Mamba has a `backbone` too.
    renames = drafter.updates.renames(saved)
    for name in saved:
        text_only = re.sub(r"\.(language|text)_model\.", ".", name, count=1)
        if text_only.startswith(stock_prefixes) and not name.startswith(our_prefixes):
            renames[name] = text_only.replace(_ADAPTED, f"{_ADAPTED}backbone.", 1)
    return renames


def warn_of_unadapted_layers(renames: Mapping[str, str], model: nn.Module) -> None:
    """PEFT drops in silence the tensors for a layer that an adapter's `target_modules` name in another way."""
    adapted = {name.removeprefix(_ADAPTED).partition(".lora_")[0] for name in renames.values() if ".lora_" in name}
    lacking = [name for name, layer in model.named_modules() if name in adapted and not hasattr(layer, "lora_A")]
    if lacking:
        warnings.warn(
            f"This adapter has a LoRA for {len(lacking)} layers that its target_modules do not match, such as "
            f"{lacking[0]}. Those are left out. Correct the names in its adapter_config.json.",
            stacklevel=2,
        )


def warn_of_adapted_tower(saved: Collection[str], tower: Tower) -> None:
    """The tower is no module of the model, so an adapter's tensors for it find no place."""
    if any(name.startswith(_ADAPTED) and stored_name(name, tower.family) for name in saved):
        warnings.warn(
            "This adapter also changes the vision tower, and that part is left out. from_backbone(adapter) merges all.",
            stacklevel=2,
        )
