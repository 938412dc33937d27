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
    """The runners of one model: here the plain one. The installed package adds the others in a subclass.

    A copy or a pickle of the model starts afresh, but for its choice of `weights`.

    Attributes:
        why_plain: Why "auto" last meant the plain runner.
    """

    def __init__(self, weights: str | None = None) -> None:
        self.weights = weights
        self.why_plain = _NEEDS_PACKAGE
        self._costs: dict[tuple[object, ...], Costs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.weights,)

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

    def check_weights(self, other_way: str) -> None:
        """Raises `ValueError` if quantized weights were asked for, which `other_way` of generating would not use."""
        if self.weights:
            raise ValueError(
                f"weights={self.weights!r} cannot go with {other_way}: only the native runner uses them. "
                "optimize_for_generation() goes back to the original weights."
            )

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
