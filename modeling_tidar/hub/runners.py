"""Chooses the runner for a call, and remembers what a model has compiled and measured."""

import functools
import warnings
from collections.abc import Callable

import torch

from ..compiled.runner import CompiledRunner, tune
from ..compiled.tuning import Tuning
from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..engine.measure import measure_costs
from ..engine.plain import PlainRunner
from ..engine.runner import Runner

_NOT_OPTIMIZED = "optimize_for_generation() has not been called"


class Runners:
    """The runners of one model. A copy or a pickle of the model starts afresh."""

    def __init__(self) -> None:
        self.tuning: Tuning | None = None
        self._why_not_compiled = _NOT_OPTIMIZED
        self._costs: dict[tuple[object, ...], Costs] = {}

    def __reduce__(self) -> tuple[Callable[[], "Runners"], tuple[()]]:
        return Runners, ()

    def optimize(self, model: ModelParts) -> None:
        """Prepares the compiled runner, or warns why there is none. Then measures the runner that "auto" means."""
        if self.tuning is None or not self.tuning.refresh(model.whole, always=True):
            self.tuning = None
            try:
                with model.in_eval_mode():
                    tuning = tune(model)
                    new_runner = functools.partial(CompiledRunner, model, tuning)
                    self._costs["compiled",] = measure_costs(new_runner, tuning.device, repeats=12)
                self.tuning = tuning  # Last, so that an interrupt leaves no tuning without its costs.
            except (OSError, RuntimeError) as error:
                self._why_not_compiled = str(error).strip().splitlines()[0]
                message = f"Cannot tune this model, so it keeps the plain runner: {self._why_not_compiled}"
                warnings.warn(message, stacklevel=3)
        self.costs(model, "plain" if self.tuning is None else "compiled")

    def new(self, model: ModelParts, name: str) -> Runner:
        """Returns a runner without rows. Raises `ValueError`, with the reason, if the one named cannot run."""
        if name == "native":
            raise ValueError("runner='native' cannot run: this version of modeling-tidar has no native runner.")
        if name != "plain" and self.tuning is not None and not self.tuning.refresh(model.whole):
            self.tuning = None
            self._why_not_compiled = (
                "the model's shape, dtype or device has changed. Call optimize_for_generation again"
            )
            if name == "auto":
                warnings.warn(f"Using the plain runner: {self._why_not_compiled}.", stacklevel=2)
        if name != "plain" and self.tuning is not None:
            return CompiledRunner(model, self.tuning)
        if name == "compiled":
            raise ValueError(f"runner='compiled' cannot run: {self._why_not_compiled}.")
        return PlainRunner(model)

    def costs(self, model: ModelParts, name: str) -> Costs:
        """Returns the costs of the runner with this name. The plain runner's are measured when first needed."""
        if name == "compiled":
            return self._costs["compiled",]
        device = model.backbone.device
        key = name, device, model.backbone.stock.dtype, torch.get_num_threads()
        if key not in self._costs:
            # In train mode, dropout would draw random numbers.
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                self._costs[key] = measure_costs(functools.partial(PlainRunner, model), device, repeats=2)
        return self._costs[key]
