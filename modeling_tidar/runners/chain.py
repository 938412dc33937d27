"""The plain runner for a backbone with recurrent or convolutional layers. A row's guesses must form one chain."""

import dataclasses
from typing import Any

from torch import Tensor

from ..backbone.chains import Chains, Point, State
from ..drafting.options import LAYOUTS
from ..model.parts import ModelParts
from .plain import Batch, PlainRunner


class ChainRunner(PlainRunner):
    """A forward leaves the recurrent state after each guess, and `keep` takes the one where the path ends."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        layouts = tuple(layout for layout in LAYOUTS if layout != "tree")
        self.limits = dataclasses.replace(self.limits, layouts=layouts, is_recurrent=True)
        self._states: dict[int, dict[str, State]] = {}
        self._lengths: dict[int, int] = {}  # Of the parked rows.

    def close(self, row: int) -> None:
        super().close(row)
        self._states.pop(row, None)
        self._lengths.pop(row, None)

    def reusable(self, row: int, length: int) -> int:
        return length if length == (self._lengths.get(row) or self.length(row)) else 0

    def copy(self, row: int, length: int) -> int:
        if length != self.reusable(row, length):
            raise ValueError("A recurrent state cannot go back, so only a whole row can be copied.")
        twin = super().copy(row, length)
        self._states[twin], self.cache.lengths[twin] = self._states.get(row, {}), length
        return twin

    def park(self, row: int) -> int:
        states, length = self._states.get(row, {}), self.length(row)
        size = super().park(row)
        self._states[row], self._lengths[row] = states, length
        return size + sum(tensor.nbytes for state in states.values() for tensor in state.values())

    def _forward(self, batch: Batch) -> Tensor:
        size = self.limits.block_size
        tokens, blocks, ends = [], [], []
        for index, part in enumerate(batch.rows):
            count, first = len(part.tokens), index * (batch.tokens + batch.blocks * size)
            if part.parents != list(range(-1, count - 1)):
                raise ValueError("Recurrent layers take a chain of guesses, and no tree.")
            tokens.append(range(first, first + count))
            for number, anchor in enumerate(part.anchors):
                first_mask = first + batch.tokens + number * size
                blocks.append((range(first_mask, first_mask + size), Point(index, anchor + 1)))
            ends += [Point(index, offset + 1) for offset in range(part.root, count)]
        starts = [self._states.get(part.row, {}) for part in batch.rows]
        batch.chains = Chains([*tokens], blocks, self.device, starts, ends)
        return super()._forward(batch)

    def _keep(self, batch: Batch, kept: list[list[int]]) -> None:
        assert batch.chains is not None
        super()._keep(batch, kept)
        for index, (part, slots) in enumerate(zip(batch.rows, kept, strict=True)):
            if slots:
                end = Point(index, len(slots))
                self._states[part.row] = {name: _cloned(states[end]) for name, states in batch.chains.states.items()}


def _cloned(state: State) -> dict[tuple[str, int], Tensor]:
    """Copies a state's tensors, which as views would hold on to the states of all rows."""
    return {key: tensor.clone() for key, tensor in state.items()}


def plain_runner(model: ModelParts, *more: Any) -> PlainRunner:
    """Returns the kind of plain runner that a model needs. It takes the arguments of `PlainRunner`."""
    return (ChainRunner if model.backbone.is_recurrent else PlainRunner)(model, *more)
