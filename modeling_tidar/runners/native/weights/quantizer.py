"""Makes the quantized copies of a backbone's linear layers, or reads them from an earlier run."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....backbone.adapter import Backbone
from ..library import cpp, threads
from .balance import Balance
from .copy_cache import SavedCopy
from .pages import MappedFiles


class Quantizer:
    """Reads a copy from `saved` if it is there. Otherwise it balances the layer, quantizes it, and adds it to `saved`.

    `files` releases each original weight afterwards.
    """

    def __init__(self, backbone: Backbone, instructions: str, files: MappedFiles, saved: SavedCopy) -> None:
        self._backbone, self._instructions, self._files, self._saved = backbone, instructions, files, saved
        self._names = {id(weight): name for name, weight in backbone.stock.named_parameters()}

    @functools.cached_property
    def _balance(self) -> Balance:
        return Balance(self._backbone, self._instructions, self._files)

    def takes(self, parameter: Tensor) -> bool:
        """Whether it is a whole weight of the backbone."""
        return id(parameter) in self._names

    def copies(
        self, layers: Sequence[tuple[Tensor, Tensor]], originals: Sequence[Any], format: str, arena: Any
    ) -> tuple[list[Any], Tensor]:
        """Returns copies, in `arena`, of layers that share their input, and the scales of their columns.

        A layer is given as a parameter, and the view of it that is the layer's weight. `originals` are their matrices.
        """
        (parameter, weight), kind, copies = layers[0], cpp.Format[format], []
        name = f"{self._names[id(parameter)]}/{weight.storage_offset() - parameter.storage_offset()}"
        scales = torch.empty(weight.shape[1], dtype=torch.float32, device="cpu")
        if self._saved.read(f"{name}/scales", scales.numpy()):
            copies = [
                arena.empty(self._instructions, kind, *original.shape, cpp.Vector(scales)) for original in originals
            ]
        if copies and all(self._saved.read(f"{name}/{index}", copy.memory()) for index, copy in enumerate(copies)):
            return copies, scales
        parameters = [parameter for parameter, _ in layers]
        self._saved.add(
            f"{name}/scales",
            scales.copy_(self._balance.scales(list({id(own): own for own in parameters}.values()))).numpy(),
        )
        copies = [arena.quantize(original, kind, cpp.Vector(scales), threads()) for original in originals]
        for index, (parameter, copy) in enumerate(zip(parameters, copies, strict=True)):
            self._saved.add(f"{name}/{index}", copy.memory())
            self._files.release(parameter)
        return copies, scales
