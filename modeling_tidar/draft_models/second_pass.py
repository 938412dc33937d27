"""Has the model's own masks guess in a forward of their own, with the real root in the first slot of their block.

Nemotron-Labs-Diffusion was trained so. It costs a step, and competes with the blocks of the usual step.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..drafting.constants import DRAFT_CANDIDATES
from ..drafting.costs import Costs
from ..drafting.plan import Likely, Plan, likely_tokens
from ..drafting.source import Foresight
from ..drafting.tree import Guess, Tree
from ..engine.row import Row
from ..model.parts import ModelParts
from ..runners.interface import Runner
from .base import DraftModel
from .line_source import LineSource


class SecondPass(DraftModel):
    title = "the model's own masks"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def attach(self, model: ModelParts, runner: Runner, weights: str | None, costs: Callable[[], Costs]) -> Runner:
        runner.new_source = functools.partial(_Source, self, costs)
        return runner


class _Source(LineSource):
    def __init__(
        self, draft: SecondPass, costs: Callable[[], Costs], runner: Runner, row: Row, foresight: Foresight
    ) -> None:
        super().__init__(draft, runner.limits.block_size - 1, runner.limits, row, foresight)
        self._runner, self._costs = runner, costs()

    def seconds_for(self, depth: int) -> float:
        slots = 1 + self._runner.limits.block_size
        return self._costs(slots, self.row.length, slots * self.row.length) + self._costs.masks

    def likely_after(self, level: list[Guess], depth: int) -> list[Likely]:
        if not depth:
            tree = Tree([Guess(level[0].token)], [-1], [-1])
            (output,) = self._runner.run(Plan().add(self.row.number, tree, needs_mask_logits=True))
            self._runner.keep([[]])
            assert output.mask_logits is not None
            self._likely = likely_tokens(output.mask_logits[0, 1 : 1 + self.depth], DRAFT_CANDIDATES)
        return [self._likely[depth]] * len(level)
