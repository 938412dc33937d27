"""The keys and values of the text so far. A step only reads them, and the path that it walked is added afterwards."""

from collections.abc import Iterable

import torch
from torch import Tensor

_GRAIN = 256


class PathCache:
    """Tensors of shape (..., rows, heads, capacity, width), in which each row is filled from the left."""

    def __init__(self, rows: int) -> None:
        self.lengths = [0] * rows
        self.stores: list[Tensor] = []

    def filled(self, entries: int, device: torch.device) -> Tensor:
        """Returns (rows, entries), true where a row has an entry."""
        return torch.arange(entries, device=device) < torch.tensor(self.lengths, device=device)[:, None]

    def add(self, fresh: list[Tensor], paths: Iterable[Iterable[int]]) -> None:
        """Appends to each row the slots on its path. `fresh` has a (..., rows, heads, slots, width) for each store."""
        moves = []
        for row, path in enumerate(paths):
            row_moves = [(row, slot, entry) for entry, slot in enumerate(path, self.lengths[row])]
            self.lengths[row] += len(row_moves)
            moves += row_moves
        self.reserve(fresh)
        rows, slots, entries = torch.tensor(moves, dtype=torch.long).view(-1, 3).T.to(fresh[0].device)
        for store, new in zip(self.stores, fresh, strict=True):
            at = rows.to(store.device)
            store[..., at, :, entries.to(store.device), :] = new[..., at, :, slots.to(store.device), :]

    def reserve(self, like: list[Tensor]) -> None:
        """Makes room for `lengths`, and a quarter more, so that growing costs linear time in all."""
        self.stores = self.stores or [new[..., :0, :] for new in like]
        if (needed := max(self.lengths)) >= self.stores[0].shape[-2]:
            capacity = (needed * 5 // 4 // _GRAIN + 1) * _GRAIN
            for index, store in enumerate(self.stores):
                self.stores[index] = torch.nn.functional.pad(store, (0, 0, 0, capacity - store.shape[-2])).contiguous()

    def row(self, row: int) -> list[Tensor]:
        """Returns a row's keys and values, layer by layer, each (heads, length, width)."""
        parts = [store[..., row, :, : self.lengths[row], :] for store in self.stores]
        return [tensor for part in parts for tensor in (part if part.ndim > 3 else [part])]

    def drop(self, row: int) -> None:
        """Moves the last row into the place of `row`. The stores keep their size, which spares copying the others."""
        length, last = self.lengths.pop(), len(self.lengths)
        if row < last:
            self.lengths[row] = length
            for store in self.stores:
                store[..., row, :, :length, :] = store[..., last, :, :length, :]
