"""Prepares a model for the native runner, and keeps that up to date."""

import dataclasses
import threading
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.parts import ModelParts
from ..watch import Watch, digest, outline_of
from . import library
from .adapters import Adapters, without_adapters
from .description import describe
from .matrices import Matrices
from .obstacles import obstacle_in_call
from .probe import Probe
from .runner import NativeModel, NativeRunner
from .weights.copy_cache import CopyCache
from .weights.pages import MappedFiles
from .weights.quantize import quantized_copies


@dataclass(frozen=True)
class _Prepared:
    """The outcome for one state of a model without its adapters: what its runners share, or why there can be none.

    `loras` has each of the drafter's LoRA tensors that was copied, with its hash. `watch` only samples those, which is
    quicker.
    """

    choices: tuple[str, str | None]
    outline: list[object]
    watch: Watch
    loras: list[tuple[Tensor, int]]
    outcome: NativeModel | str

    def has_same_values(self, masks_decide: bool) -> bool:
        loras = self.loras if masks_decide else []
        return self.watch.has_same_values() and all(digest(tensor) == known for tensor, known in loras)


@dataclass(frozen=True)
class _Adapted:
    """What was prepared, with the adapters that act. `watch` knows the user's own modules, with PEFT's among them."""

    watch: Watch
    adapters: Adapters
    native: NativeModel


class NativeRunners:
    """Makes the native runners of one model. Threads may share it.

    Attributes:
        cache: Where quantized copies are kept between processes, if anywhere.
        only_guesses: Whether no token depends on these runners. Then they need no probe.
    """

    _has_warned = False

    def __init__(self, cache: CopyCache | None = None, only_guesses: bool = False) -> None:
        self.cache, self.only_guesses = cache, only_guesses
        self._prepared: _Prepared | None = None
        self._adapted: _Adapted | None = None
        self._wrapped: dict[str, tuple[str, ...]] = {}  # As in the latest `Adapters`.
        self._passed: object = None  # The choices and the outline that last got a runner. New values need no probe.
        self._lock = threading.Lock()

    def new(
        self, model: ModelParts, weights: str | None, masks_decide: bool = False, has_passed: bool = False
    ) -> NativeRunner:
        """Returns a runner without rows. Raises `NotImplementedError`, with the reason, where there can be none."""
        # The C++ code computes in the weights' own precision, and so must all that it is compared with.
        with self._lock, torch.autocast("cpu", enabled=False):
            if self._prepared and not self._prepared.has_same_values(masks_decide):
                self._prepared = self._adapted = None  # At once, since they keep the old weights in memory.
            if obstacle := obstacle_in_call(model) or self._missing_library():
                raise NotImplementedError(obstacle)
            choices, adapted = (library.instruction_set(), weights), self._adapted
            is_current = adapted and adapted.watch.has_same_modules() and adapted.watch.has_same_weights(model)
            if not (adapted and is_current and self._prepared and self._prepared.choices == choices):
                del adapted  # It would keep old weights in memory while new copies are made.
                self._adapted = adapted = self._update(model, choices, has_passed)
        return NativeRunner(adapted.native, model.taps)

    def _update(self, model: ModelParts, choices: tuple[str, str | None], has_passed: bool) -> _Adapted:
        """Does only the work that a change calls for. A new mode needs none, and other adapters need little."""
        # What was prepared stays if this raises: it fits again once a hook is removed, or dropout ends.
        bare, adapters = without_adapters(model)
        outline = outline_of(bare)
        if not self._fits(bare, choices, outline, adapters):
            self._prepared = self._adapted = None
            probes = not (has_passed or self.only_guesses or _are_equal(self._passed, (choices, outline)))
            self._prepared = self._prepare(bare, outline, *choices, probes)
        self._wrapped = adapters.wrapped
        assert self._prepared is not None
        if isinstance(base := self._prepared.outcome, str):
            raise NotImplementedError(base)
        self._passed = choices, outline
        if self._adapted and self._adapted.adapters.act_as(adapters):
            native = self._adapted.native
        else:
            native = adapters.added_to(base, choices[0])
        return _Adapted(Watch(model, hashed=adapters.scale_tensors), adapters, native)

    def _fits(
        self, bare: ModelParts, choices: tuple[str, str | None], outline: list[object], adapters: Adapters
    ) -> bool:
        """Whether what was prepared still serves this model."""
        prepared = self._prepared
        if prepared is None or prepared.choices != choices or adapters.may_have_merged_since(self._wrapped):
            return False
        return prepared.watch.has_tensors_of(bare) and _are_equal(prepared.outline, outline)

    @staticmethod
    def _missing_library() -> str | None:
        if library.cpp is None and not NativeRunners._has_warned:
            NativeRunners._has_warned = True
            warnings.warn(
                f"TiDAR is several times slower without its native runner: {library.why_missing}.", stacklevel=1
            )
        return library.why_missing

    @torch.no_grad()
    def _prepare(
        self, model: ModelParts, outline: list[object], instructions: str, weights: str | None, probes: bool
    ) -> _Prepared:
        backbone, files, matrices = model.backbone, MappedFiles() if weights else None, Matrices(instructions)
        outcome: NativeModel | str
        try:
            probe = Probe(model, instructions, files) if probes else None
            _refuse(probe.fault_in_description() if probe else None, instructions)
            if weights and files:
                matrices = Matrices(instructions, quantized_copies(model, weights, self.cache, files))
            outcome = dataclasses.replace(
                describe(model, matrices, weights), copied=matrices.copied_ids(backbone.stock)
            )
            _refuse(probe.fault_in(outcome, weights) if probe else None, instructions)
        except NotImplementedError as error:
            outcome = str(error)
        sampled = [*matrices.rough_copies.values(), *matrices.lora_copies]
        watch = Watch(model, [*matrices.exact_copies.values(), *backbone.decoder.buffers()], sampled)
        loras = [(lora, digest(lora)) for lora in matrices.lora_copies]
        return _Prepared((instructions, weights), outline, watch, loras, outcome)


def _are_equal(one: object, other: object) -> bool:
    try:
        return one == other
    except (RuntimeError, ValueError):  # A setting holds arrays, which have no single answer to `==`.
        return False


def _refuse(fault: str | None, instructions: str) -> None:
    """Warns and raises if the probe has found a `fault`."""
    if fault:
        reason = f"with the instruction set {instructions}, {fault} did not match the model's own"
        warnings.warn(f"Not using the native runner, which is several times faster: {reason}.", stacklevel=1)
        raise NotImplementedError(reason)
