"""A TiDAR model, as the code below its class sees it."""

from dataclasses import dataclass

from torch import nn

from ..backbone.adapter import Backbone
from .drafter import Drafter


@dataclass(frozen=True)
class ModelParts:
    """`whole` is the model itself, which holds the other two and carries the user's hooks.

    `taps` are indices into Transformers' `hidden_states`, which runners return for a draft model.
    """

    whole: nn.Module
    backbone: Backbone
    drafter: Drafter
    taps: tuple[int, ...] = ()
