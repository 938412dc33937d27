"""The projections of the compiled runner: a group's layers and its low-rank update as one product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...backbone.view import weight_of
from ...drafter.weights import LoRA
from ...internals import onednn_linear, onednn_pack, onednn_takes_bfloat16
from ...namespace import NAMESPACE


class Projection(nn.Module):
    """The form for accelerators: it reads the model's own weights, and so takes no memory."""

    def __init__(self, layers: Sequence[nn.Module], update: LoRA | None) -> None:
        super().__init__()
        self.layers, self.update = list(layers), update
        self.outputs = [len(weight_of(layer)) for layer in layers]
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        self.down: Tensor | None = None
        self.pack()

    @classmethod
    def takes(cls, layer: nn.Module) -> bool:
        """Whether this form can compute a layer."""
        return True

    def pack(self) -> None:
        """Reads the weights again."""

    def forward(self, hidden: Tensor, is_mask: Tensor | None) -> Sequence[Tensor]:
        """Returns the output of each layer. `is_mask`, (slots,), says where the update applies."""
        outputs = [layer(hidden) for layer in self.layers]
        if self.update is None or is_mask is None:
            return outputs
        changes = self.update(hidden)
        return [output + change.where(is_mask[:, None], 0) for output, change in zip(outputs, changes, strict=True)]

    def _joined(self) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and the bias of one layer that gives the outputs of all."""
        weights = [weight_of(layer).detach() for layer in self.layers]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        biases: list[Tensor | None] = [getattr(layer, "bias", None) for layer in self.layers]
        if all(bias is None for bias in biases):
            return weight, None
        sized = zip(biases, self.outputs, strict=True)
        return weight, torch.cat([weight.new_zeros(n) if bias is None else bias.detach() for bias, n in sized])


def _finite(up: Tensor, dtype: torch.dtype) -> Tensor:
    """Once `up` is joined to the weight, tokens multiply it by zero, which would not remove a NaN or an infinity."""
    return up.detach().to(dtype).nan_to_num(0, 0, 0)


# The compiler takes oneDNN's own operator only with weights that are constants, which could never be packed again.
@torch.library.custom_op(f"{NAMESPACE}::packed_linear", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _packed_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_linear(hidden, weight, bias)


_packed_linear.register_fake(lambda hidden, weight, bias: hidden.new_empty(*hidden.shape[:-1], weight.shape[0]))


class OneDnnProjection(Projection):
    """For a CPU. The input is [x, x down] on masks and [x, 0] on tokens, and the weight [W, up]."""

    def pack(self) -> None:
        weight, self.bias = self._joined()
        if self.update is not None:
            self.down = self.update.down.detach().to(weight.dtype, copy=True)
            weight = torch.cat([weight, _finite(self.update.up, weight.dtype)], dim=1)
        self.weight = onednn_pack(weight)

    def forward(self, hidden: Tensor, is_mask: Tensor | None) -> Sequence[Tensor]:
        if self.down is not None and is_mask is not None:
            # The compiler fuses a multiply and a sum. A product of its own would cost more in its call than its work.
            low = (hidden[..., None, :].float() * self.down.float()).sum(-1).where(is_mask[:, None], 0)
            hidden = torch.cat([hidden, low.to(hidden.dtype)], dim=-1)
        output = getattr(torch.ops, NAMESPACE).packed_linear(hidden, self.weight, self.bias)
        return output.split(self.outputs, -1)


def as_layer(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    return layer


def best_projection(device: torch.device, dtype: torch.dtype) -> type[Projection]:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return Projection
    packs = dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_takes_bfloat16())
    return OneDnnProjection if packs else Projection
