"""Chooses the runner for a call, and remembers what a model has prepared and measured."""

import functools
import warnings
from collections.abc import Callable
from typing import ClassVar, Protocol

import torch

from ..checks import check_choice
from ..compiled.check import compile_checked
from ..compiled.projections import Projection
from ..compiled.runner import CompiledRunner
from ..compiled.tuning import Tuning
from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..engine.chain import plain_runner
from ..engine.measure import measure_costs
from ..engine.runner import Runner
from ..graphed.runner import FixedRunner, FixedTuning

WEIGHTS = ("int8", "int4")
_NOT_OPTIMIZED = "optimize_for_generation() has not been called"


class Native(Protocol):
    """What the installed package adds. The copy of this code in a checkpoint goes without it."""

    def new(self, model: ModelParts, weights: str | None) -> Runner:
        """Returns a native runner, or raises `NotImplementedError` with the reason."""

    def projection(self, device: torch.device, dtype: torch.dtype) -> type[Projection] | None:
        """Returns the compiled runner's fastest kind of projection, if that is a native one."""


class _NoNative:
    def new(self, model: ModelParts, weights: str | None) -> Runner:
        raise NotImplementedError(
            "this model runs the code in its checkpoint. Install and import modeling_tidar, and load the model without "
            "trust_remote_code"
        )

    def projection(self, device: torch.device, dtype: torch.dtype) -> None:
        return None


def _compiled(tuning: Tuning, model: ModelParts) -> Runner:
    return FixedRunner(model, tuning) if isinstance(tuning, FixedTuning) else CompiledRunner(model, tuning)


class Runners:
    """The runners of one model. A copy or a pickle of the model starts afresh, but for its choice of `weights`."""

    make_native: ClassVar[Callable[[], Native]] = _NoNative
    # The kinds of device on which the compiled runner has fixed shapes. Tests add the CPU.
    fixed_shapes_on: ClassVar[tuple[str, ...]] = ("cuda",)

    def __init__(self, weights: str | None = None) -> None:
        self.weights = weights
        self.tuning: Tuning | None = None
        self._native = Runners.make_native()
        # None where the model was optimized for the native runner, which leaves compiling until it is asked for.
        self._why_not_compiled: str | None = _NOT_OPTIMIZED
        self._costs: dict[tuple[object, ...], Costs] = {}

    def __reduce__(self) -> tuple[Callable[..., "Runners"], tuple[str | None]]:
        return Runners, (self.weights,)

    def optimize(self, model: ModelParts, weights: str | None) -> None:
        """Prepares the native runner or else the compiled one, and warns if there is neither."""
        check_choice("weights", weights, (*WEIGHTS, None))
        native, has_native = Runners.make_native(), True
        with model.in_eval_mode():
            try:
                native.new(model, weights)
            except NotImplementedError as reason:
                if weights:
                    raise ValueError(f"weights={weights!r} needs the native runner, but {reason}.") from None
                has_native = False
            self._native, self.weights = native, weights
            if self.tuning is None or not self.tuning.refresh(model.whole, always=True):
                self.tuning, self._why_not_compiled = None, None
                if not has_native and not self._compile(model):
                    message = f"Cannot tune this model, so it keeps the plain runner: {self._why_not_compiled}"
                    warnings.warn(message, stacklevel=3)
            self.prepare(model)

    def prepare(self, model: ModelParts) -> str:
        """Does the work that the first call would, and returns the name of the runner that "auto" means."""
        name = self.new(model, "auto").name
        self.costs(model, name)
        return name

    def why_not_native(self, model: ModelParts) -> str | None:
        try:
            self._native.new(model, self.weights)
        except NotImplementedError as reason:
            return str(reason)
        return None

    def new(self, model: ModelParts, name: str) -> Runner:
        """Returns a runner without rows. Raises `ValueError`, with the reason, if the one named cannot run."""
        if name in ("auto", "native"):
            try:
                return self._native.new(model, self.weights)
            except NotImplementedError as reason:
                if self.weights:
                    raise ValueError(f"weights={self.weights!r} needs the native runner, but {reason}.") from None
                if name == "native":
                    raise ValueError(f"runner='native' cannot run: {reason}.") from None
                if self.tuning is None and self._why_not_compiled is None:
                    advice = "Where that is to stay, call optimize_for_generation again"
                    warnings.warn(f"Using the plain runner, not the native one: {reason}. {advice}.", stacklevel=2)
        self.check_weights(f"runner={name!r}")
        if name != "plain" and self.tuning is not None and not self.tuning.refresh(model.whole):
            self.tuning = None
            self._why_not_compiled = (
                "the model's shape, dtype or device has changed. Call optimize_for_generation again"
            )
            if name == "auto":
                warnings.warn(f"Using the plain runner: {self._why_not_compiled}.", stacklevel=2)
        if name == "compiled" and self.tuning is None and not (self._why_not_compiled is None and self._compile(model)):
            raise ValueError(f"runner='compiled' cannot run: {self._why_not_compiled}.")
        return plain_runner(model) if name == "plain" or self.tuning is None else _compiled(self.tuning, model)

    def check_weights(self, other_way: str) -> None:
        """Raises `ValueError` if quantized weights were asked for, which `other_way` of generating would not use."""
        if self.weights:
            raise ValueError(
                f"weights={self.weights!r} cannot go with {other_way}: only the native runner uses them. "
                "optimize_for_generation() goes back to the original weights."
            )

    def costs(self, model: ModelParts, name: str) -> Costs:
        """Returns the costs of the runner with this name, which are measured when they are first needed."""
        if name == "compiled":
            return self._costs["compiled",]
        device = model.backbone.device
        key = name, device, model.backbone.stock.dtype, self.weights, torch.get_num_threads()
        if key not in self._costs:
            # In train mode, dropout would draw random numbers.
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                repeats, seconds = (5, 0.5) if name == "native" else (2, None)
                self._costs[key] = measure_costs(functools.partial(self.new, model, name), device, repeats, seconds)
        return self._costs[key]

    def _compile(self, model: ModelParts) -> bool:
        """Prepares the compiled runner, and returns whether that worked."""
        try:
            with model.in_eval_mode():
                device, dtype = model.backbone.device, model.backbone.stock.dtype
                is_fixed = device.type in self.fixed_shapes_on
                tuning = FixedTuning(model) if is_fixed else Tuning(model, self._native.projection(device, dtype))
                compile_checked(model, tuning, functools.partial(_compiled, tuning))
                self._costs["compiled",] = measure_costs(
                    functools.partial(_compiled, tuning, model), device, repeats=12
                )
                if isinstance(tuning, FixedTuning):
                    tuning.free(spared=1)
            self.tuning = tuning  # Last, so that an interrupt leaves no tuning without its costs.
        except (OSError, RuntimeError) as error:
            self._why_not_compiled = str(error).strip().splitlines()[0]
        return self.tuning is not None
