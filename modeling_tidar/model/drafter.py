"""The weights that TiDAR adds to a backbone. They act on masks only, so they cannot change the AR logits."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu
from transformers import initialization

from ..backbone.adapter import Backbone
from ..backbone.view import shape_of
from ..configuration_tidar import TiDARConfig

# The name of a LoRA's tensor in any file: first what leads to the `MaskLoRAs`, then its name there.
_LORA_NAME = r"((?:(?:.*\.)?drafter\.(?:original_module\.|modules_to_save\.[^.]+\.)?)?updates\.)(.+)"


@dataclass(frozen=True)
class LoRA:
    """The LoRA of a group of linear layers that share their input."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (sum of outputs, rank)
    outputs: list[int]  # How many of the rows of `up` belong to each layer.

    def __call__(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Returns what to add to the output of each layer."""
        # The casts let a drafter train in float32 over a bfloat16 backbone, and lie on another device.
        return linear(linear(hidden, self.down.to(hidden)), self.up.to(hidden)).split(self.outputs, -1)


def _names_of(group: Sequence[str]) -> tuple[str, str]:
    """Returns the names of a group's `down` and `up`, such as "layers-0-mlp-gate_proj,up_proj-down"."""
    layers = ",".join([group[0], *(name.rpartition(".")[2] for name in group[1:])]).replace(".", "-")
    return f"{layers}-down", f"{layers}-up"


def layers_of(name: str) -> list[str]:
    """Returns the group of layers that one of `_names_of` stands for."""
    first, *siblings = name.rpartition("-")[0].replace("-", ".").split(",")
    parent, dot, _ = first.rpartition(".")
    return [first, *(parent + dot + sibling for sibling in siblings)]


class MaskLoRAs(nn.Module):
    """The LoRAs of all groups of layers. Each starts at zero.

    The tensors are named after their layers. They lie directly in this one module, since PEFT would take a module
    with such a name for one of its `target_modules`.
    """

    def __init__(self, backbone: Backbone, rank: int) -> None:
        super().__init__()
        self.groups = backbone.projection_groups() if rank else []
        self.outputs: dict[str, int] = {}
        for group in self.groups:
            for name in group:
                self.outputs[name], inputs = shape_of(backbone.decoder.get_submodule(name))
            outputs = sum(self.outputs[name] for name in group)
            down, up = _names_of(group)
            self.register_parameter(down, nn.Parameter(torch.empty(rank, inputs)))
            self.register_parameter(up, nn.Parameter(torch.empty(outputs, rank)))

    def reset_parameters(self) -> None:
        for lora in self.forward():
            initialization.normal_(lora.down, std=(3 * lora.down.shape[1]) ** -0.5)
            initialization.zeros_(lora.up)

    def forward(self) -> list[LoRA]:
        """Returns the LoRA of each of `groups`. Calling the module brings in weights that are offloaded."""
        loras = []
        for group in self.groups:
            down, up = (getattr(self, name) for name in _names_of(group))
            loras.append(LoRA(down, up, [self.outputs[name] for name in group]))
        return loras

    def renames(self, saved: Collection[str]) -> dict[str, str]:
        """Prepares to load tensors with the `saved` names, and returns the present name of each that has another.

        The names may be those in a drafter's file, a checkpoint or an adapter. Format 1 named a LoRA by its position:
        "3.down". Later formats list a group's layers in the order of the rows of `up`. Where that is not the order of
        the backbone's modules, this module takes on the saved order.
        """
        matches = filter(None, (re.fullmatch(_LORA_NAME, name) for name in saved))
        saved_loras = [(match[1], match[2]) for match in matches]
        self._take_order_from({name for _, name in saved_loras})
        by_position = {}
        for position, group in enumerate(self.groups):
            by_position[f"{position}.down"], by_position[f"{position}.up"] = _names_of(group)
        return {prefix + name: prefix + by_position[name] for prefix, name in saved_loras if name in by_position}

    def _take_order_from(self, saved: Collection[str]) -> None:
        """Puts each group's layers into the order in which the `saved` names have them, and renames its tensors."""
        groups = []
        for group in self.groups:
            saved_orders = (order for order in itertools.permutations(group) if _names_of(order)[1] in saved)
            groups.append(next(saved_orders, group))
        if groups == self.groups:
            return
        self.groups = groups
        names = [name for group in groups for name in _names_of(group)]
        for name, (old_name, weight) in zip(names, list(self.named_parameters()), strict=True):
            delattr(self, old_name)
            self.register_parameter(name, weight)


def renamed(weights: dict[str, Tensor], updates: MaskLoRAs) -> dict[str, Tensor]:
    """Returns a drafter's saved weights under their present names."""
    renames = updates.renames(weights)
    return {renames.get(name, name): weight for name, weight in weights.items()}


class PreviousTokenHead(nn.Module):
    """Corrects a mask's hidden state, given the token before it and the corrected state before it.

    It starts as no change. With a `reach`, the state before the first guess is the AR side's, and it guesses that many
    tokens past the last mask, or without a block. Zeros then stand for the mask's state.
    """

    def __init__(self, width: int, embedding_width: int, config: TiDARConfig) -> None:
        super().__init__()
        self.reach = config.head_reach
        head_width = config.head_width or 2 * width
        self.mix = nn.Parameter(torch.empty(head_width, 2 * width + embedding_width))
        self.out = nn.Parameter(torch.empty(width, head_width))

    def reset_parameters(self) -> None:
        initialization.normal_(self.mix, std=self.mix.shape[1] ** -0.5)
        initialization.zeros_(self.out)

    def products(self, dtype: torch.dtype) -> list[Callable[[Tensor], Tensor]]:
        return [functools.partial(linear, weight=weight.to(dtype)) for weight in (self.mix, self.out)]

    def forward(
        self,
        state: Tensor,
        state_before: Tensor,
        token_before: Tensor,
        products: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> Tensor:
        """`token_before` is an embedding. `products`, if given, do the multiplications by `mix` and by `out`."""
        mix, out = products or self.products(state.dtype)
        parts = [state, state_before, token_before.to(state)]
        if token_before.shape == state.shape:
            parts = [torch.stack(parts, -2)]  # One norm is quicker than three.
        normed = [rms_norm(part, part.shape[-1:], eps=1e-6).view(*state.shape[:-1], -1) for part in parts]
        return state + out(silu(mix(torch.cat(normed, -1))))


class Drafter(nn.Module):
    """An embedding for each mask of a block and, if asked for, LoRAs and the previous-token head."""

    def __init__(self, backbone: Backbone, config: TiDARConfig) -> None:
        super().__init__()
        width = backbone.output_layer.in_features
        embedding_width = backbone.embeddings.embedding_dim
        self.block_size = config.block_size
        self.vocabulary = config.draft_vocabulary
        self.mask_embeddings = nn.Embedding(config.block_size, embedding_width)
        self.updates = MaskLoRAs(backbone, config.drafter_rank)  # Saved files have the LoRAs under this name.
        self.head = PreviousTokenHead(width, embedding_width, config) if config.previous_token_head else None
        # 16 values of the last mask embedding at creation. While they match, the drafter is untrained.
        self.first_sample = config.untrained_sample

    @property
    def reach(self) -> int:
        return 0 if self.head is None else self.head.reach

    def sample(self) -> list[float] | None:
        """Returns 16 values of the last mask embedding, rounded so that a cast to bfloat16 keeps them."""
        weight = self.mask_embeddings.weight
        return weight[-1, :16].bfloat16().tolist() if is_at_hand(weight) else None

    @property
    def is_untrained(self) -> bool:
        """Whether it is known to have the weights that it was made with."""
        return self.first_sample is not None and self.first_sample == self.sample()

    def append_masks(self, tokens: Tensor, blocks: int) -> Tensor:
        """Returns the embeddings `tokens`, (rows, tokens, width), followed by those of `blocks` blocks."""
        if not blocks:
            return tokens
        masks = self.mask_embeddings(torch.arange(self.block_size, device=tokens.device))
        return torch.cat([tokens, masks.to(tokens).repeat(len(tokens), blocks, 1)], dim=1)


def initialize(module: nn.Module) -> bool:
    """Gives a module of a drafter its first weights. Returns False for a module of any other kind."""
    if isinstance(module, MaskLoRAs | PreviousTokenHead):
        module.reset_parameters()
        return True
    if isinstance(module, nn.Embedding):
        initialization.normal_(module.weight, std=0.02)
        return True
    return False


def is_at_hand(weight: Tensor) -> bool:
    """Whether a weight can be read. An offloaded one cannot, and a sharded one would wait for the other processes."""
    return not (weight.is_meta or hasattr(weight, "device_mesh"))


def first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    """Returns the name of the first tensor that holds a NaN or an infinity, if any does."""
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
