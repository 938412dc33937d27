"""A paged KV cache with one token in each page, so that its size follows the sum of the rows' lengths."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..memory import CACHE_SHARE, free_memory

# Two pages belong to no row. Padding reads the first, which stays zero, and writes the second, which nothing reads.
ZERO_PAGE, TRASH_PAGE, _RESERVED = 0, 1, 2
# Growing moves the buffers, which ends every CUDA graph. So they get half again what is needed, in whole steps.
_GROWTH, _GROWTH_STEP = 1.5, 1024


class PagedCache:
    """Holds the keys and values of all rows. They never move between pages, and rows may share the pages of a prefix.

    Args:
        like: For each layer, a (KV heads, any length, width) tensor with the dtype and the device of its keys.

    Attributes:
        buffers: For each layer, (pages, 2, KV heads, width) keys and values.
        pages: For each row, the page of each of its tokens.
        generation: Changes whenever the buffers get new addresses.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.buffers = [keys.new_zeros(_RESERVED, 2, keys.shape[0], keys.shape[2]) for keys in like]
        self.page_bytes = sum(buffer[0].nbytes for buffer in self.buffers)
        self.pages: dict[int, np.ndarray] = {}
        self.generation, self._granted = 0, 0
        self._users = np.ones(_RESERVED, np.int32)  # How many rows hold each page.
        self._numbers = itertools.count()

    @property
    def used(self) -> int:
        """The number of pages that rows hold."""
        return int(np.count_nonzero(self._users)) - _RESERVED

    def bytes(self, row: int) -> int:
        """Counts each of a row's pages by its share among the rows that hold it."""
        return int((self.page_bytes / self._users[self.pages[row]]).sum())

    def has_room(self, tokens: int) -> bool:
        """Whether so many tokens are within the budget. The device is slow to ask, so a yes covers some more."""
        if tokens > self._granted:
            self._granted = min(self._budget(), tokens + _GROWTH_STEP)
        return tokens <= self._granted

    def _budget(self) -> int:
        return int(CACHE_SHARE * (len(self._users) + free_memory(self.buffers[0].device) // self.page_bytes))

    def free_pages(self, count: int) -> np.ndarray:
        """Returns `count` pages that no row holds, and grows if it must. They stay free until `extend` takes them."""
        free = np.flatnonzero(self._users == 0)
        if len(free) < count:
            needed = len(self._users) - len(free) + count
            wanted = max(needed, min(_GROWTH * needed, self._budget()))
            self._resize(int(np.ceil(wanted / _GROWTH_STEP)) * _GROWTH_STEP)
            free = np.flatnonzero(self._users == 0)
        return free[:count]

    @torch.inference_mode(False)  # Later calls may be outside it.
    def _resize(self, size: int) -> None:
        """Moves one layer at a time, so that the old cache and the new one are never both whole in memory."""
        held, self.generation = min(size, len(self._users)), self.generation + 1
        for layer, old in enumerate(self.buffers):
            moved = old.new_empty(size, *old.shape[1:])
            moved[:held] = old[:held]
            self.buffers[layer] = moved
        self._users = np.pad(self._users[:held], (0, size - held))

    def open(self, pages: np.ndarray) -> int:
        """Returns a new row, which starts with the tokens in these pages."""
        self.pages[row := next(self._numbers)] = pages
        self._users[pages] += 1
        return row

    def extend(self, row: int, pages: np.ndarray) -> None:
        """Appends the tokens in these pages to a row."""
        self._users[pages] += 1
        self.pages[row] = np.concatenate([self.pages[row], pages])

    def truncate(self, row: int, length: int) -> None:
        self._users[self.pages[row][length:]] -= 1
        self.pages[row] = self.pages[row][:length]

    def close(self, row: int) -> None:
        if row in self.pages:  # The garbage collector may have freed its runner first, which clears all.
            self._users[self.pages.pop(row)] -= 1

    def clear(self, frees: bool) -> None:
        """Closes all rows. With `frees`, it gives its memory back too."""
        self.pages, self._users[_RESERVED:], self._granted = {}, 0, 0
        if frees:
            self._resize(_RESERVED)

    def write(self, kv: Sequence[Tensor]) -> np.ndarray:
        """Fills and returns free pages. `kv` is each layer's keys, then its values, all (KV heads, length, width)."""
        pages = self.free_pages(kv[0].shape[1])
        index = torch.from_numpy(pages).to(self.buffers[0].device)
        for buffer, keys, values in zip(self.buffers, kv[::2], kv[1::2], strict=True):
            buffer[index] = torch.stack([keys, values]).permute(2, 0, 1, 3).detach().to(buffer)
        return pages

    def read(self, row: int) -> list[Tensor]:
        """Returns a copy of a row, as `write` takes it. An empty row gives an empty list."""
        index = torch.from_numpy(self.pages[row]).to(self.buffers[0].device)
        return [part for buffer in self.buffers for part in buffer[index].permute(1, 2, 0, 3)] if len(index) else []
