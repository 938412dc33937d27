"""Keeps the embeddings of recent images, so that another question on one of them needs no tower."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor

MAX_BYTES = 64 << 20  # That is 26 of SmolVLM's pictures in 17 tiles, or 24 of the largest Gemma 3's.


class ImageCache:
    """Drops the least recently used embeddings beyond `MAX_BYTES`. Threads may share it."""

    def __init__(self) -> None:
        self._embeds = OrderedDict[Hashable, Tensor]()
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, key: Hashable) -> Tensor | None:
        with self._lock:
            if key in self._embeds:
                self._embeds.move_to_end(key)
            return self._embeds.get(key)

    def put(self, key: Hashable, embeds: Tensor) -> None:
        with self._lock:
            if key in self._embeds or embeds.nbytes > MAX_BYTES:
                return
            self._embeds[key] = embeds
            self.nbytes += embeds.nbytes
            while self.nbytes > MAX_BYTES:
                self.nbytes -= self._embeds.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        with self._lock:
            self._embeds.clear()
            self.nbytes = 0
