"""The tuned path: the plain step over packed weights, compiled."""

import copy
import functools
import types
import warnings
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .attention import NAME
from .attention_masks import AttentionMasks, map_masks
from .costs import Costs, measure_costs
from .fingerprint import sample_weights
from .output_head import OutputHead
from .probe import differ
from .projections import NativeProjection, Slots, as_layer, best_projection
from .step import Step, StepOutput
from .tree import Guess, Tree
from .view import RECORDING_FLAGS, projection_groups, shallow_tree, view_of


def _run(
    decoder: Any, slots: Slots, embeds: Tensor, positions: Tensor, is_mask: Tensor, seen: AttentionMasks, store: Tensor
) -> tuple[Tensor, Tensor]:
    """What is compiled. Returns the hidden states, and the (2 * layers, heads, slots, width) keys and values."""
    slots.is_mask, slots.store, slots.fresh = is_mask, store, []
    hidden = decoder(inputs_embeds=embeds, position_ids=positions, attention_mask=seen, use_cache=False)[0]
    fresh = torch.stack(slots.fresh)
    slots.is_mask = slots.store = slots.fresh = None
    return hidden, fresh


def _structure(model: nn.Module) -> list[Any]:
    return [(id(weight), weight.shape, weight.dtype, weight.device) for weight in model.parameters()]


def _contents(model: nn.Module) -> tuple[list[int], list[float]]:
    """Changes when the weights do. Fused optimizers and edits of `.data` leave the version counters as they are."""
    versions = [0 if weight.is_inference() else weight._version for weight in model.parameters()]
    samples = [sample.float() for sample in sample_weights(model.parameters(), 16)]
    return versions, torch.cat(samples).nan_to_num().tolist()


class Tuning:
    """The packed weights of one model, its compiled step, and what that step costs."""

    costs: Costs

    def __init__(self, model: Any) -> None:
        decoder, drafter = shallow_tree(model.backbone.base_model).eval(), model.drafter
        groups = projection_groups(decoder)
        layers = [[decoder.get_submodule(name) for name in group] for group in groups]
        layers.append([model.get_output_embeddings()])
        layers += [[as_layer(weight)] for weight in (drafter.head.parameters() if drafter.head else ())]
        if any(type(layer) not in (nn.Linear, Conv1D) for group in layers for layer in group) or (
            drafter.groups and drafter.groups != groups
        ):
            raise NotImplementedError("its layers are quantized or have adapters")
        if len({weight.device for weight in model.parameters()}) > 1:
            raise NotImplementedError("its weights are on several devices")
        dtype = model.backbone.dtype
        kind = best_projection(model.device, dtype)
        self.slots = Slots(native=kind is NativeProjection)
        self.projections = [kind(group, update, self.slots) for group, update in zip_longest(layers, drafter.updates)]
        # The output layer, then the two products of the previous-token head.
        self.products = [lambda x, own=own: own.forward(x.to(dtype))[0] for own in self.projections[len(groups) :]]
        config = copy.deepcopy(model.backbone.config)
        config._attn_implementation_internal = NAME
        config.update(dict.fromkeys(RECORDING_FLAGS, False))
        for module in decoder.modules():
            vars(module).update(tidar_slots=self.slots, **{"config": config} if hasattr(module, "config") else {})
        self.decoder = view_of(decoder, groups, self.projections[: len(groups)])
        # CUDA graphs replay fixed shapes. The CPU code takes any, and so computes no slot in vain.
        self.fixed_shapes = model.device.type == "cuda"
        self.run: Any = _run
        self.empty_store = torch.empty(0, 0, 0, 0, 0, dtype=model.backbone.dtype, device=model.device)
        self._structure, self._contents = _structure(model), _contents(model)

    @classmethod
    @torch.no_grad()
    def build(cls, model: Any) -> Self | None:
        """Returns the tuning of `model`, checked against its plain step, or warns and returns None."""
        was_training = model.training
        model.eval()
        try:
            tuning = cls(model)
            tuning._check(model)
            tuning._compile()
            tuning._check(model)
            tuning.costs = measure_costs(tuning.new_step(model, 1), repeats=12)
        except (OSError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[0]
            warnings.warn(f"Cannot tune this model, so it runs the plain path: {reason}", stacklevel=4)
            return None
        finally:
            model.train(was_training)
        return tuning

    def _check(self, model: Any) -> None:
        """Compares a second step with the plain path's, and learns the shape of the cache on the way."""
        tree = Tree([Guess(token % model.config.vocab_size) for token in (5, 6, 7)], [-1, 0, 0], [1])
        outputs = []
        for step in (Step(model, 1), self.new_step(model, 1)):
            # Not through the model, whose `forward` Trainer may have left under autocast.
            with torch.autocast(model.device.type, enabled=False):
                step._forward([tree], [])
                step.keep([[0, 2]])
                outputs.append(step._forward([tree], []).logits)
        if differ(outputs[1], outputs[0]):
            raise NotImplementedError("its tuned step gives other logits")
        self.empty_store = step.cache.stores[0][..., :0, :].clone()

    def _compile(self) -> None:
        # The compiler keeps its results with a function's code. This copy has results of its own, which serve one
        # model whose structure `refresh` has checked, so they need no guards: those cost a millisecond or two a step.
        own = types.FunctionType(_run.__code__.replace(), _run.__globals__)
        options = {
            "guard_filter_fn": lambda guards: [False] * len(guards),
            "size_asserts": False,
            "triton.cudagraphs": self.fixed_shapes,
        }
        compiled = torch.compile(own, fullgraph=True, options=options)

        def first_run(*arguments: Any) -> Any:
            _mark_sizes(*arguments[2:])
            self.run = compiled
            return compiled(*arguments)

        self.run = first_run

    def refresh(self, model: Any, always: bool = False) -> bool:
        """Packs the weights again if they have changed. Returns False if the compiled step no longer fits them."""
        if _structure(model) != self._structure:
            return False
        if (contents := _contents(model)) != self._contents or always:
            for projection in self.projections:
                projection.pack()
            self._contents = contents
        return True

    def new_step(self, model: Any, rows: int) -> Step:
        return _TunedStep(model, rows, self)


class _TunedStep(Step):
    """Its cache is a single tensor, (2 * layers, rows, heads, capacity, width)."""

    def __init__(self, model: Any, rows: int, tuning: Tuning) -> None:
        super().__init__(model, rows)
        self.tuning = tuning
        self.head = OutputHead(model.backbone, tuning.products[0])
        if self.correct is not None and tuning.slots.native:
            self.correct = functools.partial(self.correct.forward, products=tuning.products[1:])
        if tuning.empty_store.shape[0]:
            self.cache.reserve([tuning.empty_store.expand(-1, rows, -1, -1, -1)])

    def adopt(self, fresh: list[Tensor], paddings: list[int]) -> None:
        self.cache.lengths = [fresh[0].shape[-2] - padding for padding in paddings]
        self.cache.reserve([])
        for store, part in zip(self.cache.stores[0], fresh, strict=True):
            for row, padding in enumerate(paddings):
                store[row, :, : self.cache.lengths[row]] = part[row, :, padding:]

    def _forward(self, trees: list[Tree], before_root: list[int]) -> StepOutput:
        with torch.autocast(self.device.type, enabled=False):  # The weights are packed for one dtype.
            return super()._forward(trees, before_root)

    def _shape(self, slots: int) -> tuple[int, int]:
        if self.tuning.fixed_shapes and self.cache.stores:
            return max(8, 1 << (slots - 1).bit_length()), self.cache.stores[0].shape[-2]
        # The compiled code takes any number of slots but one.
        return max(slots, 3 - len(self.cache.lengths)), max(self.cache.lengths)

    def _decode(
        self, embeds: Tensor, tokens: int, positions: Tensor, masks: AttentionMasks, entries: int
    ) -> tuple[Tensor, list[Tensor]]:
        tuning, (rows, slots, _) = self.tuning, embeds.shape
        is_mask = (torch.arange(slots, device=embeds.device) >= tokens).repeat(rows)
        seen = map_masks(lambda mask: (mask == 0).mT.contiguous(), masks)
        store = self.cache.stores[0] if self.cache.stores else tuning.empty_store
        embeds, positions = embeds.flatten(0, 1)[None].clone(), positions.flatten()[None].clone()
        hidden, fresh = tuning.run(tuning.decoder, tuning.slots, embeds, positions, is_mask, seen, store)
        if tuning.fixed_shapes:
            hidden, fresh = hidden.clone(), fresh.clone()  # The next replay overwrites a graph's outputs.
        return hidden.view(rows, slots, -1), [fresh.unflatten(2, (rows, slots)).transpose(1, 2)]


def _mark_sizes(embeds: Tensor, positions: Tensor, is_mask: Tensor, seen: AttentionMasks, store: Tensor) -> None:
    """Tells the compiler which sizes vary. Those that it never computes with may also be 1."""
    for tensor, dim in ((embeds, 1), (positions, 1), (is_mask, 0)):
        torch._dynamo.mark_dynamic(tensor, dim)
    torch._dynamo.decorators.mark_unbacked(store, [1, 3])
    for mask in seen.values() if isinstance(seen, dict) else [seen]:
        torch._dynamo.decorators.mark_unbacked(mask, [0, 2, 3])
