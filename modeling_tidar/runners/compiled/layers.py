"""A view of the decoder over packed weights, and the function that is compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ...backbone.attention_masks import AttentionMasks
from ...backbone.view import shallow_tree, twins_of, view_of
from .projections import Projection


@dataclass
class StepState:
    """What the projections and the attention of one view share during a forward.

    Attributes:
        is_mask: (slots,) True where the low-rank updates apply.
        store: The cache, (2 * layers, places, heads, capacity, width).
        fresh: The keys and values of the layers so far.
    """

    is_mask: Tensor | None = None
    store: Tensor | None = None
    fresh: list[Tensor] = field(default_factory=list)


class _Bound(nn.Module):
    """Gives a projection, which all views share, the `is_mask` of one view."""

    def __init__(self, projection: Projection, state: StepState) -> None:
        super().__init__()
        self.projection, self.state = projection, state

    def forward(self, hidden: Tensor) -> Sequence[Tensor]:
        return self.projection.forward(hidden, self.state.is_mask)


def packed_view(
    decoder: nn.Module, groups: list[tuple[str, ...]], projections: Sequence[Projection], state: StepState
) -> nn.Module:
    """Returns a view of `decoder` that computes `groups` with `projections`. Only `state` changes as it runs."""
    own = shallow_tree(decoder)
    for module in own.modules():
        vars(module)["tidar_state"] = state
    return view_of(twins_of(own), groups, [_Bound(projection, state) for projection in projections])


def decode(
    view: nn.Module,
    state: StepState,
    embeds: Tensor,
    positions: Tensor,
    is_mask: Tensor,
    seen: AttentionMasks,
    store: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the hidden states of all rows' slots in one line, and their (2 * layers, heads, slots, width) entries."""
    state.is_mask, state.store, state.fresh = is_mask, store, []
    hidden = view(inputs_embeds=embeds, position_ids=positions, attention_mask=seen, use_cache=False)[0]
    fresh = torch.stack(state.fresh)
    state.is_mask, state.store, state.fresh = None, None, []
    return hidden, fresh
