"""What a step costs. A table, not a clock, steers the planner, so that runs repeat."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """The seconds that a runner's steps take.

    Attributes:
        slots: Sizes of step, rising.
        seconds: What a step of each size takes over an empty cache.
        masks: What it adds to have blocks among the slots.
        guessing: What it takes each row that has one to grow guesses from it.
        per_cached: What each token in the KV cache adds, for being read.
        per_pair: What each pair of a slot and a cached token of its row adds.
        grain: Steps of more slots than this cost what its next multiple does.
        per_guess: What the host spends on each guess. It is counted only where slots are next to free.
    """

    slots: list[int]
    seconds: list[float]
    masks: float = 0.0
    per_cached: float = 0.0
    per_pair: float = 0.0
    grain: int = 1
    guessing: float = 0.0
    per_guess: float = 0.0

    def __call__(self, slots: int, cached: int = 0, pairs: int = 0) -> float:
        """Returns the seconds of a step without blocks. All three counts are sums over its rows."""
        slots += -slots % self.grain if slots > self.grain else 0
        right = min(max(bisect.bisect_left(self.slots, slots), 1), len(self.slots) - 1)
        slope = (self.seconds[right] - self.seconds[right - 1]) / (self.slots[right] - self.slots[right - 1])
        if slots > self.slots[-1]:
            # Noise can make the last stretch look flat, and a large batch would then draft at a loss.
            slope = max(slope, (self.seconds[-1] - self.seconds[0]) / (self.slots[-1] - self.slots[0]))
        over_empty_cache = self.seconds[right] + slope * (slots - self.slots[right])
        return over_empty_cache + cached * self.per_cached + pairs * self.per_pair
