"""Compares the native runner with the model's own layers, before any text depends on it."""

import torch
from torch import Tensor

from ...drafter.parts import ModelParts
from ...drafting.plan import Plan
from ...drafting.tree import Guess, Tree
from ..interface import Runner
from ..plain import PlainRunner
from ..probe import differ
from .float32 import InFloat32
from .pages import MappedFiles
from .runner import NativeModel, NativeRunner


def _logits(runner: Runner) -> list[Tensor]:
    """Runs two steps. The first has no block, so that a drafter which gives NaN cannot hide a difference."""
    guesses = [Guess(token % runner.limits.vocabulary) for token in (1001, 1303, 1711)]
    row = runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [])))
    runner.keep([[0, 2]])
    (second,) = runner.run(Plan().add(row, Tree(guesses[1:2], [-1], [0]), needs_mask_logits=True))
    assert second.mask_logits is not None
    # A text's first token has huge activations that cancel, so rounding can move its logits ten times as far.
    return [first.logits[1:], second.logits, second.mask_logits[0]]


def matches_plain(model: ModelParts, native: NativeModel, weights: str | None, files: MappedFiles | None) -> bool:
    # Shares of the logits' size. With 16 bits the native runner rounds its cache, and maybe the inputs of its products.
    tolerance = {"int8": 0.15, "int4": 0.6}.get(weights or "", 1e-3 if native.dtype == torch.float32 else 0.08)
    # A 16-bit model's own rounding can move its logits by a tenth, which would hide a fault.
    with InFloat32((lambda _, weight: files.release(weight)) if files else None):
        expected = _logits(PlainRunner(model))
    return not any(differ(*pair, tolerance) for pair in zip(_logits(NativeRunner(native)), expected, strict=True))
