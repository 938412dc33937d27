"""The present names of tensors that were saved under others."""

from collections.abc import Collection

from torch import nn

from ..model.drafter import Drafter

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
        text_only = name.replace(".language_model.", ".", 1)
        if text_only.startswith(stock_prefixes) and not name.startswith(our_prefixes):
            renames[name] = text_only.replace(_ADAPTED, f"{_ADAPTED}backbone.", 1)
    return renames
