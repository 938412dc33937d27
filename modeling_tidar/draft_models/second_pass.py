"""Has the model's own masks guess in a forward of their own, with the real root in the first slot of their block.

Nemotron-Labs-Diffusion was trained so. It costs a step, and competes with the blocks of the usual step.
"""

from collections.abc import Sequence
from typing import Any

from ..drafting.constants import DRAFT_CANDIDATES
from ..drafting.plan import Likely, Plan, likely_tokens
from ..drafting.proposer import Draft, Proposer, RowStart
from ..drafting.tree import Guess, Tree
from .base import DraftModel, Target
from .line_proposer import LineProposer, LineRow


class SecondPass(DraftModel):
    title = "the model's own masks"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def proposer(self, target: Target) -> Proposer:
        return _SecondPassProposer(self, target, target.runner.limits.block_size - 1)


class _Row(LineRow):
    likely: list[Likely]  # What each mask of this step's block expects.


class _SecondPassProposer(LineProposer[_Row]):
    def open(self, row: int, start: RowStart) -> None:
        self.states[row] = _Row()

    def seconds_for(self, depth: int, context: int, rows: int) -> float:
        costs = self.target.costs()
        slots = rows * (1 + self.target.runner.limits.block_size)
        return costs(slots, rows * context, slots * context) + costs.masks

    def likely_after(self, drafts: Sequence[Draft]) -> list[list[Likely]]:
        if not drafts[0].depth:
            self._run_blocks(drafts)
        return [[self.states[draft.row].likely[draft.depth]] * len(draft.level) for draft in drafts]

    def _run_blocks(self, drafts: Sequence[Draft]) -> None:
        plan = Plan()
        for draft in drafts:
            plan.add(draft.row, Tree([Guess(draft.root.token)], [-1], [-1]), needs_mask_logits=True)
        for draft, output in zip(drafts, self.target.runner.run(plan), strict=True):
            assert output.mask_logits is not None
            state = self.states[draft.row]
            state.likely = likely_tokens(output.mask_logits[0, 1 : 1 + state.depth], DRAFT_CANDIDATES)
        self.target.runner.keep([[] for _ in drafts])
