"""The plain runner's KV cache, in tensors that a padded batch can read without gathering."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .memory import cache_budget

_GRAIN = 256  # The capacity is a multiple of this many tokens.


def _capacity_for(length: int) -> int:
    """A quarter to spare makes growing take linear time."""
    return (length * 5 // 4 // _GRAIN + 1) * _GRAIN


class KVCache:
    """Holds `buffers` of shape (cache rows, KV heads, capacity, width): the keys, then the values, of each layer.

    Each open row has one of the first cache rows, which it fills from the left. All else is zero: attention multiplies
    what it must not see by zero, which would not remove a NaN that another row had left. The buffers take their shapes
    from the first keys and values.
    """

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self.lengths: dict[int, int] = {}
        self._rows: list[int] = []  # The open rows, in the order of their cache rows.
        self._numbers = itertools.count()

    def has_room(self, rows: int, length: int) -> bool:
        """Whether so many rows of this length are within the budget of the first layer's device.

        One row always gets its try, as in Transformers. So do all before the first keys have told their size.
        """
        if rows == 1 or not self.buffers:
            return True
        device = self.buffers[0].device
        buffers = [buffer for buffer in self.buffers if buffer.device == device]
        held = sum(buffer.nbytes for buffer in buffers)
        per_token = sum(buffer.shape[1] * buffer.shape[3] * buffer.itemsize for buffer in buffers)
        needed = rows * _capacity_for(length) * per_token
        is_held = rows <= len(buffers[0]) and length < buffers[0].shape[2]
        return is_held or needed <= cache_budget(device, held)

    def open(self, kv: Sequence[Tensor] = ()) -> int:
        row = next(self._numbers)
        self._rows.append(row)
        self.lengths[row] = 0
        if kv:
            self.append(row, kv)
        return row

    def append(self, row: int, kv: Sequence[Tensor]) -> None:
        start = self.lengths[row]
        self.lengths[row] += kv[0].shape[-2]
        self._make_room([part[None] for part in kv])
        for buffer, part in zip(self.buffers, kv, strict=True):
            buffer[self._rows.index(row), :, start : self.lengths[row]] = part

    def truncate(self, row: int, length: int) -> None:
        if length < self.lengths[row]:
            for buffer in self.buffers:
                buffer[self._rows.index(row), :, length : self.lengths[row]] = 0
            self.lengths[row] = length

    def close(self, row: int) -> None:
        """Frees a row. The buffers shrink once three quarters of them are not needed."""
        self._swap(self._rows.index(row), len(self._rows) - 1)
        self._rows.pop()
        length = self.lengths.pop(row)
        if self.buffers:
            rows, capacity = self._needed()
            if 4 * rows * capacity <= len(self.buffers[0]) * self.buffers[0].shape[2]:
                self._resize(rows, capacity)
            for buffer in self.buffers:
                buffer[rows : rows + 1, :, :length] = 0

    def read(self, row: int) -> list[Tensor]:
        index, length = self._rows.index(row), self.lengths[row]
        return [buffer[index, :, :length].clone() for buffer in self.buffers] if length else []

    def arrange(self, rows: Sequence[int], first: int) -> list[int]:
        """Moves `rows` side by side from the cache row `first` on, in the fewest moves. Returns them in that order."""
        self._make_room()
        wanted, span = set(rows), range(first, first + len(rows))
        others = [index for index in span if self._rows[index] not in wanted]
        strays = [index for index, row in enumerate(self._rows) if row in wanted and index not in span]
        for pair in zip(others, strays, strict=True):
            self._swap(*pair)
        return self._rows[span.start : span.stop]

    def add(self, first: int, fresh: list[Tensor], kept: list[list[int]]) -> None:
        """Appends slots to the cache rows from `first` on.

        `fresh` holds (rows, KV heads, slots, width) keys and values, and `kept` lists the slots for each row.
        """
        moves = []
        for index, (row, slots) in enumerate(zip(self._rows[first:], kept, strict=False)):
            moves += [(index, slot, position) for position, slot in enumerate(slots, self.lengths[row])]
            self.lengths[row] += len(slots)
        if not fresh:  # The backbone has no attention.
            return
        self._make_room(fresh)
        indices = torch.tensor(moves, dtype=torch.long).view(-1, 3).T.to(fresh[0].device)
        for buffer, new in zip(self.buffers, fresh, strict=True):
            rows, sources, targets = indices.to(buffer.device)
            buffer[first:][rows, :, targets] = new[rows, :, sources].to(buffer.dtype)

    def _swap(self, one: int, other: int) -> None:
        if one == other:
            return
        self._make_room()
        length = max(self.lengths[self._rows[one]], self.lengths[self._rows[other]])
        for buffer in self.buffers if length else ():
            buffer[[one, other], :, :length] = buffer[[other, one], :, :length]
        self._rows[one], self._rows[other] = self._rows[other], self._rows[one]

    def _needed(self) -> tuple[int, int]:
        """Returns the cache rows and the capacity to have."""
        return len(self._rows), _capacity_for(max(self.lengths.values(), default=0))

    def _make_room(self, like: Sequence[Tensor] = ()) -> None:
        self.buffers = self.buffers or [new[:0, :, :0] for new in like]
        if self.buffers:
            held_rows, _, held_capacity, _ = self.buffers[0].shape
            rows, capacity = self._needed()
            if rows > held_rows:
                self._resize(max(rows, held_rows * 5 // 4), capacity)
            elif max(self.lengths.values(), default=0) >= held_capacity:
                self._resize(rows, capacity)

    def _resize(self, rows: int, capacity: int) -> None:
        for index, old in enumerate(self.buffers):
            new = self.buffers[index] = old.new_zeros(rows, old.shape[1], capacity, old.shape[3])
            both = slice(min(rows, len(old))), slice(None), slice(min(capacity, old.shape[2]))
            new[both] = old[both]
