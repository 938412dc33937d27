"""Finds the weights of a backbone that may be quantized, and which of them share their input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....model.parts import ModelParts
from .. import library
from ..description import description_of, refusing_surprises
from ..matrices import Linear, Matrices


class LinearWeight(NamedTuple):
    """The parameter of a linear layer or of all experts. It `is_transposed` if it ends in (inputs, outputs)."""

    parameter: Tensor
    is_transposed: bool

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The outputs and the inputs."""
        rows, columns = self.parameter.shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def is_stacked(self) -> bool:
        return self.parameter.ndim == 3

    @property
    def matrix_count(self) -> int:
        return len(self.parameter) if self.is_stacked else 1


class _GroupFinder(Matrices):
    """Reads no weight and makes no matrix. It notes the layers of each projection, but for routers."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__(library.instruction_set())
        self._parameter_ids = set(map(id, stock.parameters()))
        self.groups: dict[int, list[LinearWeight]] = {}

    def in_place(self, weight: Tensor, exact: bool = False) -> Any:
        return library.cpp.Matrix()

    def projection(self, layers: Sequence[Linear], quantized: str | None = None) -> Any:
        first = id(layers[0].parameter)
        if quantized != "exact" and first in self._parameter_ids:
            self.groups[first] = [LinearWeight(layer.parameter, layer.weight.stride(1) != 1) for layer in layers]
        return library.cpp.Projection()


def groups_of(model: ModelParts) -> list[list[LinearWeight]]:
    """Returns the weights that may be quantized. Those in one list share their input."""
    finder = _GroupFinder(model.backbone.stock)
    with refusing_surprises():
        description_of(model, finder, "int8")
    return list(finder.groups.values())
