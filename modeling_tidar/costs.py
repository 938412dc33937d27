"""Measures what a step costs on this machine. A table, not a clock, steers a call, so that runs repeat."""

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .row import Row
from .step import Step
from .tree import Guess, Tree


@dataclass(frozen=True)
class Costs:
    """Seconds for a step of each of `slots` tokens, and what it adds to have masks among them and to guess."""

    slots: list[int]
    seconds: list[float]
    masks: float

    def __call__(self, slots: int) -> float:
        right = min(max(bisect.bisect_left(self.slots, slots), 1), len(self.slots) - 1)
        slope = (self.seconds[right] - self.seconds[right - 1]) / (self.slots[right] - self.slots[right - 1])
        return self.seconds[right] + slope * (slots - self.slots[right])


def _runner(step: Step, tokens: int, blocks: int) -> Callable[[], float]:
    """Returns a function that times a step over a root with `tokens - 1` children."""
    block_size = step.model.config.block_size
    tree = Tree([Guess(0) for _ in range(tokens)], [-1] + [0] * (tokens - 1), [0] * blocks)

    def run() -> float:
        start = time.perf_counter()
        output = step([tree])
        if blocks:
            row = Row([0], lookup=False)
            row.advance(tree, [0], 0, output, 0, block_size)
            row.guess(step, min(block_size - 1, 4), 4, 0.0)
        output.logits[0, 0, 0].item()  # Waits for an accelerator.
        return time.perf_counter() - start

    return run


@torch.no_grad()
def measure_costs(step: Step, repeats: int) -> Costs:
    """Times each size `repeats` times in turn, and keeps its best. Sizes grow until a step costs twice the first."""
    block_size = step.model.config.block_size
    runners = {1: _runner(step, 1, 0)}
    runners[1]()
    best = {1: runners[1]()}
    for slots in (8, 16, 32, 64) if step.device.type == "cpu" else (16, 64, 256):
        runners[slots] = _runner(step, slots, 0)
        best[slots] = runners[slots]()
        if slots > block_size and best[slots] > 2 * best[1]:
            break
    masked, masked_slots = _runner(step, 4, 1), 4 + block_size
    with_masks = masked()
    for _ in range(repeats - 1):
        best = {slots: min(best[slots], runner()) for slots, runner in runners.items()}
        with_masks = min(with_masks, masked())
    # Noise must not make a larger step look cheaper.
    seconds = list(itertools.accumulate(reversed(best.values()), min))[::-1]
    return Costs(list(best), seconds, max(0.0, with_masks - Costs(list(best), seconds, 0.0)(masked_slots)))
