"""A TiDAR model, as the code below its class sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..backbone.adapter import Backbone
from .weights import Drafter


@dataclass(frozen=True)
class ModelParts:
    """`whole` is the model itself, which holds the other two and carries the user's hooks.

    `tune_view`, if given, makes a view of the decoder train faster. It gets the view and the decoder.
    `taps` are indices into Transformers' `hidden_states`, which runners return for a draft model.
    """

    whole: nn.Module
    backbone: Backbone
    drafter: Drafter
    tune_view: Callable[[nn.Module, Any], None] | None = None
    taps: tuple[int, ...] = ()
