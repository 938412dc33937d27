"""A weight that takes no memory, since it is computed from its files each time that its values are needed."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ....backbone.fingerprint import sample_values
from ....internals import map_tensors, tensors_in, without_storage

aten = torch.ops.aten


class DeferredWeight(Tensor):
    """An operation on deferred weights alone gives another one. Any other operation reads them.

    So Transformers can join experts or widen FP8 while it loads a model, and nothing is read yet.

    Attributes:
        meta: A tensor on the meta device with its shape, strides and dtype.
        read: Returns its values, in new memory.
        mapped: Its values in a mapped file, if they lie there just as they are.
    """

    meta: Tensor
    read: Callable[[], Tensor]
    mapped: Tensor | None

    @classmethod
    def like(cls, meta: Tensor, read: Callable[[], Tensor], mapped: Tensor | None = None) -> Self:
        weight = without_storage(cls, meta.shape, meta.dtype, meta.stride())
        weight.meta = meta
        weight.read = read
        weight.mapped = mapped
        return weight

    @functools.cached_property
    def sample_of_original(self) -> list[float]:
        """The values that it adds to the fingerprint of its model."""
        return sample_values(self.read())

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"DeferredWeight(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function in (aten.detach.default, aten.alias.default):
            return cls.like(args[0].meta, args[0].read, args[0].mapped)
        is_in_place = function.__name__.partition(".")[0].endswith("_")
        changed = args[0] if is_in_place else kwargs.get("out")
        if any(isinstance(tensor, cls) for tensor in tensors_in(changed)):
            raise RuntimeError(f"{function} cannot change a weight that has not been read.")

        def compute() -> Any:
            read_args, read_kwargs = map_tensors(cls, values_of, (args, kwargs))
            return function(*read_args, **read_kwargs)

        shapes = _result_on_meta(function, args, kwargs)
        if isinstance(shapes, Tensor):
            return cls.like(shapes, compute)
        if isinstance(shapes, list | tuple):
            return [cls.like(meta, functools.partial(_one_of, compute, index)) for index, meta in enumerate(shapes)]
        return compute()


def _result_on_meta(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns what an operation gives on the meta device, or None if it cannot be deferred."""
    if not all(isinstance(tensor, DeferredWeight) for tensor in tensors_in((args, kwargs))):
        return None
    meta_args, meta_kwargs = map_tensors(DeferredWeight, lambda weight: weight.meta, (args, kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    try:
        return function(*meta_args, **meta_kwargs)
    except RuntimeError:  # Its result depends on values, as that of `equal` does.
        return None


def _one_of(compute: Callable[[], Any], index: int) -> Tensor:
    return compute()[index]


def values_of(weight: Tensor) -> Tensor:
    """Reads a deferred weight. Any other is returned as it is."""
    return weight.read() if isinstance(weight, DeferredWeight) else weight
