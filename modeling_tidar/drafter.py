"""The weights that TiDAR adds to a backbone. They act on masks only, so they cannot change the AR logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu
from transformers import initialization

from .configuration_tidar import TiDARConfig
from .view import projection_groups, weight_of


class LowRank(nn.Module):
    """The low-rank update of one group of projections. It starts at zero."""

    def __init__(self, inputs: int, outputs: list[int], rank: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.down = nn.Parameter(torch.empty(rank, inputs))
        self.up = nn.Parameter(torch.empty(sum(outputs), rank))

    def reset_parameters(self) -> None:
        initialization.normal_(self.down, std=(3 * self.down.shape[1]) ** -0.5)
        initialization.zeros_(self.up)

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        # The casts let a drafter train in float32 over a bfloat16 backbone.
        return linear(linear(hidden, self.down.to(hidden.dtype)), self.up.to(hidden.dtype)).split(self.outputs, -1)


class PreviousTokenHead(nn.Module):
    """Corrects a slot, given the token before it and the corrected slot before it. It starts as no change."""

    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.empty(2 * width, 2 * width + embedding_width))
        self.out = nn.Parameter(torch.empty(width, 2 * width))

    def reset_parameters(self) -> None:
        initialization.normal_(self.mix, std=self.mix.shape[1] ** -0.5)
        initialization.zeros_(self.out)

    def forward(self, slot: Tensor, slot_before: Tensor, token_before: Tensor, products: Any = None) -> Tensor:
        """`products` stand in for those with `mix` and `out`."""
        mix, out = products or (functools.partial(linear, weight=w.to(slot.dtype)) for w in (self.mix, self.out))
        parts = [slot, slot_before, token_before.to(slot)]
        if token_before.shape == slot.shape:
            parts = [torch.stack(parts, -2)]  # One norm in place of three, in a step that counts its operators.
        normed = [rms_norm(part, part.shape[-1:], eps=1e-6).view(*slot.shape[:-1], -1) for part in parts]
        return slot + out(silu(mix(torch.cat(normed, -1))))


class Drafter(nn.Module):
    """A mask embedding for each slot and, as the config says, low-rank updates and the previous-token head."""

    def __init__(self, config: TiDARConfig, backbone: Any) -> None:
        super().__init__()
        decoder = backbone.base_model
        embedding_width = backbone.get_input_embeddings().embedding_dim
        self.mask_embeddings = nn.Embedding(config.block_size, embedding_width)
        self.groups = projection_groups(decoder) if config.drafter_rank else []
        self.updates = nn.ModuleList()
        for group in self.groups:
            shapes = [weight_of(decoder.get_submodule(name)).shape for name in group]
            self.updates.append(LowRank(shapes[0][1], [shape[0] for shape in shapes], config.drafter_rank))
        width = backbone.get_output_embeddings().in_features
        self.head = PreviousTokenHead(width, embedding_width) if config.previous_token_head else None

    def append_masks(self, tokens: Tensor, blocks: int) -> Tensor:
        """Returns the embeddings `tokens`, (rows, tokens, width), followed by those of `blocks` blocks."""
        if not blocks:
            return tokens
        slots = torch.arange(self.mask_embeddings.num_embeddings, device=tokens.device)
        return torch.cat([tokens, self.mask_embeddings(slots).to(tokens).repeat(len(tokens), blocks, 1)], dim=1)
