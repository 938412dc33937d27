"""Keeps the embeddings of recent images, so that another question on one of them needs no tower."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Embedded = TypeVar("_Embedded")
_MAX_BYTES = 64 << 20  # That is 26 of SmolVLM's pictures in 17 tiles, or 24 of the largest Gemma 3's.
_MAX_ENTRIES = 1024


class ImageCache(Generic[_Embedded]):
    """Drops the least recently used entries beyond `max_bytes`, but never the latest. Threads may share it."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._entries = OrderedDict[Hashable, tuple[_Embedded, int]]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Embedded | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, embedded: _Embedded, nbytes: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = embedded, nbytes
            self.nbytes += nbytes
            while len(self._entries) > (1 if self.nbytes > self.max_bytes else _MAX_ENTRIES):
                _, (_, freed) = self._entries.popitem(last=False)
                self.nbytes -= freed

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0
