"""Tables of rotary positions. The backbone's own module computes them, so every kind of scaling works."""

import copy

import numpy as np
import torch
from torch import nn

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

    def __init__(self, rotary: nn.Module, positions: Positions) -> None:
        types = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else ()
        if any("dynamic" in name or name == "longrope" for name in types):
            raise NotImplementedError("one kind of its layers has rotary positions that change with the text's length")
        self._rotary, self._positions = copy.deepcopy(rotary), positions
        self._columns = [slice(None)] * len(kinds_of(rotary))
        tables = self._compute(1, 2)  # This also takes dynamic positions back to their original frequencies.
        self._columns = [_distinct(table[1, 0]) for table in tables]
        self._tables = [table[:, :0, columns] for table, columns in zip(tables, self._columns, strict=True)]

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
        rotary, positions = rotary or self._rotary, torch.arange(start, end, device="cpu")[None]
        tables = [rotary(positions.float(), positions, *filter(None, [kind])) for kind in kinds_of(rotary)]
        return [torch.cat(pair)[..., at].contiguous().numpy() for pair, at in zip(tables, self._columns, strict=True)]
