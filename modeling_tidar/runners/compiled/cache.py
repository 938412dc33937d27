"""A cache at a fixed address."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..cache import KVCache
from .shapes import MOST_SLOTS, rounded_keys, rounded_rows


def move_entries(whole: Tensor, places: Tensor, sources: Tensor, targets: Tensor) -> None:
    whole[:, places, :, targets] = whole[:, places, :, sources]


class FixedCache(KVCache):
    """Each place of `whole` has `MOST_SLOTS` entries before its row's. A step writes its fresh ones at their end.

    So attention reads one run of memory, and what it must not see of a row is still zero. The cache moves only to
    grow, and first calls `before_moving`.

    Attributes:
        moves: The fresh entries that were kept and have yet to join their rows, as `move_entries` takes them.
    """

    def __init__(self, empty: Tensor, before_moving: Callable[[], None]) -> None:
        super().__init__([empty])
        self.whole, self._before_moving = empty, before_moving
        self.moves: list[tuple[int, int, int]] = []

    def keep(self, kept: list[list[int]], slots: int) -> None:
        """Appends to the rows in the first places, after a step of so many `slots`. The next step moves the entries."""
        for place, (row, own) in enumerate(zip(self._rows, kept, strict=False)):
            first = MOST_SLOTS + self.lengths[row]
            self.moves += [(place, MOST_SLOTS - slots + slot, target) for target, slot in enumerate(own, first)]
            self.lengths[row] += len(own)

    def settle(self) -> None:
        """Makes the moves now."""
        if self.moves:
            move_entries(self.whole, *torch.tensor(self.moves, device=self.whole.device).T)
            self.moves = []

    def clear(self) -> None:
        if self._rows:
            self.whole.zero_()
            self._rows, self.lengths, self.moves = [], {}, []

    def close(self, row: int) -> None:
        self.settle()
        super().close(row)

    def entries(self, row: int) -> list[Tensor]:
        self.settle()
        return super().entries(row)

    def _swap(self, one: int, other: int) -> None:
        if one != other:
            self.settle()
        super()._swap(one, other)

    def _needed(self) -> tuple[int, int]:
        return len(self._rows), max(self.lengths.values(), default=0) + 1

    def reserve(self, keys: int) -> None:
        """Makes room for a step whose attention reads so many keys."""
        places, capacity = self._needed()
        self._resize(places, max(capacity, keys))

    def _resize(self, places: int, capacity: int) -> None:
        layers, held_places, heads, held_capacity, width = self.stores[0].shape
        places, capacity = rounded_rows(places), rounded_keys(capacity)
        if places <= held_places and capacity <= held_capacity:
            return
        # It keeps what it had, unless many short rows and one long one would make it huge.
        if max(places, held_places) * max(capacity, held_capacity) <= 2 * places * capacity:
            places, capacity = max(places, held_places), max(capacity, held_capacity)
        self._before_moving()
        with torch.inference_mode(False):  # Later calls may be outside it.
            whole = self.whole.new_zeros(layers, places, heads, MOST_SLOTS + capacity, width)
            store = whole[..., MOST_SLOTS:, :]
        old = self.whole[:, :places, :, : MOST_SLOTS + capacity]
        whole[:, : old.shape[1], :, : old.shape[3]] = old
        self.whole, self.stores = whole, [store]
