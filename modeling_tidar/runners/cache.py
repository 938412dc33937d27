"""The keys and values of all open rows, in tensors that a padded batch can read without gathering."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_GRAIN = 256


class KVCache:
    """Holds `stores` of shape (..., places, heads, capacity, width).

    Each open row has one of the first places, which it fills from the left. All else is zero: attention multiplies
    hidden entries by zero, which would not remove a NaN that another row had left.

    `stores` are a tensor for the keys and one for the values of each layer, or one that stacks them all. Without an
    empty `template` of them, they take the shapes of the first entries.
    """

    def __init__(self, template: Sequence[Tensor] = ()) -> None:
        self.stores = list(template)
        self.lengths: dict[int, int] = {}
        self._rows: list[int] = []
        self._numbers = itertools.count()

    def open(self, entries: Sequence[Tensor] = ()) -> int:
        row = next(self._numbers)
        self._rows.append(row)
        self.lengths[row] = entries[0].shape[-2] if entries else 0
        if entries:
            self._make_room([entry[None] for entry in entries])
            for layer, entry in zip(self.layers(), entries, strict=True):
                layer[len(self._rows) - 1, :, : entry.shape[-2]] = entry
        return row

    def close(self, row: int) -> None:
        """Frees a row. The stores shrink once three quarters of them are not needed."""
        if len(self._rows) > 1:
            self._swap(self._rows.index(row), len(self._rows) - 1)
        self._rows.pop()
        length = self.lengths.pop(row)
        if self.stores:
            places, capacity = self._needed()
            if 4 * places * capacity <= self.stores[0].shape[-4] * self.stores[0].shape[-2]:
                self._resize(places, capacity)
            for store in self.stores:
                store[..., places : places + 1, :, :length, :] = 0

    def layers(self) -> list[Tensor]:
        """Returns the keys, then the values, of each layer, all (places, heads, capacity, width)."""
        return [layer for store in self.stores for layer in (store if store.ndim > 4 else [store])]

    def entries(self, row: int) -> list[Tensor]:
        place, length = self._rows.index(row), self.lengths[row]
        return [layer[place, :, :length].clone() for layer in self.layers()] if length else []

    def arrange(self, rows: list[int]) -> list[int]:
        """Moves `rows` into the first places, with as few moves as that takes, and returns the place of each."""
        self._make_room()
        wanted = set(rows)
        others = [place for place in range(len(rows)) if self._rows[place] not in wanted]
        strays = [place for place in range(len(rows), len(self._rows)) if self._rows[place] in wanted]
        for pair in zip(others, strays, strict=True):
            self._swap(*pair)
        places = {row: place for place, row in enumerate(self._rows)}
        return [places[row] for row in rows]

    def add(self, fresh: list[Tensor], kept: list[list[int]]) -> None:
        """Appends slots to the rows in the first places.

        `fresh` holds (..., rows, heads, slots, width) keys and values, and `kept` lists the slots for each place.
        """
        moves = []
        for place, (row, slots) in enumerate(zip(self._rows, kept, strict=False)):
            moves += [(place, slot, entry) for entry, slot in enumerate(slots, self.lengths[row])]
            self.lengths[row] += len(slots)
        if not fresh:  # The backbone has no attention.
            return
        self._make_room(fresh)
        indices = torch.tensor(moves, dtype=torch.long).view(-1, 3).T.to(fresh[0].device)
        for store, new in zip(self.stores if len(fresh) == len(self.stores) else self.layers(), fresh, strict=True):
            places, slots_, entries = indices.to(store.device)
            store[..., places, :, entries, :] = new[..., places, :, slots_, :].to(store.dtype)

    def _swap(self, one: int, other: int) -> None:
        if one == other:
            return
        self._make_room()
        length = max(self.lengths[self._rows[one]], self.lengths[self._rows[other]])
        for store in self.stores if length else ():
            store[..., [one, other], :, :length, :] = store[..., [other, one], :, :length, :]
        self._rows[one], self._rows[other] = self._rows[other], self._rows[one]

    def _needed(self) -> tuple[int, int]:
        """Returns the places and the capacity for the open rows. A quarter to spare makes growing take linear time."""
        return len(self._rows), (max(self.lengths.values(), default=0) * 5 // 4 // _GRAIN + 1) * _GRAIN

    def _make_room(self, like: Sequence[Tensor] = ()) -> None:
        self.stores = self.stores or [new[..., :0, :, :0, :] for new in like]
        if self.stores:
            held_places, held_capacity = self.stores[0].shape[-4], self.stores[0].shape[-2]
            places, capacity = self._needed()
            if places > held_places:
                self._resize(max(places, held_places * 5 // 4), capacity)
            elif max(self.lengths.values(), default=0) >= held_capacity:
                self._resize(places, capacity)

    def _resize(self, places: int, capacity: int) -> None:
        for index, old in enumerate(self.stores):
            new = self.stores[index] = old.new_zeros(*old.shape[:-4], places, old.shape[-3], capacity, old.shape[-1])
            both = ..., slice(min(places, old.shape[-4])), slice(None), slice(min(capacity, old.shape[-2])), slice(None)
            new[both] = old[both]
