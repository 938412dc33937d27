"""Tables of rotary positions. The backbone's own module computes them, so every kind of scaling works."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from ...backbone.positions import Positions, kinds_of

_PAGE = 1024


def _distinct(sines: np.ndarray) -> slice:
    """Returns the columns that hold each angle once. Most families give it twice: in each half, or side by side."""
    half = len(sines) // 2
    if np.array_equal(sines[:half], sines[half:]):
        return slice(half)
    return slice(None, None, 2 if np.array_equal(sines[::2], sines[1::2]) else 1)


class RotaryTables:
    """Gives for each kind of layer the (2, positions, pairs) cosines and sines. Threads may share it."""

    def __init__(self, rotary: nn.Module, positions: Positions, axes: int = 1) -> None:
        types = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else ()
        if any("dynamic" in name or name == "longrope" for name in types):
            raise NotImplementedError("one kind of its layers has rotary positions that change with the text's length")
        self._rotary, self._positions = copy.deepcopy(rotary), positions
        self._columns = [slice(None)] * len(kinds_of(rotary))
        tables = self._compute(1, 2)  # This also takes dynamic positions back to their original frequencies.
        self._columns = [_distinct(table[1, 0]) for table in tables]
        self._tables = [table[:, :0, columns] for table, columns in zip(tables, self._columns, strict=True)]
        self._axes = self._axes_of_pairs(axes) if axes > 1 else []

    def _axes_of_pairs(self, axes: int) -> list[np.ndarray]:
        """Returns for each table the axis that each pair follows. The module shows it, when one axis moves alone."""
        moves = torch.eye(axes, dtype=torch.long, device="cpu")[:, None]
        tables = self._at(moves, self._rotary)
        return [np.abs(table[1]).argmax(0) for table in tables]

    def of_tokens(self, positions: Tensor) -> list[np.ndarray]:
        """Returns tables with a line for each token, from their (axes, tokens) positions.

        The lines are gathered from the shared tables, so a token gets the same bits in a prompt as in an answer.
        """
        by_token = positions.cpu().numpy().T
        tables = self.up_to(1, int(by_token.max()) + 1)
        pairs = zip(tables, self._axes, strict=True)
        return [np.ascontiguousarray(table[:, by_token[:, axes], np.arange(len(axes))]) for table, axes in pairs]

    def up_to(self, length: int, slots_end: int) -> list[np.ndarray]:
        """Returns the tables for a step whose longest text has `length` tokens. Its slots lie before `slots_end`."""
        if self._positions.rescales_at(length):
            return self._compute(0, length, copy.deepcopy(self._rotary))
        limit = self._positions.drafting_limit if self._positions.rescales_at(slots_end + _PAGE) else None
        tables = self._tables
        while (held := tables[0].shape[1]) < min(slots_end, limit or slots_end):
            # Whole pages at fixed places, so that an entry's bits do not depend on which text came first.
            page = self._compute(held, min(held + _PAGE, limit or held + _PAGE))
            tables = [np.concatenate(pair, 1) for pair in zip(tables, page, strict=True)]
        self._tables = tables
        return tables

    def _compute(self, start: int, end: int, rotary: nn.Module | None = None) -> list[np.ndarray]:
        return self._at(torch.arange(start, end, device="cpu")[None], rotary or self._rotary)

    def _at(self, positions: Tensor, rotary: nn.Module) -> list[np.ndarray]:
        tables = [rotary(positions.float(), positions, *filter(None, [kind])) for kind in kinds_of(rotary)]
        return [torch.cat(pair)[..., at].contiguous().numpy() for pair, at in zip(tables, self._columns, strict=True)]
