"""Quantizes a backbone's linear layers. All weights in int8 and int4 come from here, however they were read."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ....internals import untie
from ....model.parts import ModelParts
from .. import library
from .balance import Balance
from .copy_cache import CopyCache, SavedCopy
from .deferred import DeferredWeight, values_of
from .groups import LinearWeight, groups_of
from .packed import PackedWeight
from .pages import MappedFiles, release_freed_memory


class _Quantizer:
    """Reads a layer's quantized weights from `saved`. If they are not there, it makes them, and adds them to it."""

    def __init__(self, model: ModelParts, format: str, files: MappedFiles, saved: SavedCopy) -> None:
        self._backbone = model.backbone
        self._format = library.cpp.Format[format]
        self._files = files
        self._saved = saved
        self._instructions = library.instruction_set()
        self._arena = library.cpp.Arena()
        self._names = {id(weight): name for name, weight in model.backbone.stock.named_parameters()}

    @functools.cached_property
    def _balance(self) -> Balance:
        return Balance(self._backbone, self._instructions, self._files)

    def quantize(self, group: list[LinearWeight]) -> dict[int, PackedWeight]:
        """Takes weights that share their input, and returns their quantized copies by the ids of the parameters."""
        scales = self._column_scales(group)
        packed = {}
        for weight in group:
            matrices = self._read_matrices(weight, scales) or self._make_matrices(weight, scales)
            parameter = weight.parameter
            packed[id(parameter)] = PackedWeight.of(
                matrices, parameter.dtype, scales, weight.is_transposed, weight.is_stacked
            )
        return packed

    def _entry(self, weight: LinearWeight, part: str | int) -> str:
        return f"{self._names[id(weight.parameter)]}/{part}"

    def _column_scales(self, group: list[LinearWeight]) -> Tensor:
        entry = self._entry(group[0], "scales")
        scales = torch.empty(group[0].matrix_shape[1], dtype=torch.float32, device="cpu")
        if not self._saved.read(entry, scales.numpy()):
            scales.copy_(self._balance.scales([weight.parameter for weight in group]))
            self._saved.add(entry, scales.numpy())
        return scales

    def _read_matrices(self, weight: LinearWeight, scales: Tensor) -> list[Any] | None:
        if self._saved.is_new:  # Scales that were made again need not be those of the saved matrices.
            return None
        matrices = []
        for index in range(weight.matrix_count):
            vector = library.cpp.Vector(scales)
            matrix = self._arena.empty(self._instructions, self._format, *weight.matrix_shape, vector)
            if not self._saved.read(self._entry(weight, index), matrix.memory()):
                return None
            matrices.append(matrix)
        return matrices

    def _make_matrices(self, weight: LinearWeight, scales: Tensor) -> list[Any]:
        values = values_of(weight.parameter).detach()
        if weight.is_transposed:
            values = values.mT
        matrices = [self._rounded(matrix, scales) for matrix in values.view(weight.matrix_count, *weight.matrix_shape)]
        for index, matrix in enumerate(matrices):
            self._saved.add(self._entry(weight, index), matrix.memory())
        del values
        self._files.release(weight.parameter)
        if isinstance(weight.parameter, DeferredWeight):
            release_freed_memory()
        return matrices

    def _rounded(self, matrix: Tensor, scales: Tensor) -> Any:
        original = library.cpp.Matrix(self._instructions, matrix, False)
        return self._arena.quantize(original, self._format, library.cpp.Vector(scales), library.threads())


@contextlib.contextmanager
def _saved_copy(model: ModelParts, format: str, cache: CopyCache | None, files: MappedFiles) -> Iterator[SavedCopy]:
    if cache is None:
        yield SavedCopy()
    else:
        with cache.open(model.backbone.stock, format, library.instruction_set(), files) as saved:
            yield saved


@torch.no_grad()
def _quantize(model: ModelParts, format: str, files: MappedFiles, saved: SavedCopy) -> dict[int, PackedWeight]:
    output_weight = model.backbone.output_layer.weight
    # The output layer comes first, while there is most room for its original.
    groups = sorted(groups_of(model), key=lambda group: group[0].parameter is not output_weight)
    quantizer = _Quantizer(model, format, files, saved)
    packed: dict[int, PackedWeight] = {}
    for group in groups:
        if not isinstance(group[0].parameter, PackedWeight):
            packed |= quantizer.quantize(group)
    return packed


def quantized_copies(
    model: ModelParts, format: str, cache: CopyCache | None, files: MappedFiles
) -> dict[int, PackedWeight]:
    """Returns a copy of each linear layer's weight, by the id of the original, whose pages `files` releases."""
    with _saved_copy(model, format, cache, files) as saved:
        return _quantize(model, format, files, saved)


@contextlib.contextmanager
def quantizing_in_place(model: ModelParts, format: str, cache: CopyCache | None) -> Iterator[bool]:
    """Puts quantized weights in the place of the originals. The body is to probe the model, and raise if that fails.

    Yields whether these very weights have passed before, which the `cache` remembers.
    """
    stock = model.backbone.stock
    files = MappedFiles()
    with _saved_copy(model, format, cache, files) as saved:
        replace_weights(stock, _quantize(model, format, files, saved), in_embeddings=False)
        untie(stock, model.whole)
        routers = [weight for weight in stock.parameters() if isinstance(weight, DeferredWeight)]
        replace_weights(stock, {id(weight): weight.read() for weight in routers})
        has_passed = saved.has_passed
        yield has_passed
        if not has_passed:
            saved.mark_passed()


def replace_weights(stock: nn.Module, new: Mapping[int, Tensor], in_embeddings: bool = True) -> None:
    """Puts the `new` tensors in the place of the parameters and buffers with these ids. Tied weights stay tied."""
    parameters: dict[int, nn.Parameter] = {}
    for module in stock.modules():
        if isinstance(module, nn.Embedding) and not in_embeddings:
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in new:
                parameter = nn.Parameter(new[id(weight)], requires_grad=False)
                setattr(module, name, parameters.setdefault(id(weight), parameter))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if id(buffer) in new:
                setattr(module, name, new[id(buffer)])
