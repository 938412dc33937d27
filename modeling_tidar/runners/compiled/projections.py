"""The linear layers that share an input, and their LoRA, as one operator."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...backbone.view import weight_of
from ...model.drafter import LoRA
from ...namespace import NAMESPACE


@torch.library.custom_op(f"{NAMESPACE}::lora_product", mutates_args=())
def lora_product(hidden: Tensor, weights: list[Tensor], down: Tensor, up: Tensor, is_mask: Tensor) -> Tensor:
    """Returns the outputs of all `weights`, side by side. With an empty `is_mask`, the LoRA costs no kernel."""
    output = hidden.new_empty(len(hidden), len(up))
    for weight, part in zip(weights, output.split(list(map(len, weights)), 1), strict=True):
        torch.mm(hidden, weight.T, out=part)
    if len(is_mask):
        output.addmm_((hidden @ down.T).mul_(is_mask[:, None]), up.T)
    return output


lora_product.register_fake(lambda hidden, weights, down, up, _: hidden.new_empty(hidden.shape[0], up.shape[0]))


class Projection(nn.Module):
    """Computes a group of linear layers on any device. It reads the backbone's weights where they lie.

    Attributes:
        casts: Its copies of a LoRA in another dtype than the backbone's, each with its original.
    """

    def __init__(self, layers: Sequence[nn.Module], lora: LoRA | None) -> None:
        super().__init__()
        self.layers, self.lora = list(layers), lora
        self.outputs = [len(weight_of(layer)) for layer in layers]
        self.casts: list[tuple[Tensor, Tensor]] = []

    def load(self) -> list[Tensor]:
        """Finds the weights, and returns those of which it has made a copy that only another `load` renews."""
        self.weights = [weight_of(layer).detach() for layer in self.layers]
        if self.lora is not None:
            pairs = [(part.detach().to(self.weights[0]), part) for part in (self.lora.down, self.lora.up)]
            (self.down, _), (self.up, _) = pairs
            self.casts = [(cast, part) for cast, part in pairs if cast.dtype != part.dtype]
        return []

    def forward(self, hidden: Tensor, is_mask: Tensor | None = None) -> Sequence[Tensor]:
        """Returns the output of each layer. `is_mask`, (slots,), says where the LoRA applies, and may be empty."""
        if self.lora is None or is_mask is None:
            return [layer(hidden) for layer in self.layers]
        output = lora_product(hidden.reshape(-1, hidden.shape[-1]), self.weights, self.down, self.up, is_mask)
        parts = zip(output.view(*hidden.shape[:-1], -1).split(self.outputs, -1), self.layers, strict=True)
        return [part if layer.bias is None else part + layer.bias for part, layer in parts]  # type: ignore[operator]
