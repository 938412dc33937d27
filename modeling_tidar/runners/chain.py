"""The plain runner for a backbone with recurrent or convolutional layers. A row's guesses must form one chain."""

import dataclasses
from typing import Any

from torch import Tensor

from ..backbone.chains import Chains, Point, State
from ..drafting.options import LAYOUTS
from ..model.parts import ModelParts
from .interface import Parked
from .plain import Batch, ParkedTensors, PlainRunner


@dataclasses.dataclass(eq=False)
class _ParkedStates(ParkedTensors):
    states: dict[str, State]

    def reusable(self, length: int) -> int:
        return self.length if length >= self.length else 0

    def bytes(self) -> int:
        return super().bytes() + sum(tensor.nbytes for state in self.states.values() for tensor in state.values())


class ChainRunner(PlainRunner):
    """A forward leaves the recurrent state after each guess, and `keep` takes the one where the path ends."""

    has_states = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        layouts = tuple(layout for layout in LAYOUTS if layout != "tree")
        self.limits = dataclasses.replace(self.limits, layouts=layouts, is_recurrent=True)
        self._states: dict[int, dict[str, State]] = {}

    def close(self, row: int) -> None:
        super().close(row)
        self._states.pop(row, None)

    def park(self, row: int) -> _ParkedStates:
        parked = super().park(row)
        return _ParkedStates(parked.length, parked.kv, parked.kind, self._states.get(row, {}))

    def copy(self, parked: Parked, length: int) -> int:
        assert isinstance(parked, _ParkedStates)
        if length != parked.reusable(length):
            raise ValueError("A recurrent state cannot go back, so only a whole row can be copied.")
        row = super().copy(parked, length)
        self._states[row], self.cache.lengths[row] = parked.states, length
        return row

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
