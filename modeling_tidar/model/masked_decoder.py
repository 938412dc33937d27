"""Runs a backbone's decoder with the drafter's LoRAs, without changing the backbone."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..backbone.attention_masks import AttentionMasks, for_attention
from ..backbone.chains import Chains
from ..backbone.mixers import mix, mixers_of
from ..backbone.view import RECORDING_FLAGS, Call, View
from ..internals import CACHE, attention_of, install_recording_hooks
from .drafter import LoRA
from .parts import ModelParts
from .training_attention import attend_by_products


@dataclass
class _Forward:
    """The forward that is running: its first `tokens` of `slots` slots are tokens, and get no LoRA."""

    tokens: int = 0
    slots: int = 0
    loras: list[LoRA] = field(default_factory=list)
    chains: Chains | None = None
    query_scale: Tensor | None = None
    moved: dict[int, LoRA] = field(default_factory=dict)

    def lora(self, group: int, hidden: Tensor) -> LoRA:
        """A LoRA may have another dtype or device than its layers. Generation converts it once."""
        lora = self.loras[group]
        if (lora.down.device, lora.down.dtype) == (hidden.device, hidden.dtype) or torch.is_grad_enabled():
            return lora
        if group not in self.moved:
            self.moved[group] = LoRA(lora.down.to(hidden), lora.up.to(hidden), lora.outputs)
        return self.moved[group]


class MaskedDecoder:
    """Runs the decoder on tokens followed by masks, and applies the LoRAs to the masks. It serves one thread.

    `options`, such as `output_hidden_states`, go to each of its forwards.
    """

    def __init__(self, model: ModelParts, **options: Any) -> None:
        self.backbone = model.backbone
        self.decoder = model.backbone.decoder
        self.loras = model.drafter.updates
        self.options = options
        if any(options.get(name) or getattr(self.decoder.config, name, False) for name in RECORDING_FLAGS):
            # Left to itself, each view would add the recording hooks again to the layers that all views share.
            install_recording_hooks(self.decoder)
        if attention_of(self.decoder.config) == "flex_attention":
            # Its kernel for few queries does not compile where they number over 128 for one KV head.
            self.options = {"kernel_options": {"FORCE_USE_FLEX_ATTENTION": True}} | options
        self._block_size = model.drafter.block_size
        self._temperature_tuned_layers = model.backbone.temperature_tuned_layers
        # The projections hold `_running` and not `self`, so that the view is freed without the garbage collector.
        self._running = _Forward()

    @functools.cached_property
    def _view(self) -> nn.Module:
        """The decoder with LoRAs, and with what some kinds of layer need to run masks."""
        projections = [
            functools.partial(_project, [self.decoder.get_submodule(name) for name in group], index, self._running)
            for index, group in enumerate(self.loras.groups)
        ]
        view = View(self.decoder).put_projections(self.loras.groups, projections)
        if self.decoder.training and torch.is_grad_enabled():
            attend_by_products(view.root, self.decoder)
        for name in self._temperature_tuned_layers:
            self._scale_queries_by_position(view, name)
        if self.backbone.is_recurrent:
            for name in mixers_of(self.decoder):
                self._run_mixer_on_chains(view, name)
        return view.root

    def _scale_queries_by_position(self, view: View, name: str) -> None:
        attention = view.module(name)
        vars(attention)["attn_temperature_tuning"] = False
        view.put(f"{name}.q_proj", Call(functools.partial(_scale, attention.get_submodule("q_proj"), self._running)))

    def _run_mixer_on_chains(self, view: View, name: str) -> None:
        with_loras = view.module(name)
        if hasattr(with_loras, "chunk_size"):
            # Mamba 2 pads each block to a chunk, at a cost that goes with its square. A GPU's kernels need 16.
            vars(with_loras)["chunk_size"] = max(16, 1 << (self._block_size - 1).bit_length())
        stock = self.decoder.get_submodule(name)
        view.put(name, Call(functools.partial(_mix, name, stock, with_loras, self._running)))

    def __call__(
        self,
        embeds: Tensor,
        tokens: int,
        positions: Tensor,
        seen: AttentionMasks | None,
        cache: Cache | None,
        ids: Tensor | None = None,
        chains: Chains | None = None,
    ) -> BaseModelOutputWithPast:
        """`embeds` is (rows, slots, width), and its first `tokens` slots are tokens. Without `seen` it is causal.

        Some backbones need the (rows, tokens) `ids` too, and those with recurrent layers need `chains`.
        """
        has_loras = tokens < embeds.shape[1] and bool(self.loras.groups)
        scales_queries = bool(self._temperature_tuned_layers)
        running = self._running
        running.tokens = tokens
        running.slots = embeds.shape[1]
        running.loras = self.loras() if has_loras else []
        running.chains = chains
        running.query_scale = self.backbone.query_scale(positions) if scales_queries else None
        decoder = self._view if has_loras or chains or scales_queries else self.decoder
        return decoder(
            inputs_embeds=embeds,
            position_ids=positions,
            attention_mask=None if seen is None else for_attention(self.backbone.config, seen),
            use_cache=cache is not None,
            return_dict=True,
            **{CACHE: cache},
            **self.backbone.inputs_by_id(ids, embeds.shape[1]),
            **self.options,
        )


def _scale(projection: nn.Module, running: _Forward, hidden: Tensor) -> Tensor:
    """Computes queries, scaled by their positions and not by the indices of their slots."""
    assert running.query_scale is not None
    queries = projection(hidden)
    return (queries * running.query_scale[..., None].to(queries.device)).to(queries.dtype)


def _mix(name: str, stock: nn.Module, with_loras: nn.Module, running: _Forward, hidden: Tensor) -> Tensor:
    """Runs a recurrent or convolutional layer: the `stock` one on the tokens, and its view on the masks."""

    def for_masks(blocks: Tensor, **options: Any) -> Tensor:
        whole_forward = running.tokens, running.slots
        running.tokens = 0
        running.slots = blocks.shape[1]
        try:
            return with_loras(blocks, **options)
        finally:
            running.tokens, running.slots = whole_forward

    assert running.chains is not None
    return mix(name, stock, for_masks, running.chains, hidden)


def _project(layers: list[nn.Module], group: int, running: _Forward, hidden: Tensor) -> list[Tensor]:
    """Returns the output of each of a group's layers, with their LoRA added at the masks."""
    if not running.loras:
        return [layer(hidden) for layer in layers]
    masks = hidden.reshape(-1, running.slots, hidden.shape[-1])[:, running.tokens :]
    changes = running.lora(group, hidden)(masks)
    outputs = [layer(hidden) for layer in layers]
    if running.tokens:
        changes = tuple(nn.functional.pad(change, (0, 0, running.tokens, 0)) for change in changes)
    return [output + change.reshape(output.shape) for output, change in zip(outputs, changes, strict=True)]
