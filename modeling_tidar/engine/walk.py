"""Checks guesses: picks tokens from the AR logits, and follows a tree for as long as it holds them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..drafting.plan import RowOutput, likeliest
from ..drafting.proposer import Outcome
from ..drafting.tree import Tree
from .sampler import Sampler


def walk(
    sampler: Sampler, rows: Sequence[int], trees: Sequence[Tree], outputs: Sequence[RowOutput], beta: float
) -> list[Outcome]:
    """Walks the trees of a request's open `rows` in step, until one of them lacks the token that was picked."""
    picks = outputs[0].picks
    if picks is None and sampler.takes_runs and beta == 1:
        picks = outputs[0].argmax or likeliest(outputs[0].logits).tolist()
    if picks and (outcome := _walk_picks(sampler, trees[0], outputs[0], picks)):
        return [outcome]
    outcomes = [Outcome(tree, output, [0], []) for tree, output in zip(trees, outputs, strict=True)]
    walking = dict(zip(rows, outcomes, strict=True))
    while walking:
        tokens = sampler.pick({row: _logits(outcome, beta) for row, outcome in walking.items()})
        for row, outcome in walking.items():
            outcome.new_tokens.append(tokens[row])
        walking = {row: outcome for row, outcome in walking.items() if sampler.writes(row)}
        children = [outcome.tree.child(outcome.path[-1], tokens[row]) for row, outcome in walking.items()]
        if None in children:
            break
        for outcome, child in zip(walking.values(), filter(None, children), strict=True):
            outcome.path.append(child)
    return outcomes


def _walk_picks(sampler: Sampler, tree: Tree, output: RowOutput, picks: list[int]) -> Outcome | None:
    """Accepts guesses while they equal the pick at their parent, and hands them to the sampler at once."""
    path = [0]
    while (child := tree.child(path[-1], picks[path[-1]])) is not None:
        path.append(child)
    written = [picks[index] for index in path]
    count = sampler.take_run(written)
    return Outcome(tree, output, path[:count], written[:count]) if count else None


def _logits(outcome: Outcome, beta: float) -> Tensor:
    """Returns the logits at the end of the path so far. Below 1, `beta` mixes in the first mask of the block there."""
    tree, output, token = outcome.tree, outcome.output, outcome.path[-1]
    if beta == 1:
        return output.logits[token]
    assert output.mask_logits is not None
    from_mask = output.mask_logits[tree.anchors.index(token), 0]
    mixed = beta * output.logits[token].float() + (1 - beta) * from_mask.float()
    if not (output.is_finite and torch.isfinite(from_mask).all()):
        raise ValueError(f"beta={beta} picks tokens from the masks' logits, and those are not finite. Use beta=1.")
    return mixed
