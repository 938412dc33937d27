"""Compares the native runner with the model's own layers, before any text depends on it."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...drafter.parts import ModelParts
from ...drafting.plan import Plan
from ...drafting.tree import Guess, Tree
from ..interface import Runner
from ..plain import PlainRunner
from ..probe import differ
from .float32 import InFloat32
from .pages import MappedFiles
from .runner import NativeModel, NativeRunner


def _guesses(runner: Runner) -> list[Guess]:
    return [Guess(token % runner.limits.vocabulary) for token in (1001, 1303, 1711, 1303)]


def _native_logits(runner: Runner, anchors: list[int]) -> list[Tensor]:
    """Runs a root with two guesses, keeps the second, and runs one more token, with a block if it has `anchors`."""
    guesses, row = _guesses(runner), runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses[:3], [-1, 0, 0], [])))
    runner.keep([[0, 2]])
    (second,) = runner.run(Plan().add(row, Tree(guesses[3:], [-1], anchors), needs_mask_logits=True))
    # A text's first token has huge activations that cancel, so rounding can move its logits ten times as far.
    return [first.logits[1:], second.logits, *(() if second.mask_logits is None else second.mask_logits)]


def _plain_logits(runner: Runner, anchors: list[int]) -> list[Tensor]:
    """Returns the same from one step, which reads the weights only once."""
    tree = Tree(_guesses(runner), [-1, 0, 0, 2], [3] * len(anchors))
    (output,) = runner.run(Plan().add(runner.open(), tree, needs_mask_logits=True))
    return [output.logits[1:3], output.logits[3:], *(() if output.mask_logits is None else output.mask_logits)]


def matches_plain(model: ModelParts, native: NativeModel, weights: str | None, files: MappedFiles | None) -> bool:
    # Shares of the logits' size. With 16 bits the native runner rounds its cache, and maybe the inputs of its products.
    tolerance = {"int8": 0.15, "int4": 0.6}.get(weights or "", 1e-3 if native.dtype == torch.float32 else 0.08)

    def product(hidden: Tensor, weight: Tensor) -> Tensor:
        # A few rows at a time, all in one place: `malloc` often fails to use a freed one again.
        parts = weight.split(max(1, (1 << 19) // weight.shape[1]))
        room = torch.empty_like(parts[0], dtype=torch.float32)
        output = torch.cat([linear(hidden, room[: len(part)].copy_(part)) for part in parts], -1)
        if files:
            files.release(weight)
        return output

    for anchors in ([0], []):  # A drafter that gives NaN spoils the tokens too, and so would hide a difference.
        with InFloat32(product):  # A 16-bit model's own rounding can move its logits by a tenth, which would as well.
            expected = _plain_logits(PlainRunner(model), anchors)
        if all(logits.isfinite().all() for logits in expected):
            break
    found = _native_logits(NativeRunner(native), anchors)
    return not any(differ(*pair, tolerance) for pair in zip(found, expected, strict=True))
