"""The projections of the tuned path: a group's layers and its low-rank update as one product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .drafter import LowRank
from .kernel import PANEL, Arena, kernel_is_supported, load_kernel, pack
from .view import weight_of


class Slots:
    """What the projections and the attention of one step share."""

    def __init__(self, native: bool) -> None:
        self.native = native
        self.arena = Arena()
        self.is_mask: Any = None
        self.store: Any = None
        self.fresh: Any = None


class Projection(nn.Module):
    """The form for accelerators: it reads the model's own weights, and so takes no memory.

    `slots.is_mask`, (slots,), says where `update` applies.
    """

    def __init__(self, layers: Sequence[nn.Module], update: LowRank | None, slots: Slots) -> None:
        super().__init__()
        self.layers: Any = list(layers)
        self.update, self.slots = update, slots
        self.outputs = [len(weight_of(layer)) for layer in layers]
        self.weight: Any = None
        self.down: Any = None
        self.pack()

    def pack(self) -> None:
        """Reads the weights again."""

    def forward(self, hidden: Tensor) -> Sequence[Tensor]:
        outputs = [layer(hidden) for layer in self.layers]
        if self.update is None:
            return outputs
        changes = self.update(hidden * self.slots.is_mask[:, None])
        return [output + change for output, change in zip(outputs, changes, strict=True)]

    def _joined(self) -> tuple[Tensor, Tensor | None]:
        weights = [weight_of(layer).detach() for layer in self.layers]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        if all(layer.bias is None for layer in self.layers):
            return weight, None
        sized = zip(self.layers, self.outputs, strict=True)
        return weight, torch.cat(
            [weight.new_zeros(n) if layer.bias is None else layer.bias.detach() for layer, n in sized]
        )


class NativeProjection(Projection):
    """For bfloat16 on a CPU that our kernel supports."""

    def pack(self) -> None:
        weight, bias = self._joined()
        self.bias = None if bias is None else pad(bias.float(), (0, -len(bias) % PANEL))
        weights = [weight]
        if self.update is not None:
            down, up = self.update.down.detach(), self.update.up.detach()
            self.down = pack([down], self.slots.arena if self.down is None else self.down)
            weights.append(pad(up, (0, -len(down) % PANEL)))
        self.weight = pack(weights, self.slots.arena if self.weight is None else self.weight)

    def forward(self, hidden: Tensor) -> Sequence[Tensor]:
        is_mask = None if self.down is None else self.slots.is_mask
        output = torch.ops.tidar_native.linear(hidden, self.weight, self.bias, self.down, is_mask, sum(self.outputs))
        return [output] if len(self.outputs) == 1 else output.split(self.outputs, -1)


# The compiler takes oneDNN's own operator only with weights that are constants, which could never be packed again.
@torch.library.custom_op("tidar::packed_linear", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _packed_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden.contiguous(), weight, bias, "none", [], "")


_packed_linear.register_fake(lambda hidden, weight, bias: hidden.new_empty(*hidden.shape[:-1], weight.shape[0]))


class OneDnnProjection(Projection):
    """For other CPUs and dtypes. The input is [x, x down] on masks and [x, 0] on tokens, and the weight [W, up]."""

    def pack(self) -> None:
        weight, self.bias = self._joined()
        if self.update is not None:
            self.down = self.update.down.detach().to(weight.dtype, copy=True)
            weight = torch.cat([weight, self.update.up.detach().to(weight.dtype)], dim=1)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def forward(self, hidden: Tensor) -> Sequence[Tensor]:
        if self.down is not None:
            # The compiler fuses a multiply and a sum. A product of its own would cost more in its call than its work.
            low = (hidden[..., None, :].float() * self.down.float()).sum(-1) * self.slots.is_mask[:, None]
            hidden = torch.cat([hidden, low.to(hidden.dtype)], dim=-1)
        output = torch.ops.tidar.packed_linear(hidden, self.weight, self.bias)
        return output.split(self.outputs, -1)


def as_layer(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    return layer


def best_projection(device: torch.device, dtype: torch.dtype) -> type[Projection]:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return Projection
    if dtype == torch.bfloat16 and kernel_is_supported():
        load_kernel()
        return NativeProjection
    packs = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return OneDnnProjection if packs else Projection
