"""Tells, in a fraction of a step's time, whether a model is still the one that was described to the C++ code."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ..drafter.parts import ModelParts
from ..internals import edits_of

_SAMPLES = 16


def _roots(model: ModelParts) -> list[nn.Module]:
    return [model.backbone.decoder, model.backbone.output_layer, model.drafter]


def _sample_view(tensor: Tensor) -> np.ndarray:
    """Returns a view of a few evenly spaced values, which follows the tensor's memory."""
    values = np.from_dlpack(tensor.detach().view(-1).view(torch.int32 if tensor.itemsize == 4 else torch.int16))
    return values[:: max(1, len(values) // _SAMPLES) | 1][:_SAMPLES]


class Watch:
    """Remembers a model's modules, its config, where its weights lie, and what the `copied` ones hold.

    It samples those. The ones that were `narrowed` are summed whole, since nobody asked for their copies.
    """

    def __init__(self, model: ModelParts, copied: Iterable[Tensor], narrowed: Iterable[Tensor]) -> None:
        self._narrowed = [np.from_dlpack(weight.detach()).view(np.int64) for weight in narrowed]
        self._roots = _roots(model)
        self._weights = [weight for root in self._roots for weight in root.parameters()]
        self._copied = [own for own in (*copied, *model.backbone.decoder.buffers()) if own.is_contiguous()]
        self._samples = list(map(_sample_view, self._copied))
        self._config = copy.deepcopy(vars(model.backbone.config))
        self._addresses, self._contents = self._current_addresses(), self._current_contents()
        self._attributes = [vars(module) for root in self._roots for module in root.modules()]
        # A module's children, weights and hooks lie in dictionaries among its attributes.
        self._saved = [
            {name: dict(value) if isinstance(value, dict) else value for name, value in own.items()}
            for own in self._attributes
        ]

    def has_same_modules(self) -> bool:
        try:
            return self._attributes == self._saved
        except RuntimeError:  # A weight was replaced, and two tensors have no single answer to `==`.
            return False

    def has_same_weights(self, model: ModelParts) -> bool:
        """An edit of a few values through `.data` can go unnoticed in a weight that was quantized."""
        return (
            _roots(model) == self._roots
            and self._current_addresses() == self._addresses
            and self._current_contents() == self._contents
            and vars(model.backbone.config) == self._config
        )

    def _current_addresses(self) -> list[object]:
        return [(weight.data_ptr(), weight.shape, weight.stride(), weight.dtype) for weight in self._weights]

    def _current_contents(self) -> list[object]:
        return [*map(edits_of, self._copied), *map(np.ndarray.tobytes, self._samples), *map(np.sum, self._narrowed)]
