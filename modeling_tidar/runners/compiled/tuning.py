"""What `optimize_for_generation` prepares once for a model, and all of its compiled runners share."""

import copy
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...backbone.attention_masks import AttentionMasks
from ...backbone.fingerprint import sample_weights
from ...backbone.view import RECORDING_FLAGS, is_plain_linear, shallow_tree
from ...drafter.parts import ModelParts
from ...internals import edits_of, mark_dynamic, mark_unbacked, set_attention
from .attention import ATTENTION
from .layers import StepState, decode, packed_view
from .projections import Projection, as_layer, best_projection

_Lent = TypeVar("_Lent")


def _structure(model: nn.Module) -> list[object]:
    return [(name, id(own), own.shape, own.dtype, own.device) for name, own in model.named_parameters()]


def lend(idle: list[_Lent], make: Callable[[], _Lent], borrower: object) -> _Lent:
    """Takes a thing from `idle`, or makes one. It goes back when `borrower` is freed."""
    try:
        lent = idle.pop()
    except IndexError:
        lent = make()
    weakref.finalize(borrower, idle.append, lent).atexit = False
    return lent


class Tuning:
    """The packed weights of one model, and its compiled step. Raises `NotImplementedError` where there can be none.

    `kind` is the form of projection to prefer, such as that with native products.

    Attributes:
        is_native: Whether it uses that.
        decoder: A copy of the backbone's decoder that shares its weights, and uses our attention.
        groups: The names of its linear layers, by the input that they share.
        projections: One for each of `groups`.
        head_projections: One for the output layer, then those for the two products of the previous-token head.
        decode: The function `eager_decode`, which `compile` replaces by its compiled form.
        empty_store: A cache without rows or entries. `compile_checked` sets it.
    """

    attention: str = ATTENTION
    eager_decode: Any = staticmethod(decode)
    empty_store: Tensor

    def __init__(self, model: ModelParts, kind: type[Projection] | None) -> None:
        backbone, drafter = model.backbone, model.drafter
        if reason := backbone.why_only_plain():
            raise NotImplementedError(reason)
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
        set_attention(config, self.attention)
        config.update(dict.fromkeys(RECORDING_FLAGS, False))
        for module in self.decoder.modules():
            vars(module).update({"config": config} if hasattr(module, "config") else {})
        self.decode: Callable[..., Any] = self.eager_decode
        self._structure, self._contents = _structure(model.whole), self.contents(model.whole)
        self._idle_views: list[tuple[nn.Module, StepState]] = []

    def lend_view(self, borrower: object) -> tuple[nn.Module, StepState]:
        """Returns a view of the decoder over the packed weights, and its state, for `borrower` alone while it lives.

        Views are used again, since building one takes as long as several steps.
        """
        return lend(self._idle_views, self.new_view, borrower)

    def new_view(self) -> tuple[nn.Module, StepState]:
        return packed_view(self.decoder, self.groups, self.projections, state := StepState()), state

    def compile(self) -> None:
        """Has the next step compile `decode`, once for all sizes."""
        # The compiler keeps its results with a function's code. This copy has results of its own, which serve one
        # model whose structure `refresh` has checked, so they need no guards: those cost a millisecond or two a step.
        own = types.FunctionType(self.eager_decode.__code__.replace(), self.eager_decode.__globals__)
        options: dict = {"guard_filter_fn": lambda guards: [False] * len(guards), "size_asserts": False}
        compiled = torch.compile(own, fullgraph=True, options=options)
        tuning = weakref.proxy(self)  # A cycle would keep a GPU's memory until the next collection.

        def first_step(view: nn.Module, state: StepState, *inputs: Tensor) -> Any:
            _mark_sizes(*inputs)
            tuning.decode = compiled
            return compiled(view, state, *inputs)

        self.decode = first_step

    def refresh(self, model: nn.Module, always: bool = False) -> bool:
        """Packs the weights again if they have changed. Returns False if the compiled step no longer fits them."""
        if _structure(model) != self._structure:
            return False
        if (contents := self.contents(model)) != self._contents or always:
            self.pack()
            self._contents = contents
        return True

    def contents(self, model: nn.Module) -> object:
        """Returns a value that changes when the weights do. The samples catch what the counts of edits miss."""
        weights = list(model.parameters())
        return list(map(edits_of, weights)), torch.cat(sample_weights(weights, 16)).nan_to_num().tolist()

    def pack(self) -> None:
        for projection in self.projections + self.head_projections:
            projection.pack()


def _mark_sizes(embeds: Tensor, positions: Tensor, is_mask: Tensor, seen: AttentionMasks, store: Tensor) -> None:
    """Tells the compiler which sizes vary. Those that it never computes with may also be 1."""
    mark_dynamic(embeds, 1)
    mark_dynamic(positions, 1)
    if is_mask.is_floating_point():  # As a factor, it is empty in a step without masks.
        mark_unbacked(is_mask, [0])
    else:
        mark_dynamic(is_mask, 0)
    mark_unbacked(store, [1, 3])
    for mask in seen.values() if isinstance(seen, dict) else [seen]:
        mark_unbacked(mask, [0, 2, 3])
