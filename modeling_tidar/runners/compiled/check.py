"""Compiles a tuning, and checks it before and after."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...drafter.parts import ModelParts
from ...drafting.plan import Plan
from ...drafting.tree import Guess, Tree
from ..forward import Layers, PaddedOutput, PaddedPlan, run_plan
from ..interface import Runner
from ..plain import PlainRunner
from ..probe import differ
from .tuning import Tuning


class _Unhooked(nn.Module):
    """Runs plans without the model's own `forward`, which Trainer may have left under autocast."""

    def __init__(self, model: ModelParts) -> None:
        super().__init__()
        self.model = model

    def forward(self, _plan: PaddedPlan, _layers: Layers) -> PaddedOutput:
        with torch.autocast(_plan.ids.device.type, enabled=False):
            return run_plan(self.model, _plan, _layers)


def _two_steps(runner: Runner, vocabulary: int) -> tuple[list[Tensor], list[Tensor]]:
    """Returns their logits and the cache. The first has no block, so that a NaN of the drafter hides no difference."""
    guesses, row = [Guess(token % vocabulary) for token in (5, 6, 7)], runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [])))
    runner.keep([[0, 2]])
    (second,) = runner.run(Plan().add(row, Tree(guesses, [-1, 0, 0], [1])))
    return [first.token_logits, torch.cat([second.token_logits, second.block(0).logits()])], runner.entries(row)


@torch.no_grad()
def compile_checked(model: ModelParts, tuning: Tuning, new_runner: Callable[[ModelParts], Runner]) -> None:
    """Raises `RuntimeError` or `OSError` where compiling fails, or gives other logits than the plain runner's."""
    model, vocabulary = dataclasses.replace(model, whole=_Unhooked(model)), model.backbone.config.vocab_size
    expected, entries = _two_steps(PlainRunner(model), vocabulary)
    heads, _, width = entries[0].shape
    tuning.empty_store = torch.stack(entries).new_empty(len(entries), 0, heads, 0, width)
    for is_compiled in (False, True):
        if is_compiled:
            tuning.compile()
        if any(map(differ, _two_steps(new_runner(model), vocabulary)[0], expected)):
            raise NotImplementedError("its compiled step gives other logits")
