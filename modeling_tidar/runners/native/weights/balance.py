"""Finds scales for the inputs of linear layers, under which rounding their weights does the least harm.

A few inputs of a layer are often far larger than the rest, and the errors of their weights count as much more. So
each input is multiplied by a scale and its weights are divided by it, such that both have the same size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....backbone.adapter import Backbone
from ..float32 import InFloat32, owners_of, twin_of
from .deferred import DeferredWeight
from .packed import PackedWeight
from .pages import MappedFiles, release_freed_memory

_TOKENS = 48
_SAMPLED_ROWS = 128
_HASH_FACTOR = 2654435761  # Knuth's multiplicative hash spreads consecutive numbers over the vocabulary.


def _root_mean_square(mean_squares: Sequence[Tensor]) -> Tensor:
    """Returns that of each column, from its mean squares in several parts."""
    return torch.stack(list(mean_squares)).mean(0).sqrt()


def _read_for_each_forward(module: nn.Module, mode: InFloat32) -> None:
    """Has a twin's module hold the values of its deferred weights just while it runs."""
    weights = module.named_parameters(recurse=False)
    deferred = {name: weight for name, weight in weights if isinstance(weight, DeferredWeight)}
    if not deferred:
        return
    stock_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        owners: dict[int, Tensor] = {}
        for name, weight in deferred.items():
            vars(module)[name] = weight.read()
            owners |= owners_of(vars(module)[name], weight)
        mode.owners |= owners
        output = stock_forward(*args, **kwargs)
        for address in owners:
            del mode.owners[address]
        for name in deferred:
            del vars(module)[name]
        release_freed_memory()
        return output

    vars(module)["forward"] = forward


class Balance:
    """Runs the backbone once, on fixed pseudo-random tokens, and remembers the sizes that its layers meet.

    An expert meets too few of those tokens, so the experts of a layer are taken together.
    """

    def __init__(self, backbone: Backbone, instructions: str, files: MappedFiles) -> None:
        # By the id of a parameter, the mean squares of the columns in each of its products.
        self._input_squares: dict[int, list[Tensor]] = defaultdict(list)
        self._weight_squares: dict[int, list[Tensor]] = defaultdict(list)

        def note(inputs: Tensor, weight: Tensor, _: Tensor) -> None:
            if isinstance(weight, PackedWeight):
                return
            owner = id(mode.owners.get(weight.data_ptr()))
            rows = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
            self._input_squares[owner].append(inputs.square().mean(0))
            self._weight_squares[owner].append(rows.detach().float().square().mean(0))

        mode = InFloat32(backbone, instructions, files, note)
        twin = twin_of(backbone).stock
        for module in twin.modules():
            _read_for_each_forward(module, mode)
        count = min(_TOKENS, backbone.positions.drafting_limit)
        ids = torch.arange(1, count + 1, device="cpu") * _HASH_FACTOR % backbone.vocabulary
        with mode:
            twin(input_ids=ids[None], use_cache=False, logits_to_keep=16)
        release_freed_memory()

    def scales(self, parameters: Sequence[Tensor]) -> Tensor:
        """Returns the scales for the backbone's layers with these weights, which share their input."""
        inputs = _root_mean_square(self._input_squares[id(parameters[0])])
        columns = _root_mean_square([part for weight in parameters for part in self._weight_squares[id(weight)]])
        # So few tokens can miss an input that matters elsewhere, so none counts as much smaller than the mean.
        scales = ((columns + 0.01 * columns.mean()) / (inputs + 0.5 * inputs.mean())).sqrt()
        if scales.isfinite().all() and scales.all():
            return scales
        return torch.ones_like(scales)
