"""The two operators that the compiler does not look into, so that one compiled step serves every shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ...backbone.view import weight_of
from ...namespace import NAMESPACE
from .attention import scale_of
from .layers import StepState
from .projections import Projection
from .shapes import MOST_SLOTS

ATTENTION = f"{NAMESPACE}_fixed_step"


# It does write to `whole`, but only the fresh entries, which nothing else in the compiled code reads. If the compiler
# knew, it might copy the cache.
@torch.library.custom_op(f"{NAMESPACE}::attention_in_place", mutates_args=())
def _attention(query: Tensor, fresh: Tensor, whole: Tensor, mask: Tensor, layer: int, scale: float) -> Tensor:
    """Returns (slots, heads, width) for a (heads, slots, width) query, with all rows' slots in a line.

    `fresh` stacks the keys and the values. `mask` is (rows, 1, a row's queries for one head of keys, keys).
    """
    (rows, _, _, keys), (heads, count, width) = mask.shape, query.shape
    slots = count // rows
    seen = whole[2 * layer : 2 * layer + 2, :rows].narrow(3, MOST_SLOTS - slots, keys)
    seen[:, :, :, :slots] = fresh.unflatten(2, (rows, slots)).transpose(1, 2)
    # Heads that share their keys go along the query axis. With a mask, SDPA's fast kernels cannot share them.
    query = query.unflatten(1, (rows, slots)).transpose(0, 1).reshape(rows, fresh.shape[1], -1, width)
    output = scaled_dot_product_attention(query, seen[0], seen[1], mask, scale=scale)
    return output.unflatten(2, (-1, slots)).permute(0, 3, 1, 2, 4).contiguous().view(count, heads, width)


_attention.register_fake(lambda query, *_: query.new_empty(query.shape[1], query.shape[0], query.shape[2]))


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    state: StepState = module.tidar_state  # type: ignore[assignment]
    state.fresh.append(fresh := torch.cat([key, value]))
    arguments = state.store, attention_mask, len(state.fresh) - 1, scale_of(query, kwargs)
    return getattr(torch.ops, NAMESPACE).attention_in_place(query[0].contiguous(), fresh, *arguments)[None], None


AttentionInterface.register(ATTENTION, _attend)


@torch.library.custom_op(f"{NAMESPACE}::updated_product", mutates_args=())
def _updated_product(hidden: Tensor, weights: list[Tensor], down: Tensor, up: Tensor, is_mask: Tensor) -> Tensor:
    """Returns the outputs of all `weights`, side by side. With an empty `is_mask`, the update costs no kernel."""
    output = hidden.new_empty(len(hidden), len(up))
    for weight, part in zip(weights, output.split(list(map(len, weights)), 1), strict=True):
        torch.mm(hidden, weight.T, out=part)
    if len(is_mask):
        output.addmm_((hidden @ down.to(hidden).T).mul_(is_mask[:, None]), up.to(hidden).T)
    return output


_updated_product.register_fake(lambda hidden, weights, down, up, _: hidden.new_empty(hidden.shape[0], up.shape[0]))


class FixedProjection(Projection):
    """Reads the model's own weights, and so sees every change of them."""

    def pack(self) -> None:
        self.weights = [weight_of(layer) for layer in self.layers]

    def forward(self, hidden: Tensor, is_mask: Tensor | None) -> Sequence[Tensor]:
        if (update := self.update) is None:
            return super().forward(hidden, None)
        product = getattr(torch.ops, NAMESPACE).updated_product
        output = product(hidden.reshape(-1, hidden.shape[-1]), self.weights, update.down, update.up, is_mask)
        parts = zip(output.view(*hidden.shape[:-1], -1).split(self.outputs, -1), self.layers, strict=True)
        return [part if layer.bias is None else part + layer.bias for part, layer in parts]  # type: ignore[operator]
