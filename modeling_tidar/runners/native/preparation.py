"""Prepares a model for the native runner, and keeps that up to date."""

import threading
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.parts import ModelParts
from ..watch import Watch, digest
from . import library
from .description import describe
from .matrices import Matrices
from .obstacles import obstacle_in_call, obstacle_in_layers
from .probe import Probe
from .runner import NativeModel, NativeRunner
from .weights.copy_cache import CopyCache
from .weights.pages import MappedFiles
from .weights.quantize import quantized_copies


@dataclass(frozen=True)
class _Prepared:
    """The outcome for one state of a model: what its runners share, or why there can be none.

    `loras` has each LoRA tensor that was copied, with its hash. `watch` only samples those, which is quicker.
    """

    choices: tuple[str, str | None]
    watch: Watch
    loras: list[tuple[Tensor, int]]
    outcome: NativeModel | str

    def has_same_weights(self, model: ModelParts, masks_decide: bool) -> bool:
        loras = self.loras if masks_decide else []
        return self.watch.has_same_weights(model) and all(digest(tensor) == known for tensor, known in loras)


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
        self._lock = threading.Lock()

    def new(
        self, model: ModelParts, weights: str | None, masks_decide: bool = False, has_passed: bool = False
    ) -> NativeRunner:
        """Returns a runner without rows. Raises `NotImplementedError`, with the reason, where there can be none."""
        with self._lock:
            if self._prepared and not self._prepared.has_same_weights(model, masks_decide):
                self._prepared = None  # At once, since it keeps the old weights in memory.
            if obstacle := obstacle_in_call(model) or self._missing_library():
                raise NotImplementedError(obstacle)
            choices, prepared = (library.instruction_set(), weights), self._prepared
            if not (prepared and prepared.choices == choices and prepared.watch.has_same_modules()):
                # What was prepared stays meanwhile: it fits again once a hook is removed, or train mode ends.
                if obstacle := obstacle_in_layers(model):
                    raise NotImplementedError(obstacle)
                self._prepared = prepared = None
                self._prepared = prepared = self._prepare(model, *choices, not (has_passed or self.only_guesses))
        if isinstance(prepared.outcome, str):
            raise NotImplementedError(prepared.outcome)
        return NativeRunner(prepared.outcome, model.taps)

    @staticmethod
    def _missing_library() -> str | None:
        if library.cpp is None and not NativeRunners._has_warned:
            NativeRunners._has_warned = True
            warnings.warn(
                f"TiDAR is several times slower without its native runner: {library.why_missing}.", stacklevel=1
            )
        return library.why_missing

    @torch.no_grad()
    def _prepare(self, model: ModelParts, instructions: str, weights: str | None, probes: bool) -> _Prepared:
        backbone, files, matrices = model.backbone, MappedFiles() if weights else None, Matrices(instructions)
        outcome: NativeModel | str
        try:
            probe = Probe(model, instructions, files) if probes else None
            _refuse(probe.fault_in_description() if probe else None, instructions)
            if weights and files:
                matrices = Matrices(instructions, quantized_copies(model, weights, self.cache, files))
            outcome = describe(model, matrices, weights)
            _refuse(probe.fault_in(outcome, weights) if probe else None, instructions)
        except NotImplementedError as error:
            outcome = str(error)
        sampled = [*matrices.rough_copies.values(), *matrices.lora_copies]
        watch = Watch(model, [*matrices.exact_copies.values(), *backbone.decoder.buffers()], sampled)
        return _Prepared(
            (instructions, weights), watch, [(lora, digest(lora)) for lora in matrices.lora_copies], outcome
        )


def _refuse(fault: str | None, instructions: str) -> None:
    """Warns and raises if the probe has found a `fault`."""
    if fault:
        reason = f"with the instruction set {instructions}, {fault} did not match the model's own"
        warnings.warn(f"Not using the native runner, which is several times faster: {reason}.", stacklevel=1)
        raise NotImplementedError(reason)
