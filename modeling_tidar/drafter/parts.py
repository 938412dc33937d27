"""A TiDAR model, as the code below its class sees it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from ..backbone.adapter import Backbone
from .weights import Drafter


@dataclass(frozen=True)
class ModelParts:
    """`whole` is the model itself, which holds the other two and carries the user's hooks."""

    whole: nn.Module
    backbone: Backbone
    drafter: Drafter

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Switches dropout off for a while. Afterwards each module has the mode that it had."""
        training = [module for module in self.whole.modules() if module.training]
        self.whole.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True
