"""Tells whether a model is still the one that a tuned runner was prepared for."""

import copy
import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ..internals import edits_of, settings_of
from ..model.parts import ModelParts

_SAMPLES = 16


def roots_of(model: ModelParts) -> list[nn.Module]:
    return [model.backbone.decoder, model.backbone.output_layer, model.drafter]


def _tensors_of(model: ModelParts) -> list[Tensor]:
    return [tensor for root in roots_of(model) for tensor in itertools.chain(root.parameters(), root.buffers())]


def places_of(tensors: Iterable[Tensor]) -> list[object]:
    """Returns where and how each tensor lies in memory."""
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def outline_of(model: ModelParts) -> list[object]:
    """Returns the code, the settings and the shapes of a model, which training leaves alone. It holds no tensor."""

    def outlined(value: object) -> object:
        return (type(value), value.shape, value.dtype) if isinstance(value, Tensor) else _snapshot(value)

    outline: list[object] = [copy.deepcopy(vars(model.backbone.config))]
    for root in roots_of(model):
        for name, module in root.named_modules():
            values = settings_of(module) | dict(module.named_parameters(recurse=False))
            values |= dict(module.named_buffers(recurse=False))
            outline.append((name, type(module), type(module).forward, {key: outlined(values[key]) for key in values}))
    return outline


def _snapshot(value: object) -> object:
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list) else value


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """Returns the (values, bytes of a value) memory of a CPU tensor. It is a copy only if the tensor has gaps."""
    in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return np.from_dlpack(in_memory_order.reshape(-1, 1).view(torch.uint8))


def digest(tensor: Tensor) -> int:
    import xxhash  # A model on a GPU has no copies, and runs without this package.

    return xxhash.xxh3_64_intdigest(_bytes_of(tensor).data)


class Watch:
    """Remembers a model's modules, its config, where its tensors lie, and what those hold that a runner has copied.

    Args:
        model: The model.
        hashed: CPU tensors whose copies decide tokens. Each check reads them whole, so it misses no edit.
        sampled: CPU tensors whose copies only guess, or are the snapshot that `weights=` asks for. A check reads their
            count of edits and a few values, so it can miss a small edit through `.data`.
    """

    def __init__(self, model: ModelParts, hashed: Iterable[Tensor] = (), sampled: Iterable[Tensor] = ()) -> None:
        self._roots, self._hashed, self._sampled = roots_of(model), list(hashed), list(sampled)
        self._tensors = _tensors_of(model)
        # These are views, so they follow the tensors' memory.
        self._samples = [values[:: len(values) // _SAMPLES | 1] for values in map(_bytes_of, self._sampled)]
        self._config = copy.deepcopy(vars(model.backbone.config))
        self._addresses, self._contents = places_of(self._tensors), self._current_contents()
        self._watched = [module for root in self._roots for module in root.modules()]
        self._attributes, self._forwards = list(map(vars, self._watched)), self._current_forwards()
        # A module's children, weights and hooks lie in dictionaries among its attributes.
        self._saved = [{name: _snapshot(value) for name, value in found.items()} for found in self._attributes]

    def has_same_modules(self) -> bool:
        """Whether each module has the code and the attributes that it had: children, tensors, settings and mode."""
        try:
            return self._attributes == self._saved and self._current_forwards() == self._forwards
        except RuntimeError:  # A tensor was replaced, and two tensors have no single answer to `==`.
            return False

    def has_same_weights(self, model: ModelParts) -> bool:
        """Whether the config is the same, the tensors lie where they lay, and the copied ones hold what they held."""
        return roots_of(model) == self._roots and self.has_same_values() and vars(model.backbone.config) == self._config

    def has_same_values(self) -> bool:
        """Whether the tensors that it knows lie where they lay, and the copied ones hold what they held."""
        return places_of(self._tensors) == self._addresses and self._current_contents() == self._contents

    def has_tensors_of(self, model: ModelParts) -> bool:
        """Whether a model, which may be made of other modules, has the very tensors that it knows."""
        return list(map(id, _tensors_of(model))) == list(map(id, self._tensors))

    def _current_forwards(self) -> list[object]:
        return [type(module).forward for module in self._watched]

    def _current_contents(self) -> list[object]:
        return [*map(digest, self._hashed), *map(edits_of, self._sampled), *map(np.ndarray.tobytes, self._samples)]
