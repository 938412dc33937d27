"""Makes the quantized copies of a backbone's linear layers, or reads them from an earlier run."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backbone.adapter import Backbone
from .balance import Balance
from .copy_cache import SavedCopy
from .library import cpp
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

    def takes(self, weight: Tensor) -> bool:
        """Whether it is a whole weight of the backbone."""
        return id(weight) in self._names

    def copies(self, weights: Sequence[Tensor], originals: Sequence[Any], format: str, arena: Any) -> list[Any]:
        """Returns copies, in `arena`, of layers that share their input. `originals` are their C++ matrices."""
        name, kind, copies = self._names[id(weights[0])], cpp.Format[format], []
        scales = torch.empty(weights[0].shape[1], dtype=torch.float32, device="cpu")
        if self._saved.read(f"{name}/scales", scales.numpy()):
            copies = [arena.reserve(original, kind, cpp.Vector(scales)) for original in originals]
        if copies and all(self._saved.read(f"{name}/{index}", copy.memory()) for index, copy in enumerate(copies)):
            return copies
        self._saved.add(f"{name}/scales", scales.copy_(self._balance.scales(weights)).numpy())
        copies = [arena.quantize(original, kind, cpp.Vector(scales), torch.get_num_threads()) for original in originals]
        for index, (weight, copy) in enumerate(zip(weights, copies, strict=True)):
            self._saved.add(f"{name}/{index}", copy.memory())
            self._files.release(weight)
        return copies
