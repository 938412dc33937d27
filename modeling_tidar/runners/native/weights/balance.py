"""Finds scales for the inputs of linear layers, under which rounding their weights does the least harm.

A few inputs of a layer are often far larger than the rest, and the errors of their weights count as much more. So
each input is multiplied by a scale and its weights are divided by it, such that both have the same size.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ....backbone.adapter import Backbone
from ..float32 import InFloat32, twin_of
from .packed import PackedWeight
from .pages import MappedFiles, release_freed_memory

_TOKENS = 48
_SAMPLED_ROWS = 128


def _sizes(parts: Sequence[Tensor]) -> Tensor:
    """Returns the root mean square of each column, from the mean squares of several parts."""
    return torch.stack(list(parts)).mean(0).sqrt()


class Balance:
    """Runs the backbone once, on fixed pseudo-random tokens, and remembers the sizes that its layers meet.

    An expert meets too few of those tokens, so the experts of a layer are taken together.
    """

    def __init__(self, backbone: Backbone, instructions: str, files: MappedFiles) -> None:
        self._inputs, self._weights = defaultdict[int, list[Tensor]](list), defaultdict[int, list[Tensor]](list)

        def note(inputs: Tensor, weight: Tensor, _: Tensor) -> None:
            if isinstance(weight, PackedWeight):
                return
            owner, rows = id(mode.owners.get(weight.data_ptr())), weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
            self._inputs[owner].append(inputs.square().mean(0))
            self._weights[owner].append(rows.detach().float().square().mean(0))

        count = min(_TOKENS, backbone.positions.drafting_limit)
        ids = (torch.arange(1, count + 1, device="cpu") * 2654435761 % backbone.vocabulary)[None]
        with (mode := InFloat32(backbone, instructions, files, note)):
            twin_of(backbone).stock(input_ids=ids, use_cache=False, logits_to_keep=16)
        release_freed_memory()

    def scales(self, parameters: Sequence[Tensor]) -> Tensor:
        """Returns the scales for the backbone's layers with these weights, which share their input."""
        inputs = _sizes(self._inputs[id(parameters[0])])
        columns = _sizes([part for weight in parameters for part in self._weights[id(weight)]])
        # So few tokens can miss an input that matters elsewhere, so none counts as much smaller than the mean.
        scales = ((columns + 0.01 * columns.mean()) / (inputs + 0.5 * inputs.mean())).sqrt()
        return scales if scales.isfinite().all() and scales.all() else torch.ones_like(scales)
