"""The backbone's decoder with our attention and projections, compiled once for all sizes."""

import copy
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backbone.attention_masks import AttentionMasks, map_masks
from ...backbone.obstacles import why_only_plain
from ...backbone.output_head import OutputHead
from ...backbone.view import RECORDING_FLAGS, View, is_plain_linear, shallow_tree
from ...drafting.head import TensorHead
from ...internals import mark_dynamic, mark_unbacked, set_attention
from ...model.drafter import LoRA
from ...model.parts import ModelParts
from .attention import ATTENTION, PassState, PassTensors
from .native_products import NativeProjection
from .projections import Projection

# From (1, slots, width) embeddings, (1, slots) positions and the rest, to (1, slots, width) hidden states and taps.
Decode = Callable[[Tensor, Tensor, AttentionMasks, PassTensors], Tensor]


def _decode(
    view: nn.Module, state: PassState, embeds: Tensor, positions: Tensor, seen: AttentionMasks, tensors: PassTensors
) -> Tensor:
    state.tensors, state.layer, state.inputs = tensors, 0, {}
    hidden = view(inputs_embeds=embeds, position_ids=positions, attention_mask=seen, use_cache=False)[0]
    del state.tensors  # It would keep the old cache buffers alive while they grow.
    taps, state.inputs = [state.inputs.get(tap, hidden) for tap in view.tidar_taps], {}  # type: ignore[union-attr]
    return torch.cat([hidden, *taps], -1) if taps else hidden


def _tap(layer: nn.Module, index: int) -> None:
    """Has a copy of a layer note its input. A hook would reach the original too."""
    stock_forward: Any = type(layer).forward

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.tidar_state.inputs[index] = hidden_states
        return stock_forward(self, hidden_states, *args, **kwargs)

    layer.__class__ = type(type(layer).__name__, (type(layer),), {"forward": forward})


def _projection(layers: Sequence[nn.Module], lora: LoRA | None = None) -> Projection:
    return (NativeProjection if all(map(NativeProjection.takes, layers)) else Projection)(layers, lora)


def _as_layer(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    return layer


def _project(projection: Projection, state: PassState, hidden: Tensor) -> Sequence[Tensor]:
    return projection.forward(hidden, state.tensors.is_mask)


class CompiledDecoder:
    """What all compiled runners of one model share. Raises `NotImplementedError` for a model that it cannot take.

    Attributes:
        projections: One for each group of linear layers that share an input.
    """

    def __init__(self, model: ModelParts) -> None:
        backbone, drafter = model.backbone, model.drafter
        if reason := why_only_plain(backbone):
            raise NotImplementedError(reason)
        if backbone.position_axes > 1 and getattr(model.whole, "tower", None):
            raise NotImplementedError("its images have positions with several axes")
        self._decoder, found = shallow_tree(backbone.decoder).eval(), backbone.projection_groups()
        self._groups = drafter.updates.groups or found
        layers = [[self._decoder.get_submodule(name) for name in group] for group in self._groups]
        are_plain = all(map(is_plain_linear, itertools.chain([backbone.output_layer], *layers)))
        if not are_plain or set(map(frozenset, self._groups)) != set(map(frozenset, found)):
            raise NotImplementedError("its layers are quantized or have adapters")
        if len({weight.device for weight in model.whole.parameters()}) > 1:
            raise NotImplementedError("its weights are on several devices")
        heads = [backbone.output_layer, *map(_as_layer, drafter.head.parameters() if drafter.head else ())]
        self.projections = list(itertools.starmap(_projection, itertools.zip_longest(layers, drafter.updates())))
        self._heads = [_projection([layer]) for layer in heads]
        vars(self._decoder)["tidar_taps"], count = model.taps, backbone.config.num_hidden_layers
        for index in set(model.taps) - {count}:
            lists = (module for module in self._decoder.modules() if isinstance(module, nn.ModuleList))
            _tap(next(modules for modules in lists if len(modules) == count)[index], index)
        config = copy.deepcopy(backbone.config)
        set_attention(config, ATTENTION)
        config.update(dict.fromkeys(RECORDING_FLAGS, False))
        for module in self._decoder.modules():
            vars(module).update({"config": config} if hasattr(module, "config") else {})

    def load(self) -> list[Tensor]:
        """Has the projections find their weights, and returns those of which they have made copies."""
        return [weight for projection in self.projections + self._heads for weight in projection.load()]

    def head_for(self, model: ModelParts) -> TensorHead:
        """Returns the output head and the previous-token head, on the native products where those take them."""
        backbone, head, layers = model.backbone, model.drafter.head, TensorHead(model)
        if all(isinstance(projection, NativeProjection) for projection in self._heads):
            output, *products = (lambda x, each=each: each.forward(x)[0] for each in self._heads)
            layers.output_head = OutputHead(backbone.config, backbone.output_layer, output)
            layers.correct = head and functools.partial(head.forward, products=products)
        return layers

    def new_view(self, decode: Callable[..., Tensor] = _decode) -> Decode:
        """Returns `decode` on a new view of the decoder, for one thread. Building it takes as long as several steps."""
        tree, state = shallow_tree(self._decoder), PassState()
        for module in tree.modules():
            vars(module)["tidar_state"] = state
        projections = [functools.partial(_project, projection, state) for projection in self.projections]
        return functools.partial(decode, View(tree).put_projections(self._groups, projections).root, state)


def compiled_decode() -> Callable[..., Tensor]:
    """Returns a function for `CompiledDecoder.new_view` that compiles in its first call, and never again."""
    # The compiler keeps its results with a function's code. Those of this copy serve one model, which is watched for
    # changes. So they need no guards, which cost a millisecond or two a step.
    twin = types.FunctionType(_decode.__code__.replace(), _decode.__globals__)
    options: dict = {"guard_filter_fn": lambda guards: [False] * len(guards), "size_asserts": False}
    compiled = torch.compile(twin, fullgraph=True, options=options)

    def decode(
        view: nn.Module, state: PassState, embeds: Tensor, positions: Tensor, seen: AttentionMasks, tensors: PassTensors
    ) -> Tensor:
        # Any call may be the first after a `torch.compiler.reset()`, so each says which sizes vary.
        for tensor, dim in ((embeds, 1), (positions, 1), (tensors.slot_pages, 0), *((kv, 0) for kv in tensors.buffers)):
            mark_dynamic(tensor, dim)
        mark_unbacked(tensors.is_mask, [0])
        mark_unbacked(tensors.table, [0, 1])
        map_masks(lambda mask: mark_unbacked(mask, [0, 2, 3]), seen)
        return compiled(view, state, embeds, positions, seen, tensors)

    return decode
