"""Puts quantized weights in the place of a backbone's linear layers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....internals import untie
from ....model.parts import ModelParts
from .. import library
from ..description import description_of
from ..matrices import Linear, Matrices
from .copy_cache import CopyCache, SavedCopy
from .packed import PackedWeight
from .pages import MappedFiles
from .quantizer import Quantizer


def _matrices_in(weight: Tensor, is_transposed: bool) -> list[Tensor]:
    """Returns the (outputs, inputs) views of a weight: one, or one for each expert."""
    return [part.T if is_transposed else part for part in (weight.detach() if weight.ndim == 3 else [weight])]


def rounded(weight: Tensor, is_transposed: bool, format: str, arena: Any) -> PackedWeight:
    """Quantizes a weight without balancing it."""
    matrices, cpp = Matrices(library.instruction_set()), library.cpp
    parts = (matrices.in_place(part) for part in _matrices_in(weight, is_transposed))
    copies = [arena.quantize(part, cpp.Format[format], cpp.Vector(), library.threads()) for part in parts]
    return PackedWeight.of(copies, weight.dtype, None, is_transposed, weight.ndim == 3)


class _Groups(Matrices):
    """Makes no projection, and notes which weights share their input. Routers are left out."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__(library.instruction_set())
        self._ids = set(map(id, stock.parameters()))
        self.groups: dict[int, list[tuple[Tensor, bool]]] = {}

    def projection(self, layers: Sequence[Linear], quantized: str | None = None) -> Any:
        if quantized != "exact" and id(layers[0].parameter) in self._ids:
            members = {id(layer.parameter): (layer.parameter, layer.weight.stride(1) != 1) for layer in layers}
            self.groups[id(layers[0].parameter)] = list(members.values())
        return library.cpp.Projection()


def groups_of(model: ModelParts) -> list[list[tuple[Tensor, bool]]]:
    """Returns the weights that may be quantized, with whether each is transposed. Those in a list share their input."""
    description_of(model, found := _Groups(model.backbone.stock), "int8")
    return list(found.groups.values())


def replace(stock: nn.Module, packed: dict[int, Tensor]) -> None:
    """Gives linear layers the weights in `packed`, by the ids of their old ones. Embeddings keep theirs."""
    for module in stock.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in packed and not isinstance(module, nn.Embedding):
                setattr(module, name, nn.Parameter(packed[id(weight)], requires_grad=False))


@torch.no_grad()
def pack(model: ModelParts, format: str, cache: CopyCache | None, prepare: Callable[[bool], None]) -> None:
    """Quantizes a backbone as `optimize_for_generation` would, and drops the originals, each as soon as it can.

    Then it calls `prepare`, with whether that has gone well for this copy before.
    """
    backbone, files, instructions = model.backbone, MappedFiles(), library.instruction_set()
    matrices, arena, packed = Matrices(instructions), library.cpp.Arena(), dict[int, Tensor]()
    # The output layer comes first, while there is most room for its original.
    groups = sorted(groups_of(model), key=lambda group: group[0][0] is not backbone.output_layer.weight)
    copy = cache.open(backbone.stock, format, instructions, files) if cache else contextlib.nullcontext(SavedCopy())
    with copy as saved:
        quantizer = Quantizer(backbone, instructions, files, saved)
        for group in groups:
            if len(left := [own for own in group if not isinstance(own[0], PackedWeight)]) < len(group):
                packed |= {id(weight): rounded(weight, is_transposed, format, arena) for weight, is_transposed in left}
                continue
            weights, made = [weight for weight, _ in group], []
            for views in zip(*(_matrices_in(*member) for member in group), strict=True):
                layers = list(zip(weights, views, strict=True))
                copies, scales = quantizer.copies(layers, list(map(matrices.in_place, views)), format, arena)
                made.append(copies)
            for (weight, is_transposed), own in zip(group, zip(*made, strict=True), strict=True):
                packed[id(weight)] = PackedWeight.of(own, weight.dtype, scales, is_transposed, weight.ndim == 3)
        replace(backbone.stock, packed)
        untie(backbone.stock, model.whole)
        prepare(has_passed := saved.has_passed)
        if not has_passed:
            saved.mark_passed()
