"""Measures what a runner's steps cost on this machine."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..drafting.constants import HOST_SECONDS_PER_GUESS
from ..drafting.costs import Costs
from ..drafting.guesser import Guesser
from ..drafting.hints import SamplingHints
from ..drafting.plan import Limits, Plan, SamplingParams
from ..drafting.proposer import Draft, Outcome, Search
from ..drafting.record import Record
from ..drafting.tree import Guess, Tree
from .interface import Runner

_LONG_CONTEXT = 512  # Steps are also timed after this many tokens.


class _Stopwatch:
    """Times steps on a runner's `rows`, which are all alike."""

    def __init__(self, runner: Runner, kv: list[Tensor] | None = None, rows: int = 1) -> None:
        self.runner, self.rows = runner, [runner.open(kv) for _ in range(rows)]
        self.guessing = math.inf  # The least time that growing guesses has taken.
        self._warm: set[tuple[int, int]] = set()

    def __call__(self, tokens: int, blocks: int = 0) -> float:
        """Returns the seconds for a root with `tokens - 1` guesses. If it has a block, it then grows guesses."""
        limits = self.runner.limits
        parents = list(range(tokens - 1)) if limits.is_recurrent else [0] * (tokens - 1)
        # The tokens differ, so that a mixture of experts reads as many experts as it would for real guesses.
        tree = Tree([Guess(token * 101 % limits.vocabulary) for token in range(tokens)], [-1, *parents], [0] * blocks)
        plan = Plan()
        for row in self.rows:
            plan.add(row, tree, params=SamplingParams())
        if limits.shape and (tokens, blocks) not in self._warm:
            self._warm.add((tokens, blocks))
            self.runner.run(plan)  # It captures the shape.
        start = time.perf_counter()
        output = self.runner.run(plan)[0]
        if output.picks is None:
            output.logits[0, 0].item()  # Waits for an accelerator.
        end = time.perf_counter()
        if blocks:
            self._grow_guesses(Outcome(tree, output, [0], [0]))
            self.guessing = min(self.guessing, time.perf_counter() - end)
        return end - start

    def _grow_guesses(self, outcome: Outcome) -> None:
        limits = self.runner.limits
        guesser = Guesser(limits, self.runner.head)
        search = Search(depth=min(limits.block_size - 1 + limits.head_reach, 4), width=4)
        draft = Draft(0, Guess(0), search, SamplingHints())
        record = Record(has_head_reach=limits.head_reach > 0)
        guesser.observe(draft, record, outcome)
        guesser.grow([draft], [record])


def _sizes(limits: Limits, device: torch.device) -> list[int]:
    """Returns the sizes of step that may be worth timing, after that of one slot."""
    if limits.is_recurrent:
        return [4, 8, 16, 32]
    if device.type != "cpu" or limits.shape:
        return [16, 64, 256]
    sizes = (8, 16, 32, 64) if limits.pads else (2, 3, 4, 6, 8, 12, 16, 32, 48, 64)
    return [slots for slots in sizes if slots % limits.grain == 0]


@torch.no_grad()
def measure_costs(
    new_runner: Callable[[], Runner], device: torch.device, repeats: int, patience: float | None = None
) -> Costs:
    """Times each kind of step `repeats` times in turn, and keeps its best. No round starts after `patience` seconds.

    Sizes grow until a step costs twice the first. Two of them are also timed after a long text.
    """
    short, deadline = _Stopwatch(runner := new_runner()), time.perf_counter() + (patience or math.inf)
    limits = runner.limits
    short(1)
    runner.keep([[0]])
    best = {(short, 1, 0): short(1)}
    least = limits.block_size + 1 if limits.pads else max(16, 3 * limits.block_size)
    for slots in _sizes(limits, device):
        best[short, slots, 0] = short(slots)
        if slots >= least and best[short, slots, 0] > 2 * best[short, 1, 0]:
            break
    sizes = [slots for _, slots, _ in best]
    context = min(_LONG_CONTEXT, limits.positions.drafting_limit - 2)
    several = next((slots for slots in sizes if slots >= 8), sizes[-1])
    long = _Stopwatch(new_runner(), [part.expand(-1, context, -1) for part in runner.read_kv(short.rows[0])])
    best |= {(short, 4, 1): short(4, 1), (long, 1, 0): long(1), (long, several, 0): long(several)}
    # A GPU's time hardly grows within one row's slots, and so does not tell what a batch costs.
    batch = _Stopwatch(new_runner(), rows=4) if limits.shape and sizes[-1] == limits.slots else None
    best |= {(batch, limits.slots, 0): batch(limits.slots)} if batch else {}
    for _ in range(repeats - 1):
        if time.perf_counter() > deadline:
            break
        best = {kind: min(seconds, kind[0](*kind[1:])) for kind, seconds in best.items()}

    seconds = [best[short, slots, 0] for slots in sizes]
    if batch:
        sizes, seconds = [*sizes, 4 * limits.slots], [*seconds, best[batch, limits.slots, 0]]
    # Noise only adds time, so a step costs no more than a larger one.
    costs = Costs(sizes, list(itertools.accumulate(reversed(seconds), min))[::-1], grain=limits.grain)
    few, many = (max(0.0, best[long, slots, 0] - best[short, slots, 0]) / context for slots in (1, several))
    per_pair = max(0.0, many - few) / (several - 1)
    with_block = math.prod(limits.shape(1, 4 + limits.block_size)) if limits.shape else 4 + limits.block_size
    masks = max(0.0, best[short, 4, 1] - costs(with_block))
    per_cached = max(0.0, few - per_pair)
    costs = dataclasses.replace(costs, per_guess=HOST_SECONDS_PER_GUESS if limits.picks_on else 0.0)
    costs.is_correctable = runner.name == "native"
    return dataclasses.replace(costs, masks=masks, guessing=short.guessing, per_cached=per_cached, per_pair=per_pair)
