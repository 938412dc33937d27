"""What `optimize_for_generation` prepares once for a model, and all of its compiled runners share."""

import copy
import itertools
import types
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..backbone.attention_masks import AttentionMasks
from ..backbone.fingerprint import sample_weights
from ..backbone.view import RECORDING_FLAGS, is_plain_linear, shallow_tree
from ..drafter.parts import ModelParts
from ..internals import edits_of, mark_dynamic, mark_unbacked, set_attention
from .attention import ATTENTION
from .layers import StepState, decode, packed_view
from .projections import Projection, as_layer, best_projection


def _structure(weights: dict[str, Tensor]) -> list[object]:
    return [(name, id(weight), weight.shape, weight.dtype, weight.device) for name, weight in weights.items()]


def _contents(weights: dict[str, Tensor]) -> tuple[list[int], list[float]]:
    """Returns a value that changes when the weights do. The samples catch what the counts of edits miss."""
    samples = torch.cat(sample_weights(weights.values(), 16))
    return list(map(edits_of, weights.values())), samples.nan_to_num().tolist()


class Tuning:
    """The packed weights of one model, and its compiled step. Raises `NotImplementedError` where there can be none.

    `kind` is the form of projection with native products, where there is one.

    Attributes:
        is_native: Whether it uses that.
        decoder: A copy of the backbone's decoder that shares its weights, and uses our attention.
        groups: The names of its linear layers, by the input that they share.
        projections: One for each of `groups`.
        head_projections: One for the output layer, then those for the two products of the previous-token head.
        fixed_shapes: Whether steps are rounded up to a few shapes, which CUDA graphs replay.
        decode: The function `decode`, which `compile` replaces by its compiled form.
        empty_store: A cache without rows or entries. Its other sizes are zero too until the first step has run.
    """

    def __init__(self, model: ModelParts, kind: type[Projection] | None) -> None:
        backbone, drafter = model.backbone, model.drafter
        self.decoder = shallow_tree(backbone.decoder).eval()
        found = backbone.projection_groups()
        self.groups = drafter.updates.groups or found
        layers = [[self.decoder.get_submodule(name) for name in group] for group in self.groups]
        heads = [backbone.output_layer, *map(as_layer, drafter.head.parameters() if drafter.head else ())]
        are_plain = all(map(is_plain_linear, itertools.chain(heads, *layers)))
        if not are_plain or set(map(frozenset, self.groups)) != set(map(frozenset, found)):
            raise NotImplementedError("its layers are quantized or have adapters")
        if len({weight.device for weight in model.whole.parameters()}) > 1:
            raise NotImplementedError("its weights are on several devices")
        self.device, self.dtype = backbone.device, backbone.stock.dtype
        self.is_native = kind is not None and all(map(kind.takes, itertools.chain(heads, *layers)))
        kind = kind if kind and self.is_native else best_projection(self.device, self.dtype)
        updates = drafter.updates() or [None] * len(layers)
        self.projections = [kind(group, update) for group, update in zip(layers, updates, strict=True)]
        self.head_projections = [kind([layer], None) for layer in heads]
        config = copy.deepcopy(backbone.config)
        set_attention(config, ATTENTION)
        config.update(dict.fromkeys(RECORDING_FLAGS, False))
        for module in self.decoder.modules():
            vars(module).update({"config": config} if hasattr(module, "config") else {})
        self.fixed_shapes = self.device.type == "cuda"
        self.decode: Callable[..., tuple[Tensor, Tensor]] = decode
        self.empty_store = torch.empty(0, 0, 0, 0, 0, dtype=self.dtype, device=self.device)
        weights: dict[str, Tensor] = dict(model.whole.named_parameters())
        self._structure, self._contents = _structure(weights), _contents(weights)
        self._idle_views: list[tuple[nn.Module, StepState]] = []

    def lend_view(self, borrower: object) -> tuple[nn.Module, StepState]:
        """Returns a view of the decoder over the packed weights, and its state, for `borrower` alone while it lives.

        Views are used again, since building one takes as long as several steps.
        """
        try:
            lent = self._idle_views.pop()
        except IndexError:
            state = StepState()
            lent = packed_view(self.decoder, self.groups, self.projections, state), state
        weakref.finalize(borrower, self._idle_views.append, lent)
        return lent

    def compile(self) -> None:
        """Has the next step compile `decode`, once for all sizes."""
        # The compiler keeps its results with a function's code. This copy has results of its own, which serve one
        # model whose structure `refresh` has checked, so they need no guards: those cost a millisecond or two a step.
        own = types.FunctionType(decode.__code__.replace(), decode.__globals__)
        options: dict = {
            "guard_filter_fn": lambda guards: [False] * len(guards),
            "size_asserts": False,
            "triton.cudagraphs": self.fixed_shapes,
        }
        compiled = torch.compile(own, fullgraph=True, options=options)

        def first_step(view: nn.Module, state: StepState, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            _mark_sizes(*inputs)
            self.decode = compiled
            return compiled(view, state, *inputs)

        self.decode = first_step

    def refresh(self, model: nn.Module, always: bool = False) -> bool:
        """Packs the weights again if they have changed. Returns False if the compiled step no longer fits them."""
        weights: dict[str, Tensor] = dict(model.named_parameters())
        if _structure(weights) != self._structure:
            return False
        if (contents := _contents(weights)) != self._contents or always:
            for projection in self.projections + self.head_projections:
                projection.pack()
            self._contents = contents
        return True


def _mark_sizes(embeds: Tensor, positions: Tensor, is_mask: Tensor, seen: AttentionMasks, store: Tensor) -> None:
    """Tells the compiler which sizes vary. Those that it never computes with may also be 1."""
    for tensor, dim in ((embeds, 1), (positions, 1), (is_mask, 0)):
        mark_dynamic(tensor, dim)
    mark_unbacked(store, [1, 3])
    for mask in seen.values() if isinstance(seen, dict) else [seen]:
        mark_unbacked(mask, [0, 2, 3])
