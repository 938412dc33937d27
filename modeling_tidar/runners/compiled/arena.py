"""All that CUDA graphs need at fixed addresses, and the graphs. It serves one runner after another."""

import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from ...drafting.plan import DRAWS_AHEAD
from .cache import FixedCache
from .frame import Frame
from .graphs import Graphs, Step
from .shapes import rounded_rows


class _Fetched:
    """A captured function, whose results come to the host in one copy."""

    def __init__(self, graphs: Graphs, compute: Callable[[], list[Tensor]]) -> None:
        shapes = self._shapes = list[torch.Size]()

        def joined() -> Tensor:
            parts = compute()
            shapes[:] = [part.shape for part in parts]
            return torch.cat([part.flatten().float() for part in parts])

        self._replay = graphs.capture(joined)

    def __call__(self) -> list[np.ndarray]:
        values, parts = self._replay().cpu().numpy().copy(), []
        for shape in self._shapes:
            parts.append(values[: (size := math.prod(shape))].reshape(shape))
            values = values[size:]
        return parts


class Arena:
    """`empty` is a cache without rows or entries, and `output_weight` is the output layer's.

    Attributes:
        rings: (count, `DRAWS_AHEAD`, vocabulary) The random numbers of the rows that sample.
    """

    def __init__(self, empty: Tensor, output_weight: Tensor, captures: bool) -> None:
        self.device, self._output_weight, self._captures = empty.device, output_weight.detach(), captures
        own = weakref.proxy(self)  # Without a cycle, the device's memory is freed as soon as the arena is dropped.
        self.cache = FixedCache(empty, lambda: own._forget())
        self.rings = empty.new_empty(0, DRAWS_AHEAD, len(output_weight), dtype=torch.float32)
        self._frames: dict[tuple[int, int], Frame] = {}
        self._forget()

    def _forget(self) -> None:
        self._graphs = Graphs(self.device, self._captures)
        self._forwards: dict[Hashable, Step] = {}
        self._fetched: dict[Hashable, _Fetched] = {}

    @property
    def graphs(self) -> int:
        return len(self._forwards) + len(self._fetched)

    def frame(self, rows: int, slots: int) -> Frame:
        if (rows, slots) not in self._frames:
            self._frames[rows, slots] = Frame(rows, slots, self._output_weight)
        return self._frames[rows, slots]

    def reserve_rings(self, count: int) -> None:
        if count > len(old := self.rings):
            with torch.inference_mode(False):
                self.rings = old.new_ones(rounded_rows(count), *old.shape[1:])
            self.rings[: len(old)] = old
            self._fetched = {}

    def has(self, shape: Hashable) -> bool:
        return shape in self._forwards

    def run(self, shape: Hashable, step: Step) -> None:
        """Replays the graph of this shape. The first time it captures `step`, which then runs more than once."""
        if shape not in self._forwards:
            self._forwards[shape] = self._graphs.capture(step)
        self._forwards[shape]()

    def fetch(self, shape: Hashable, compute: Callable[[], list[Tensor]]) -> list[np.ndarray]:
        """The same for a function with results. This waits for the device."""
        if shape not in self._fetched:
            self._fetched[shape] = _Fetched(self._graphs, compute)
        return self._fetched[shape]()
