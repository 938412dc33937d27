"""`Runtime`: one model, ready to generate."""

import functools
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ..checks import check_choice
from ..draft_models.assistant import Assistants
from ..draft_models.base import DraftModel, PreparedNetwork, Target
from ..drafting.costs import Costs
from ..drafting.options import Options
from ..engine.engine import Engine
from ..engine.prefix_cache.cache import CacheSettings
from ..engine.scheduler import Policy
from ..model.parts import ModelParts
from ..runners.chain import plain_runner
from ..runners.eval_mode import in_eval_mode
from ..runners.interface import Runner
from ..runners.measure import measure_costs
from ..runners.memory import free_memory
from ..runners.native.families import FAMILIES
from ..runners.native.obstacles import DropoutError
from ..runners.native.preparation import NativeRunners
from ..runners.native.weights.copy_cache import CopyCache
from ..runners.native.weights.packed import NEEDS_ORIGINALS, first_packed, is_packed
from ..runners.native.weights.pages import MappedFiles
from ..vision.tower import Tower
from .attachments import autocast_of
from .draft_runners import DraftRunners
from .image_cache import ImageCache
from .prefixes.keeper import PrefixKeeper

if TYPE_CHECKING:
    from ..runners.compiled.preparation import CompiledRunners

WEIGHTS = ("int8", "int4")
_NOT_OPTIMIZED = "optimize_for_generation() has not been called"


class Runtime:
    """Owns a model's prepared runners, their costs, its draft models and its prefix cache, and makes engines from them.

    A copy keeps the choice of `weights` and the draft models, and prepares the rest again.

    Attributes:
        weights: "int8" or "int4" if the native runner is to use quantized copies of the weights.
        draft_models: The other networks that guess for the model. At most one of them reads its hidden states.
        image_cache: The embeddings of recent images.
        image_verdicts: For a tower that has been probed, why the model cannot read images with it, or else None.
        prefixes: Holds its prefix cache.
        why_plain: Why "auto" last meant the plain runner.
    """

    def __init__(self, weights: str | None = None, draft_models: tuple[DraftModel, ...] = ()) -> None:
        self._model: weakref.ref[Any] | None = None  # Weak, so that `del model` frees the weights at once.
        self._costs: dict[tuple[object, ...], Costs] = {}
        self._draft_runners = weakref.WeakKeyDictionary[DraftModel, DraftRunners]()
        self.why_plain: str | None = None
        self.weights = weights
        self._native = NativeRunners()
        self.draft_models = draft_models
        self._assistants = Assistants()
        self.image_cache = ImageCache[torch.Tensor]()
        self.image_verdicts = weakref.WeakKeyDictionary[Tower, str | None]()
        self.prefixes = PrefixKeeper()
        self.compiled: CompiledRunners | None = None
        # None where the model was optimized for the native runner, which leaves compiling until it is asked for.
        self._why_not_compiled: str | None = _NOT_OPTIMIZED
        self.has_advised = False  # Whether the user has been told how to get a faster runner on an accelerator.
        self._has_named_dropout = False
        self.suggests_drafter = False  # Whether the user has yet to be told that the model has no drafter.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.weights, self.draft_models)

    def bound_to(self, model: Any) -> "Runtime":
        """Returns the runtime of `model`: this one, unless it serves a model of which `model` is a shallow copy."""
        if self._model is None:
            self._model = weakref.ref(model)
        return self if self._model() is model else Runtime(self.weights, self.draft_models).bound_to(model)

    @property
    def model(self) -> ModelParts:
        if self._model is None or (model := self._model()) is None:
            raise ReferenceError("The model of this runtime has been freed.")
        return model.parts

    def engine(
        self,
        options: Options,
        runner_name: str = "auto",
        policy: Policy | None = None,
        cache: CacheSettings | None = None,
        draft_model: DraftModel | None = None,
    ) -> Engine:
        """Returns an engine without requests. Raises `ValueError` if the runner that was asked for cannot run.

        Args:
            options: Those that its requests will have.
            runner_name: As users pass it for `runner=`.
            policy: How its scheduler shares out rows and steps.
            cache: What its prefix cache keeps. With None it keeps nothing, and only rows that run together share.
            draft_model: Takes the place of the model's own.
        """
        runner = self.runner(runner_name, options.beta)
        costs = self.costs(runner.name) if options.layout == "auto" else None
        proposers = []
        if options.layout in ("auto", "tree"):
            for guessing in [draft_model] if draft_model else self.draft_models:
                proposers.append(guessing.proposer(self._target(guessing, runner)))
        prefix_cache = None if cache is None else self.prefixes.cache_for(runner, self.model, cache)
        return Engine(runner, costs, policy or Policy(), list(filter(None, proposers)), prefix_cache)

    def _target(self, draft_model: DraftModel, runner: Runner) -> Target:
        """Returns what a draft model needs to know of this model, and of one of its runners."""
        runners = self._draft_runners.setdefault(draft_model, DraftRunners())
        runners.native.cache = self._native.cache
        packed = first_packed(self.model.whole)

        def prepare_network(target: Target) -> PreparedNetwork:
            network = draft_model.network(target)
            assert network is not None
            return runners.new(network)

        return Target(
            self.model,
            runner,
            costs=functools.partial(self.costs, runner.name),
            weights=self.weights if packed is None else packed.format,
            has_originals=packed is None,
            can_quantize=runner.name == "native",
            free_memory=self._free_memory,
            prepare_network=prepare_network,
        )

    def _free_memory(self) -> int:
        """Weights that are mapped from a file would count as free memory, though each step reads them."""
        backbone, files = self.model.backbone, MappedFiles()
        read = [] if self.weights else [weight for weight in backbone.stock.parameters() if files.holds(weight)]
        return free_memory(backbone.device) - sum(weight.nbytes for weight in read)

    def why_idle(self, draft_model: DraftModel) -> str | None:
        """Returns why a draft model makes no guesses beside the runner that "auto" means, if it makes none."""
        return draft_model.why_idle(self._target(draft_model, self.runner()))

    def keep_copies_in(self, cache: CopyCache) -> None:
        """Has quantized weights kept on disk from now on, also those of the draft model."""
        self._native.cache = cache

    def suggest_drafter(self) -> None:
        """Warns once, if the model `suggests_drafter` and has not been trained meanwhile."""
        if self.suggests_drafter and not self.draft_models and self.model.drafter.is_untrained:
            self.suggests_drafter = False
            warnings.warn(
                "This stock model was loaded without a drafter, so its guesses come only from the text so far. "
                'For more speed and the same text, pass drafter="auto" to from_pretrained.',
                stacklevel=3,
            )

    def assistant_for(self, arguments: dict[str, Any]) -> DraftModel | None:
        """Returns the `assistant_model` among the arguments of `generate`, unless only stock decoding can use it."""
        return self._assistants.among(arguments, self.model.backbone.config.vocab_size)

    def optimize(self, weights: str | None) -> None:
        """Prepares the native runner or else the compiled one, and warns if there is neither."""
        check_choice("weights", weights, (*WEIGHTS, None))
        if weights and is_packed(self.model.backbone.stock):
            raise ValueError(f"weights={weights!r} {NEEDS_ORIGINALS}.")
        native, has_native = NativeRunners(self._native.cache), True
        with in_eval_mode(self.model.whole):
            try:
                native.new(self.model, weights)
            except NotImplementedError as reason:
                if weights:
                    raise ValueError(f"weights={weights!r} needs the native runner, but {reason}.") from None
                has_native = False
            self._native, self.weights = native, weights
            if self._new_compiled(reset=True) is None:
                self._why_not_compiled = None
                if not has_native and not self._compile():
                    message = f"Cannot tune this model, so it keeps the plain runner: {self._why_not_compiled}"
                    warnings.warn(message, stacklevel=3)
            self.prepare()

    def prepare(self) -> str:
        """Does the work that the first call would, and returns the name of the runner that "auto" means."""
        runner = self.runner("auto")
        self.costs(runner.name)
        for draft_model in self.draft_models:
            draft_model.prepare(self._target(draft_model, runner))
        return runner.name

    def prepare_native(self, has_passed: bool) -> None:
        """Raises `NotImplementedError` where it cannot run. A model that `has_passed` the probe is not probed again."""
        self._native.new(self.model, self.weights, has_passed=has_passed)

    def why_not_native(self) -> str | None:
        try:
            self._native.new(self.model, self.weights)
        except NotImplementedError as reason:
            return str(reason)
        return None

    def runner(self, name: str = "auto", beta: float = 1.0) -> Runner:
        """Returns a runner without rows, for a call with this `beta`. Raises `ValueError` if that one cannot run."""
        if name in ("auto", "native"):
            try:
                return self._native.new(self.model, self.weights, beta < 1)
            except NotImplementedError as reason:
                if self.weights:
                    raise ValueError(f"weights={self.weights!r} needs the native runner, but {reason}.") from None
                if name == "native":
                    raise ValueError(f"runner='native' cannot run: {reason}.") from None
                self.why_plain = f"the native runner cannot run: {reason}"
                if self.compiled is None:
                    self._advise(reason)
        self.check_weights(f"runner={name!r}")
        if name == "compiled" and self.compiled is None and self._why_not_compiled is None:
            self._compile()
        if name != "plain" and self.compiled is not None:
            if runner := self._new_compiled():
                return runner
            if name == "auto":
                warnings.warn(f"Using the plain runner: {self._why_not_compiled}.", stacklevel=2)
        if name == "compiled":
            raise ValueError(f"runner='compiled' cannot run: {self._why_not_compiled}.")
        return plain_runner(self.model, autocast_of(self.model.whole))

    def check_weights(self, other_way: str) -> None:
        """Raises `ValueError` if quantized weights were asked for, which `other_way` of generating would not use."""
        if self.weights:
            raise ValueError(
                f"weights={self.weights!r} cannot go with {other_way}: only the native runner uses them. "
                "optimize_for_generation() goes back to the original weights."
            )

    def costs(self, name: str) -> Costs:
        """Returns the costs of the runner with this name, which are measured when they are first needed."""
        if self.compiled and name == "compiled":
            return self.compiled.costs
        device = self.model.backbone.device
        key = name, device, self.model.backbone.stock.dtype, self.weights, torch.get_num_threads()
        if key not in self._costs:
            # In train mode, dropout would draw random numbers.
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                repeats, seconds = (4, 2.0) if name == "native" else (2, None)
                self._costs[key] = measure_costs(functools.partial(self.runner, name), device, repeats, seconds)
        return self._costs[key]

    def _advise(self, why_not_native: NotImplementedError) -> None:
        """Warns of a call that gets the plain runner where its user would expect, or can easily have, a faster one."""
        device = self.model.backbone.device
        if isinstance(why_not_native, DropoutError):
            if not self._has_named_dropout:
                self._has_named_dropout = True
                warnings.warn(f"Dropout makes `generate` several times slower: {why_not_native}.", stacklevel=3)
        elif self._why_not_compiled is None:
            advice = "Where that is to stay, call optimize_for_generation again"
            warnings.warn(f"Using the plain runner, not the native one: {why_not_native}. {advice}.", stacklevel=3)
        elif device.type != "cpu" and self._why_not_compiled is _NOT_OPTIMIZED and not self.has_advised:
            self.has_advised = True
            advice = "Call optimize_for_generation() to compile the step"
            if self.model.backbone.config.model_type in FAMILIES:
                advice += ", or keep the model on the CPU for the native runner. A pipeline needs device='cpu' for that"
            warnings.warn(f"On {device.type}, TiDAR uses its plain runner, the slowest. {advice}.", stacklevel=3)

    def _new_compiled(self, reset: bool = False) -> Runner | None:
        """Returns a compiled runner if there can be one. A compiled step that no longer fits the model is dropped."""
        try:
            return self.compiled.new(self.model, reset) if self.compiled else None
        except NotImplementedError as reason:
            self.compiled, self._why_not_compiled = None, f"{reason}. Call optimize_for_generation again"
            return None

    def _compile(self) -> bool:
        """Prepares the compiled runner, and returns whether that worked."""
        from ..runners.compiled.preparation import CompiledRunners  # It registers operators, which few programs need.

        try:
            with in_eval_mode(self.model.whole):
                self.compiled = CompiledRunners(self.model)
        except (OSError, RuntimeError) as error:
            self._why_not_compiled = str(error).strip().splitlines()[0]
        return self.compiled is not None
