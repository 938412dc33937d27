"""The compiled runner: the plain runner's step, on the packed weights and the compiled code of a `Tuning`."""

import dataclasses
import functools

import torch
from torch import Tensor, nn

from ..backbone.attention_masks import AttentionMasks, map_masks
from ..backbone.output_head import OutputHead
from ..drafter.parts import ModelParts
from ..drafting.plan import Plan
from ..drafting.tree import Guess, Tree
from ..engine.cache import RowCache
from ..engine.forward import Layers, PaddedOutput, PaddedPlan, run_plan
from ..engine.plain import PlainRunner
from ..engine.probe import differ
from ..engine.schedule import SHORT_PROMPTS
from ..engine.tensor_block import Corrector
from .projections import Projection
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
        store = plan.stores[0] if plan.stores else tuning.empty_store
        embeds, positions = embeds.flatten(0, 1)[None].clone(), plan.layout.slot_positions.flatten()[None].clone()
        hidden, fresh = tuning.decode(self.view, self.state, embeds, positions, is_mask, seen, store)
        if tuning.fixed_shapes:
            fresh = fresh.clone()  # The next replay overwrites a graph's outputs.
        return hidden.view(rows, slots, -1), [fresh.unflatten(2, (rows, slots)).transpose(1, 2)]


class CompiledRunner(PlainRunner):
    """Keeps the cache of all layers in one tensor, and reads long prompts on the stock layers."""

    name = "compiled"

    def __init__(self, model: ModelParts, tuning: Tuning) -> None:
        super().__init__(model)
        self.tuning, self.packed_layers = tuning, _PackedLayers(model, tuning)
        self.cache = RowCache([tuning.empty_store] if len(tuning.empty_store) else [])
        if (head := model.drafter.head) is not None:
            products = self.packed_layers.products[1:]
            correct = functools.partial(head.forward, products=products) if tuning.is_native else head
            self.corrector = Corrector(model.backbone.embeddings, correct, self.packed_layers.output_head)

    def layers_for(self, plan: Plan) -> Layers:
        is_long = max(plan.roots) > 0 and len(plan.rows) * (max(plan.roots) + 1) > SHORT_PROMPTS
        return self.stock_layers if is_long else self.packed_layers

    def shape_for(self, layers: Layers, rows: int, slots: int, entries: int) -> tuple[int, int]:
        if layers is self.stock_layers:
            return slots, entries
        if self.tuning.fixed_shapes and self.cache.stores:
            return max(8, 1 << (slots - 1).bit_length()), self.cache.stores[0].shape[-2]
        # The compiled code takes any number of slots but one.
        return max(slots, 3 - rows), entries

    def forward(self, plan: PaddedPlan, layers: Layers) -> PaddedOutput:
        with torch.autocast(self.device.type, enabled=False):  # The weights are packed for one dtype.
            return super().forward(plan, layers)


@torch.no_grad()
def tune(model: ModelParts, kind: type[Projection] | None) -> Tuning:
    """Packs and compiles a model, and checks the result. Raises `RuntimeError` or `OSError` where that fails."""
    tuning = Tuning(model, kind)
    _check(model, tuning)
    tuning.compile()
    _check(model, tuning)
    return tuning


class _Unhooked(nn.Module):
    """Runs plans without the model's own `forward`, which Trainer may have left under autocast."""

    def __init__(self, model: ModelParts) -> None:
        super().__init__()
        self.model = model

    def forward(self, _plan: PaddedPlan, _layers: Layers) -> PaddedOutput:
        with torch.autocast(_plan.ids.device.type, enabled=False):
            return run_plan(self.model, _plan, _layers)


def _check(model: ModelParts, tuning: Tuning) -> None:
    """Compares two steps with the plain runner's, and learns the shape of the cache on the way.

    The first has no block, so that a drafter which gives NaN cannot hide a difference.
    """
    model = dataclasses.replace(model, whole=_Unhooked(model))
    guesses = [Guess(token % model.backbone.config.vocab_size) for token in (5, 6, 7)]
    compiled = CompiledRunner(model, tuning)
    logits = []
    for runner in (compiled, PlainRunner(model)):
        row = runner.open()
        (first,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [])))
        runner.keep([[0, 2]])
        (second,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [1])))
        logits.append([first.token_logits, torch.cat([second.token_logits, second.block(0).logits()])])
    if any(map(differ, *logits)):
        raise NotImplementedError("its compiled step gives other logits")
    tuning.empty_store = compiled.cache.stores[0][:, :0, :, :0].clone()
