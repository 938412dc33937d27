"""Prepares a model for the compiled runner, and keeps that up to date."""

import functools

from ...drafter.parts import ModelParts
from ..interface import Runner
from ..measure import measure_costs
from ..native import library
from ..native.obstacles import DTYPES
from .check import compile_checked
from .cpu_runner import CompiledRunner
from .native_products import NativeProjection
from .runner import FixedRunner, FixedTuning
from .tuning import Tuning


def _compiled(tuning: Tuning, model: ModelParts) -> Runner:
    return FixedRunner(model, tuning) if isinstance(tuning, FixedTuning) else CompiledRunner(model, tuning)


class CompiledRunners:
    """Compiles a model's step, and then makes its compiled runners. Raises `RuntimeError` or `OSError` if it cannot.

    Attributes:
        costs: What their steps cost.
    """

    fixed_shapes_on: tuple[str, ...] = ("cuda",)

    def __init__(self, model: ModelParts) -> None:
        device, dtype = model.backbone.device, model.backbone.stock.dtype
        products = NativeProjection if library.cpp and device.type == "cpu" and dtype in DTYPES else None
        self.tuning = FixedTuning(model) if device.type in self.fixed_shapes_on else Tuning(model, products)
        compile_checked(model, self.tuning, functools.partial(_compiled, self.tuning))
        self.costs = measure_costs(functools.partial(_compiled, self.tuning, model), device, repeats=12)
        if isinstance(self.tuning, FixedTuning):
            self.tuning.free(spared=1)

    def new(self, model: ModelParts, reset: bool = False) -> Runner:
        """Returns a runner without rows. Raises `NotImplementedError` if the compiled step no longer fits the model.

        `reset` first frees the memory that earlier runners have left.
        """
        if not self.tuning.refresh(model.whole, always=reset):
            raise NotImplementedError("the model's shape, dtype or device has changed")
        return _compiled(self.tuning, model)
