"""The compiled runner on a CPU: the plain runner's step, on the packed weights and the compiled code of a `Tuning`."""

import functools

import torch
from torch import Tensor

from ...backbone.attention_masks import AttentionMasks, map_masks
from ...backbone.output_head import OutputHead
from ...drafter.parts import ModelParts
from ...drafting.plan import Plan
from ...engine.schedule import SHORT_PROMPTS
from ..cache import KVCache
from ..forward import Layers, PaddedOutput, PaddedPlan
from ..plain import PlainRunner
from ..tensor_block import Corrector
from .tuning import Tuning


class _PackedLayers:
    """The layers of a `Tuning`, with a view of their own, so that runners in several threads share no state."""

    def __init__(self, model: ModelParts, tuning: Tuning) -> None:
        self.tuning = tuning
        self.view, self.state = tuning.lend_view(self)
        self.products = [lambda x, own=own: own.forward(x.to(tuning.dtype), None)[0] for own in tuning.head_projections]
        self.output_head = OutputHead(model.backbone.config, model.backbone.output_layer, self.products[0])

    def decode(self, embeds: Tensor, seen: AttentionMasks | None, plan: PaddedPlan) -> tuple[Tensor, list[Tensor]]:
        assert seen is not None
        tuning, (rows, slots, _) = self.tuning, embeds.shape
        is_mask = (torch.arange(slots, device=embeds.device) >= plan.ids.shape[1]).repeat(rows)
        seen = map_masks(lambda mask: (mask == 0).mT.contiguous(), seen)
        embeds, positions = embeds.flatten(0, 1)[None].clone(), plan.layout.slot_positions.flatten()[None].clone()
        hidden, fresh = tuning.decode(self.view, self.state, embeds, positions, is_mask, seen, plan.stores[0])
        return hidden.view(rows, slots, -1), [fresh.unflatten(2, (rows, slots)).transpose(1, 2)]


class CompiledRunner(PlainRunner):
    """Keeps the cache of all layers in one tensor, and reads long prompts on the stock layers."""

    name = "compiled"

    def __init__(self, model: ModelParts, tuning: Tuning) -> None:
        super().__init__(model)
        self.tuning, self.packed_layers = tuning, _PackedLayers(model, tuning)
        self.cache = KVCache([tuning.empty_store])
        if (head := model.drafter.head) is not None:
            products = self.packed_layers.products[1:]
            correct = functools.partial(head.forward, products=products) if tuning.is_native else head
            self.corrector = Corrector(model.backbone.embeddings, correct, self.packed_layers.output_head)

    def layers_for(self, plan: Plan) -> Layers:
        is_long = max(plan.roots) > 0 and len(plan.rows) * (max(plan.roots) + 1) > SHORT_PROMPTS
        return self.stock_layers if is_long else self.packed_layers

    def slots_for(self, layers: Layers, rows: int, slots: int) -> int:
        # The compiled code takes any number of slots but one.
        return slots if layers is self.stock_layers else max(slots, 3 - rows)

    def forward(self, plan: PaddedPlan, layers: Layers) -> PaddedOutput:
        with torch.autocast(self.device.type, enabled=False):  # The weights are packed for one dtype.
            return super().forward(plan, layers)
