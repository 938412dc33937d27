"""A weight that exists only as the native runner's quantized matrices, and stands in for the original in a model."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ....internals import is_cast, map_tensors, without_storage
from .. import library

aten = torch.ops.aten
NEEDS_ORIGINALS = "needs the original weights, and this model has only quantized ones. Load it from the original"
_GGUF_GROUP = 32  # So many columns share their scales.


class PackedWeight(Tensor):
    """It has the original's shape and dtype. The views that a runner takes stay packed, and all else widens it first.

    Attributes:
        matrices: Its one matrix, or one for each expert. They never change, so copies share them.
        column_scales: What their columns were divided by, if anything.
        is_transposed: Whether its last two dimensions are those of a matrix in the other order.
    """

    matrices: Sequence[Any]
    column_scales: Tensor | None
    is_transposed: bool

    @classmethod
    def of(
        cls,
        matrices: Sequence[Any],
        dtype: torch.dtype,
        column_scales: Tensor | None = None,
        is_transposed: bool = False,
        is_stacked: bool = False,
    ) -> Self:
        shape = matrices[0].shape[:: -1 if is_transposed else 1]
        weight = without_storage(cls, (len(matrices), *shape) if is_stacked else shape, dtype)
        weight.matrices, weight.column_scales, weight.is_transposed = matrices, column_scales, is_transposed
        return weight

    @classmethod
    def from_arrays(
        cls, format: str, levels: Tensor, numbers: Tensor, columns: int, arena: Any, **rest: Any
    ) -> "PackedWeight":
        """Takes what `arrays` returns. `rest` goes to `of`."""
        cpp, scales, matrices = library.cpp, rest.get("column_scales"), []
        vector = cpp.Vector() if scales is None else cpp.Vector(scales)
        stacks = [array.reshape(-1, *array.shape[-2:]) for array in (levels, numbers)]
        for matrix_levels, matrix_numbers in zip(*stacks, strict=True):
            matrix = arena.empty(library.instruction_set(), cpp.Format[format], len(matrix_levels), columns, vector)
            matrix.write(matrix_levels, matrix_numbers.view(torch.int16), library.threads())
            matrices.append(matrix)
        return cls.of(matrices, is_stacked=levels.ndim == 3, **rest)

    @property
    def format(self) -> str:
        return self.matrices[0].format.name

    def arrays(self) -> tuple[Tensor, Tensor]:
        """Returns its levels and their groups' numbers, row by row. They are the same on any CPU."""
        rows, sizes = (len(self.matrices), self.matrices[0].shape[0]), self.matrices[0].row_sizes
        levels = torch.empty(*rows, sizes[0], dtype=torch.uint8, device="cpu")
        numbers = torch.empty(*rows, sizes[1], dtype=torch.int16, device="cpu")
        for matrix, matrix_levels, matrix_numbers in zip(self.matrices, levels, numbers, strict=True):
            matrix.read(matrix_levels, matrix_numbers, library.threads())
        numbers = numbers.view(torch.bfloat16 if self.format in ("int4", "int8", "mxfp4") else torch.float16)
        return (levels, numbers) if self.ndim == 3 else (levels[0], numbers[0])

    def matrix_for(self, instructions: str) -> Any:
        """Returns the matrix of an (outputs, inputs) view. For another instruction set, that is a copy."""
        (matrix,) = (self if self.matrices[0].instructions == instructions else _rebuilt(*self._state())).matrices
        return matrix

    def with_columns(self, order: Tensor) -> "PackedWeight":
        """Returns a copy with the same values, in which input `i` of each matrix is this one's input `order[i]`.

        Only GGUF's blocks can be reordered, and only in whole groups. An arena frees its matrices all at once, so a
        weight that is made only to be reordered should have an arena to itself.
        """
        if self.format.startswith("int"):
            raise ValueError(f"The columns of a weight in {self.format} cannot be reordered.")
        columns = self.matrices[0].shape[1]
        groups = order[::_GGUF_GROUP] // _GGUF_GROUP
        whole_groups = (groups[:, None] * _GGUF_GROUP + torch.arange(_GGUF_GROUP, device="cpu")).flatten()
        if not order.equal(whole_groups) or sorted(order.tolist()) != list(range(columns)):
            raise ValueError(f"The order must have each of {columns} columns once, in whole groups of {_GGUF_GROUP}.")
        levels, numbers = (part.unflatten(-1, (len(groups), -1))[..., groups, :].flatten(-2) for part in self.arrays())
        rest = {"dtype": self.dtype, "is_transposed": self.is_transposed}
        return self.from_arrays(self.format, levels, numbers, columns, library.cpp.Arena(), **rest)

    def widened(self) -> Tensor:
        parts = [matrix.widened(range(matrix.shape[0]), library.threads()) for matrix in self.matrices]
        values = torch.stack([torch.from_numpy(part).to(self.dtype) for part in parts])
        return (values.mT if self.is_transposed else values).reshape(self.shape)

    def _view(self, **changes: Any) -> "PackedWeight":
        same: Any = {name: getattr(self, name) for name in ("matrices", "dtype", "column_scales", "is_transposed")}
        return self.of(**same | {"is_stacked": self.ndim == 3} | changes)

    def _rows(self, rows: range) -> "PackedWeight":
        """Returns some rows of an (outputs, inputs) view. They are a copy, unless they are the first ones."""
        if len(rows) == len(self):
            return self._view()
        (matrix,) = self.matrices
        return self._view(matrices=[matrix.first_rows(len(rows)) if rows == range(len(rows)) else matrix.rows_at(rows)])

    def _state(self) -> tuple[Any, ...]:
        rest = {name: getattr(self, name) for name in ("dtype", "column_scales", "is_transposed")}
        return self.format, *self.arrays(), self.matrices[0].shape[1], rest

    def __reduce_ex__(self, _: Any) -> Any:
        return _rebuilt, (*self._state(), self.requires_grad if isinstance(self, nn.Parameter) else None)

    def __deepcopy__(self, _: Any) -> Tensor:
        return nn.Parameter(self._view(), self.requires_grad) if isinstance(self, nn.Parameter) else self._view()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, size={tuple(self.shape)})"

    def _packed_result(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the result of an operation on this weight, if that needs no widening of all of it."""
        is_plain = self.ndim == 2 and not self.is_transposed
        if function in (aten.detach.default, aten.alias.default, aten.clone.default):
            return self._view()
        if is_cast(function):
            if torch.device(kwargs.get("device") or "cpu").type != "cpu":
                raise ValueError(f"Moving off the CPU {NEEDS_ORIGINALS}, or pass device='cpu' to a pipeline.")
            return self._view(dtype=kwargs.get("dtype") or self.dtype)
        is_reversal = self.ndim == 2 and (
            function is aten.t.default or (function is aten.permute.default and args[0][0])
        )
        if is_reversal or (function is aten.transpose.int and {at % self.ndim - self.ndim for at in args} == {-1, -2}):
            return self._view(is_transposed=not self.is_transposed)
        if function is aten.select.int and self.ndim == 3 and args[0] == 0:
            return self._view(matrices=[self.matrices[args[1]]], is_stacked=False)
        if function is aten.slice.Tensor and is_plain and args[0] == 0 and (rows := range(len(self))[slice(*args[1:])]):
            return self._rows(rows)
        if function is aten.index_select.default and is_plain and args[0] == 0:
            function, args = aten.embedding.default, args[1:]
        if function is aten.embedding.default and is_plain:
            values = self.matrices[0].widened(args[0].flatten().tolist(), library.threads())
            return torch.from_numpy(values).to(self.dtype).view(*args[0].shape, self.shape[1])
        return None

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and (result := first._packed_result(function, args[1:], kwargs)) is not None:
            return result
        name, changed = function.__name__.partition(".")[0], first if isinstance(first, list) else [first]
        if name.endswith("_") and any(isinstance(tensor, cls) for tensor in changed):
            raise ValueError(f"Changing the backbone's weights {NEEDS_ORIGINALS}.")
        warnings.warn("Outside `generate` on the native runner, quantized weights are widened, slowly.", stacklevel=1)
        args, kwargs = map_tensors(cls, cls.widened, (args, kwargs))
        return function(*args, **kwargs)


def _rebuilt(
    format: str, levels: Tensor, numbers: Tensor, columns: int, rest: dict[str, Any], trains: bool | None = None
) -> Any:
    weight = PackedWeight.from_arrays(format, levels, numbers, columns, library.cpp.Arena(), **rest)
    return weight if trains is None else nn.Parameter(weight, trains)


def first_packed(model: nn.Module) -> PackedWeight | None:
    return next((weight for weight in model.parameters() if isinstance(weight, PackedWeight)), None)


def is_packed(model: nn.Module) -> bool:
    return first_packed(model) is not None
