"""Chooses among the native, the compiled and the plain runner."""

import functools
import warnings
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from ..checks import check_choice
from ..configuration_tidar import TiDARConfig
from ..drafter.parts import ModelParts
from ..drafting.costs import Costs
from ..drafts.base import DraftModel
from ..drafts.causal_lm import CausalDraft
from ..generation.runners import Runners
from ..runners.eval_mode import in_eval_mode
from ..runners.interface import Runner
from ..runners.native.copy_cache import CopyCache
from ..runners.native.families import FAMILIES
from ..runners.native.packed import NEEDS_ORIGINALS, is_packed
from ..runners.native.preparation import NativeRunners

if TYPE_CHECKING:
    from ..runners.compiled.preparation import CompiledRunners

WEIGHTS = ("int8", "int4")
# The `assistant_model` of the call to `generate` that this thread is in.
ASSISTANT: ContextVar[DraftModel | None] = ContextVar("assistant", default=None)
_NOT_OPTIMIZED = "optimize_for_generation() has not been called"


class TunedRunners(Runners):
    """The runners of one model, with what has been prepared for the tuned ones.

    A copy keeps its choice of `weights`, and its draft model.
    """

    def __init__(self, weights: str | None = None, draft_model: DraftModel | None = None) -> None:
        super().__init__()
        self.weights = weights
        self._native = NativeRunners()
        self.draft_model = draft_model
        self._assistant: CausalDraft | None = None  # The last `assistant_model`, prepared.
        self.compiled: CompiledRunners | None = None
        # None where the model was optimized for the native runner, which leaves compiling until it is asked for.
        self._why_not_compiled: str | None = _NOT_OPTIMIZED
        self.has_advised = False  # Whether the user has been told how to get a faster runner on an accelerator.
        self.suggests_drafter = False  # Whether the user has yet to be told that the model has no drafter.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.weights, self.draft_model)

    def keep_copies_in(self, cache: CopyCache) -> None:
        """Has quantized weights kept on disk from now on, also those of the draft model."""
        self._native.cache = cache
        if self.draft_model:
            self.draft_model.native.cache = cache

    def suggest_drafter(self, model: ModelParts) -> None:
        """Warns once, if the model `suggests_drafter` and has not been trained meanwhile."""
        if self.suggests_drafter and self.draft_model is None and model.drafter.is_untrained:
            self.suggests_drafter = False
            warnings.warn(
                "This stock model was loaded without a drafter, so its guesses come only from the text so far. "
                'For more speed and the same text, pass drafter="auto" to from_pretrained.',
                stacklevel=3,
            )

    def assistant_for(self, model: ModelParts, arguments: dict[str, Any]) -> DraftModel | None:
        """Returns the `assistant_model` among the arguments of `generate`, unless only stock decoding can use it."""
        stock = arguments.get("assistant_model")
        stock = getattr(stock, "backbone", None) if isinstance(getattr(stock, "config", None), TiDARConfig) else stock
        if not isinstance(stock, PreTrainedModel) or stock.training or arguments.get("assistant_tokenizer"):
            return None
        if stock.config.get_text_config().vocab_size != model.backbone.config.vocab_size:
            return None
        if (assistant := self._assistant) is None or assistant.stock is not stock:
            try:
                assistant = self._assistant = CausalDraft(stock)
            except ValueError:
                return None
        return assistant

    def optimize(self, model: ModelParts, weights: str | None) -> None:
        """Prepares the native runner or else the compiled one, and warns if there is neither."""
        check_choice("weights", weights, (*WEIGHTS, None))
        if weights and is_packed(model.backbone.stock):
            raise ValueError(f"weights={weights!r} {NEEDS_ORIGINALS}.")
        native, has_native = NativeRunners(self._native.cache), True
        with in_eval_mode(model.whole):
            try:
                native.new(model, weights)
            except NotImplementedError as reason:
                if weights:
                    raise ValueError(f"weights={weights!r} needs the native runner, but {reason}.") from None
                has_native = False
            self._native, self.weights = native, weights
            if self._new_compiled(model, reset=True) is None:
                self._why_not_compiled = None
                if not has_native and not self._compile(model):
                    message = f"Cannot tune this model, so it keeps the plain runner: {self._why_not_compiled}"
                    warnings.warn(message, stacklevel=3)
            self.prepare(model)

    def prepare(self, model: ModelParts) -> str:
        """Does the work that the first call would, and returns the name of the runner that "auto" means."""
        runner = self.new(model, "auto")
        self.costs(model, runner.name)
        if self.draft_model and runner.new_source:
            self.draft_model.prepare(model, runner, self.weights)
        return runner.name

    def prepare_native(self, model: ModelParts, has_passed: bool) -> None:
        """Raises `NotImplementedError` where it cannot run. A model that `has_passed` the probe is not probed again."""
        self._native.new(model, self.weights, has_passed=has_passed)

    def why_not_native(self, model: ModelParts) -> str | None:
        try:
            self._native.new(model, self.weights)
        except NotImplementedError as reason:
            return str(reason)
        return None

    def new(self, model: ModelParts, name: str, beta: float = 1.0) -> Runner:
        runner = self._new(model, name, beta)
        if draft_model := ASSISTANT.get() or self.draft_model:
            return draft_model.attach(model, runner, self.weights, functools.partial(self.costs, model, runner.name))
        return runner

    def _new(self, model: ModelParts, name: str, beta: float) -> Runner:
        if name in ("auto", "native"):
            try:
                return self._native.new(model, self.weights, beta < 1)
            except NotImplementedError as reason:
                if self.weights:
                    raise ValueError(f"weights={self.weights!r} needs the native runner, but {reason}.") from None
                if name == "native":
                    raise ValueError(f"runner='native' cannot run: {reason}.") from None
                self.why_plain = f"the native runner cannot run: {reason}"
                if self.compiled is None:
                    self._advise(model, str(reason))
        self.check_weights(f"runner={name!r}")
        if name == "compiled" and self.compiled is None and self._why_not_compiled is None:
            self._compile(model)
        if name != "plain" and self.compiled is not None:
            if runner := self._new_compiled(model):
                return runner
            if name == "auto":
                warnings.warn(f"Using the plain runner: {self._why_not_compiled}.", stacklevel=2)
        if name == "compiled":
            raise ValueError(f"runner='compiled' cannot run: {self._why_not_compiled}.")
        return super().new(model, "plain")

    def check_weights(self, other_way: str) -> None:
        """Raises `ValueError` if quantized weights were asked for, which `other_way` of generating would not use."""
        if self.weights:
            raise ValueError(
                f"weights={self.weights!r} cannot go with {other_way}: only the native runner uses them. "
                "optimize_for_generation() goes back to the original weights."
            )

    def costs(self, model: ModelParts, name: str) -> Costs:
        return self.compiled.costs if self.compiled and name == "compiled" else super().costs(model, name)

    def _advise(self, model: ModelParts, why_not_native: str) -> None:
        """Warns of a call that gets the plain runner where its user would expect, or can easily have, a faster one."""
        device = model.backbone.device
        if self._why_not_compiled is None:
            advice = "Where that is to stay, call optimize_for_generation again"
            warnings.warn(f"Using the plain runner, not the native one: {why_not_native}. {advice}.", stacklevel=3)
        elif device.type != "cpu" and self._why_not_compiled is _NOT_OPTIMIZED and not self.has_advised:
            self.has_advised = True
            advice = "Call optimize_for_generation() to compile the step"
            if model.backbone.config.model_type in FAMILIES:
                advice += ", or keep the model on the CPU for the native runner. A pipeline needs device='cpu' for that"
            warnings.warn(f"On {device.type}, TiDAR uses its plain runner, the slowest. {advice}.", stacklevel=3)

    def _new_compiled(self, model: ModelParts, reset: bool = False) -> Runner | None:
        """Returns a compiled runner if there can be one. A compiled step that no longer fits the model is dropped."""
        try:
            return self.compiled.new(model, reset) if self.compiled else None
        except NotImplementedError as reason:
            self.compiled, self._why_not_compiled = None, f"{reason}. Call optimize_for_generation again"
            return None

    def _compile(self, model: ModelParts) -> bool:
        """Prepares the compiled runner, and returns whether that worked."""
        from ..runners.compiled.preparation import CompiledRunners  # It registers operators, which few programs need.

        try:
            with in_eval_mode(model.whole):
                self.compiled = CompiledRunners(model)
        except (OSError, RuntimeError) as error:
            self._why_not_compiled = str(error).strip().splitlines()[0]
        return self.compiled is not None
