"""What a step costs. A table steers the planner, and not the clock, whose noise would make its choices jump about."""

import bisect
from dataclasses import dataclass

# Reading the weights and computing overlap. A step's time to this power is near the sum of their times to this power.
_OVERLAP = 4
# A step corrects the table if it takes less than this share of its time there.
_QUICKER = 0.85
# It tells of memory only if computing takes at most the first share of its time, and attention the second.
_MOST_COMPUTING, _MOST_ATTENTION = 0.8, 0.15


@dataclass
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
        is_correctable: Whether `note_step` may change it. That is for runners whose bits no layout changes.
    """

    slots: list[int]
    seconds: list[float]
    masks: float = 0.0
    per_cached: float = 0.0
    per_pair: float = 0.0
    grain: int = 1
    guessing: float = 0.0
    per_guess: float = 0.0
    is_correctable: bool = False

    def note_step(self, slots: int, cached: int, pairs: int, seconds: float) -> None:
        """Lowers the time of reading the weights, if a step has shown that memory is quicker than it was measured.

        Freshly loaded weights are often slow to read for a while. A table from that time takes slots to be free that
        are not.
        """
        expected = self(slots)
        attention = cached * self.per_cached + pairs * self.per_pair
        observed = seconds - attention
        if not self.is_correctable or observed >= _QUICKER * expected or attention > _MOST_ATTENTION * seconds:
            return
        per_slot = self.seconds[-1] / self.slots[-1]  # The largest step is bound by computing.
        if slots * per_slot > _MOST_COMPUTING * observed:
            return

        def reading(size: int, time: float) -> float:
            """Returns the time of reading within a step's `time`, to the power of the overlap."""
            return max(0.0, time**_OVERLAP - (size * per_slot) ** _OVERLAP)

        saved = 1 - reading(slots, observed) / reading(slots, expected)
        self.seconds = [
            (time**_OVERLAP - saved * reading(size, time)) ** (1 / _OVERLAP)
            for size, time in zip(self.slots, self.seconds, strict=True)
        ]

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
