"""`Backbone`: a stock causal LM, as the rest of the package sees it."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .attention_masks import RECURRENT, layer_kinds
from .output_head import OutputHead
from .positions import Positions

# Siblings with these names read the same input, so one product can serve them all.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Layers below these names get a changing selection of slots, choose that selection, or read the whole cache.
_LEFT_ALONE = {"experts", "router", "gate", "kv_b_proj"}


class Backbone:
    """Wraps a stock causal LM. It holds no state, so make one where it is needed."""

    def __init__(self, stock: PreTrainedModel) -> None:
        self.stock = stock
        self.config = stock.config
        self.positions = Positions.of(stock.config)

    @property
    def decoder(self) -> PreTrainedModel:
        """The layers between the embeddings and the output layer."""
        decoder: Any = self.stock.base_model
        return getattr(decoder, "model", decoder) if decoder is self.stock else decoder  # Llama 4 names no base.

    @property
    def embeddings(self) -> nn.Embedding:
        return self.stock.get_input_embeddings()  # type: ignore[return-value]

    def embed(self, ids: Tensor) -> Tensor:
        """Returns the `inputs_embeds` that stand for `ids`."""
        embeds = self.embeddings(ids)
        return embeds * self.config.embedding_multiplier if self.config.model_type == "falcon_h1" else embeds

    @property
    def reads_ids(self) -> bool:
        """Whether each layer has an embedding of its own for a token, as in Gemma 4."""
        return bool(getattr(self.config, "hidden_size_per_layer_input", 0))

    @property
    def span_token(self) -> int:
        """The id whose embeddings the layers read at an image's tokens, if they `reads_ids`."""
        return (self.config.pad_token_id or 0) if self.reads_ids else 0

    @property
    def position_axes(self) -> int:
        """The axes of its rotary positions: one, or for M-RoPE time, height and width."""
        return 3 if hasattr(getattr(self.decoder, "rotary_emb", None), "mrope_section") else 1

    def inputs_by_id(self, ids: Tensor | None, slots: int) -> dict[str, Tensor]:
        """Returns what the decoder needs besides embeddings, for tokens with these `ids` and then masks."""
        if not self.reads_ids:
            return {}
        if ids is None:
            raise ValueError(f"{self.config.model_type} has embeddings in each layer, so it needs input_ids.")
        look_up: Any = self.decoder.get_per_layer_inputs
        found = look_up(ids, None) if "inputs_embeds" in inspect.signature(look_up).parameters else look_up(ids)
        return {"per_layer_inputs": nn.functional.pad(found, (0, 0, 0, 0, 0, slots - ids.shape[1]))}

    @property
    def is_recurrent(self) -> bool:
        """Whether it has recurrent or convolutional layers."""
        return bool(layer_kinds(self.config) & RECURRENT)

    @property
    def temperature_tuned_layers(self) -> list[str]:
        """The layers of attention that scale a query by the index of its slot, as some of Llama 4's do."""
        if not getattr(self.config, "attn_temperature_tuning", False):
            return []
        return [name for name, module in self.decoder.named_modules() if not getattr(module, "use_rope", True)]

    def query_scale(self, positions: Tensor) -> Tensor:
        """Returns the factor by which the `temperature_tuned_layers` scale the queries at these positions."""
        return torch.log1p(torch.floor((positions + 1.0) / self.config.floor_scale)) * self.config.attn_scale + 1

    @property
    def output_layer(self) -> nn.Linear:
        return self.stock.get_output_embeddings()

    @property
    def vocabulary(self) -> int:
        """The number of ids that the embeddings take. One that is wrapped, as by PEFT, does not always tell."""
        return getattr(self.embeddings, "num_embeddings", None) or self.stock.config.get_text_config().vocab_size

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are nowhere, and their hooks move the inputs."""
        return next((weight.device for weight in self.stock.parameters() if not weight.is_meta), torch.device("cpu"))

    def head(self) -> OutputHead:
        """Returns the function from the decoder's hidden states to logits."""
        return OutputHead(self.config, self.output_layer)

    def projection_groups(self) -> list[tuple[str, ...]]:
        """Returns the names of the decoder's linear layers, grouped by the input that they share."""
        groups: dict[str, list[str]] = {}
        for name, module in self.decoder.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and _LEFT_ALONE.isdisjoint(name.split(".")):
                parent, _, last = name.rpartition(".")
                leader = next((joined[0] for joined in _JOINED if last in joined), last)
                groups.setdefault(f"{parent}.{leader}", []).append(name)
        return list(map(tuple, groups.values()))

    @property
    def checkpoints_gradients(self) -> bool:
        return any(getattr(module, "gradient_checkpointing", False) for module in self.stock.modules())

    def router_loss(
        self, router_logits: Sequence[Tensor], tokens: Tensor, attention_mask: Tensor | None
    ) -> Tensor | None:
        """Returns the balancing loss of a mixture of experts, if it has one, over the `tokens` alone."""
        rows, length, _ = tokens.shape
        logits = tuple(layer.view(rows, -1, layer.shape[-1])[:, :length].flatten(0, 1) for layer in router_logits)
        balancing_loss = getattr(sys.modules[type(self.stock).__module__], "load_balancing_loss_func", None)
        if balancing_loss is None:
            return None
        return balancing_loss(logits, self.stock.num_experts, self.stock.num_experts_per_tok, attention_mask)


def unfrozen(stock: PreTrainedModel) -> PreTrainedModel:
    """Makes every weight of a model trainable that can be, and returns the model."""
    for weight in stock.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return stock
