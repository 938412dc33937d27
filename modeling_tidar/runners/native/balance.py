"""Finds scales for the inputs of linear layers, under which rounding their weights does the least harm.

A few inputs of a layer are often far larger than the rest, and the errors of their weights count as much more. So
each input is multiplied by a scale and its weights are divided by it, such that both have the same size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backbone.adapter import Backbone
from .float32 import InFloat32
from .library import cpp
from .pages import MappedFiles

_TOKENS = 48
_SAMPLED_ROWS = 128


def _sizes(values: Tensor) -> Tensor:
    return values.detach().float().square().flatten(0, -2).mean(0).sqrt()


class Balance:
    """Runs the backbone once, on fixed pseudo-random tokens, and remembers the sizes that its layers meet."""

    def __init__(self, backbone: Backbone, instructions: str, files: MappedFiles) -> None:
        self._input_sizes: dict[int, Tensor] = {}
        self._weight_sizes: dict[int, Tensor] = {}

        workspace = cpp.Workspace()

        def product(hidden: Tensor, weight: Tensor) -> Tensor:
            layer = cpp.Projection([cpp.Linear(cpp.Matrix(instructions, weight.detach()))])
            lines = hidden.flatten(0, -2).contiguous().numpy()
            output = torch.from_numpy(workspace.project(layer, lines, None, torch.get_num_threads()))
            self._input_sizes[id(weight)] = _sizes(hidden)
            self._weight_sizes[id(weight)] = _sizes(weight[:: max(1, len(weight) // _SAMPLED_ROWS)])
            files.release(weight)
            return output.unflatten(0, hidden.shape[:-1])

        count = min(_TOKENS, backbone.positions.drafting_limit)
        ids = (torch.arange(1, count + 1, device="cpu") * 2654435761 % backbone.vocabulary)[None]
        with InFloat32(product):
            backbone.stock(input_ids=ids, use_cache=False, logits_to_keep=16)

    def scales(self, weights: Sequence[Tensor]) -> Tensor:
        """Returns the scales for layers of the backbone that share their input."""
        inputs = self._input_sizes[id(weights[0])]
        columns = _sizes(torch.stack([self._weight_sizes[id(weight)] for weight in weights]))
        # So few tokens can miss an input that matters elsewhere, so none counts as much smaller than the mean.
        scales = ((columns + 0.01 * columns.mean()) / (inputs + 0.5 * inputs.mean())).sqrt()
        return scales if scales.isfinite().all() and scales.all() else torch.ones_like(scales)
