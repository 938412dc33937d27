"""From hidden states to logits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..internals import callable_alone
from .view import is_plain_linear


class OutputHead:
    """Turns hidden states into logits as the backbone does. `product`, if given, does the work of its `layer`."""

    def __init__(
        self, config: PreTrainedConfig, layer: nn.Linear, product: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.layer = layer
        self.product = product or callable_alone(layer)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.scale *= getattr(config, "lm_head_multiplier", 1)
        self._casts_inputs = getattr(config, "residual_in_fp32", False)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._finish(self.product(hidden.to(self.layer.weight.dtype) if self._casts_inputs else hidden))

    def restricted(self, ids: Tensor, dtype: torch.dtype | None = None) -> Callable[[Tensor], Tensor]:
        """Returns a head for the tokens `ids` alone, which reads only their rows of the weights, as `dtype`."""
        if not is_plain_linear(self.layer) or self.layer.weight.is_meta:
            return lambda hidden: self(hidden)[..., ids]
        weight = self.layer.weight.index_select(0, ids).to(dtype or self.layer.weight.dtype)
        bias = None if self.layer.bias is None else self.layer.bias[ids].to(weight)
        return lambda hidden: self._finish(nn.functional.linear(hidden.to(weight), weight, bias))

    def _finish(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits
