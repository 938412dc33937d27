"""Compares the native runner with the model's own layers, before any text depends on it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from ..drafter.parts import ModelParts
from ..drafting.plan import Plan
from ..drafting.tree import Guess, Tree
from ..engine.plain import PlainRunner
from ..engine.probe import differ
from ..engine.runner import Runner
from .pages import ReleasingWeights
from .runner import NativeModel, NativeRunner


def _linear_in_float32(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = weight.split(max(1, (1 << 19) // weight.shape[1]))  # A few rows at a time take no memory to speak of.
    output = torch.cat([linear(hidden, part.float()) for part in parts], -1)
    return output if bias is None else output + bias


class _InFloat32(TorchFunctionMode):
    """Has a 16-bit model compute in float32. Its own rounding can move logits by a tenth, which would hide a fault."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = (_linear_in_float32 if function is linear else function)(*args, **kwargs or {})
        return output.float() if function is embedding else output


def _logits(runner: Runner) -> list[Tensor]:
    """Runs two steps. The first has no block, so that a drafter which gives NaN cannot hide a difference."""
    guesses = [Guess(token % runner.limits.vocabulary) for token in (1001, 1303, 1711)]
    row = runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [])))
    runner.keep([[0, 2]])
    (second,) = runner.run(Plan().add(row, Tree(guesses[1:2], [-1], [0])))
    return [first.token_logits, second.token_logits, second.block(0).logits()]


def matches_plain(model: ModelParts, native: NativeModel, weights: str | None) -> bool:
    # Shares of the logits' size. With 16 bits the native runner rounds its cache, and maybe the inputs of its products.
    tolerance = {"int8": 0.1, "int4": 0.6}[weights] if weights else 1e-3 if native.dtype == torch.float32 else 0.08
    with _InFloat32(), ReleasingWeights() if weights else contextlib.nullcontext():
        expected = _logits(PlainRunner(model))
    return not any(differ(*pair, tolerance) for pair in zip(_logits(NativeRunner(native)), expected, strict=True))
