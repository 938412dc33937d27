"""Makes the runner for a call, and remembers what its steps cost."""

import functools
import warnings
from typing import Any

import torch

from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..runners.chain import plain_runner
from ..runners.interface import Runner
from ..runners.measure import measure_costs
from .attachments import autocast_of

_NEEDS_PACKAGE = (
    "this model runs the code in its checkpoint, which has only the plain runner. The others need the package: install "
    "and import modeling_tidar, and load the model without trust_remote_code"
)


class Runners:
    """The runners of one model: here the plain one, and more in the package's subclass. A copy starts afresh."""

    weights: str | None = None
    why_plain = _NEEDS_PACKAGE  # Why "auto" last meant the plain runner.

    def __init__(self) -> None:
        self._costs: dict[tuple[object, ...], Costs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def optimize(self, model: ModelParts, weights: str | None) -> None:
        """Does the work of `optimize_for_generation`."""
        if weights is not None:
            raise ValueError(f"weights={weights!r} needs the native runner, but {_NEEDS_PACKAGE}.")
        warnings.warn(f"Cannot tune this model: {_NEEDS_PACKAGE}.", stacklevel=3)

    def new(self, model: ModelParts, name: str, beta: float = 1.0) -> Runner:
        """Returns a runner without rows, for a call with this `beta`. Raises `ValueError` if that one cannot run."""
        if name not in ("auto", "plain"):
            raise ValueError(f"runner={name!r} cannot run: {_NEEDS_PACKAGE}.")
        return plain_runner(model, autocast_of(model.whole))

    def costs(self, model: ModelParts, name: str) -> Costs:
        """Returns the costs of the runner with this name, which are measured when they are first needed."""
        device = model.backbone.device
        key = name, device, model.backbone.stock.dtype, self.weights, torch.get_num_threads()
        if key not in self._costs:
            # In train mode, dropout would draw random numbers.
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                repeats, seconds = (4, 2.0) if name == "native" else (2, None)
                self._costs[key] = measure_costs(functools.partial(self.new, model, name), device, repeats, seconds)
        return self._costs[key]
