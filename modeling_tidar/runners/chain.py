"""The plain runner for a backbone with recurrent or convolutional layers. A row's guesses must form one chain."""

import dataclasses

from torch import Tensor

from ..backbone.chains import Chains, Point, State
from ..drafter.parts import ModelParts
from ..drafting.options import LAYOUTS
from ..drafting.plan import Plan
from .forward import Layers, PaddedPlan
from .plain import PlainRunner


class ChainRunner(PlainRunner):
    """A forward leaves the state after each guess, and `keep` takes the one where the path ends."""

    def __init__(self, model: ModelParts) -> None:
        super().__init__(model)
        layouts = tuple(layout for layout in LAYOUTS if layout != "tree")
        self.limits = dataclasses.replace(self.limits, layouts=layouts, is_recurrent=True)
        self._states: dict[int, dict[str, State]] = {}
        self._lengths: dict[int, int] = {}  # Of the parked rows.
        self._ran: tuple[list[int], Chains] | None = None

    def close(self, row: int) -> None:
        super().close(row)
        self._states.pop(row, None)
        self._lengths.pop(row, None)

    def copy(self, row: int, length: int) -> int:
        if length != (self._lengths.get(row) or self.length(row)):
            raise ValueError("A recurrent state cannot go back, so only a whole row can be copied.")
        twin = super().copy(row, length)
        self._states[twin], self.cache.lengths[twin] = self._states.get(row, {}), length
        return twin

    def park(self, row: int) -> int:
        states, length = self._states.get(row, {}), self.length(row)
        size = super().park(row)
        self._states[row], self._lengths[row] = states, length
        return size + sum(own.nbytes for state in states.values() for own in state.values())

    def _pad(self, plan: Plan, places: list[int], layers: Layers) -> tuple[PaddedPlan, list[int]]:
        padded, counts = super()._pad(plan, places, layers)
        width, slots, size = padded.ids.shape[1], padded.layout.slot_positions.shape[1], self.limits.block_size
        order = sorted(range(len(places)), key=places.__getitem__)
        tokens, blocks, kept = [], [], []
        for place, index in enumerate(order):
            (_, parents, anchors), first = plan.part(index), place * slots
            if parents != list(range(-1, len(parents) - 1)):
                raise ValueError("Recurrent layers take a chain of guesses, and no tree.")
            tokens.append(range(first, first + len(parents)))
            masks = [first + width + number * size for number in range(len(anchors))]
            blocks += [(range(at, at + size), Point(place, own + 1)) for at, own in zip(masks, anchors, strict=True)]
            kept += [Point(place, offset + 1) for offset in range(plan.roots[index], len(parents))]
        rows = [plan.rows[index] for index in order]
        chains = Chains([*tokens], blocks, self.device, [self._states.get(row, {}) for row in rows], kept)
        self._ran = rows, chains
        return dataclasses.replace(padded, chains=chains), counts

    def add_entries(self, kept: list[list[int]]) -> None:
        assert self._ran is not None
        (rows, chains), self._ran = self._ran, None
        super().add_entries(kept)
        for place, (row, slots) in enumerate(zip(rows, kept, strict=True)):
            if slots:
                point = Point(place, len(slots))
                self._states[row] = {name: _cloned(states[point]) for name, states in chains.states.items()}


def _cloned(state: State) -> dict[tuple[str, int], Tensor]:
    """As views they would hold on to the states of all rows."""
    return {key: own.clone() for key, own in state.items()}


def plain_runner(model: ModelParts) -> PlainRunner:
    return ChainRunner(model) if model.backbone.is_recurrent else PlainRunner(model)
