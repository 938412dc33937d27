"""Keeps a model's prefix cache from one engine to the next, for as long as its rows are right."""

import dataclasses
import threading

from ...engine.prefix_cache.cache import CacheSettings, PrefixCache
from ...model.parts import ModelParts
from ...runners.interface import Runner
from ...runners.native.identity import WeightsState, identity_across_processes
from ...runners.native.runner import NativeRunner


class PrefixKeeper:
    """Threads may share it. An engine that has begun stays with its cache, so it cannot spoil a later one."""

    def __init__(self) -> None:
        self._kept: tuple[WeightsState, PrefixCache] | None = None
        self._lock = threading.Lock()

    def cache_for(self, runner: Runner, model: ModelParts, settings: CacheSettings) -> PrefixCache:
        """Returns the last cache if the weights and the settings are the same, and otherwise an empty one.

        Only the native runner's rows outlive their engine: on the others, where a chunk ends changes the rounding.
        """
        if not isinstance(runner, NativeRunner):
            self.clear()
            max_bytes = 0 if settings.needs_same_bits else settings.max_bytes
            return PrefixCache(dataclasses.replace(settings, max_bytes=max_bytes, folder=None))
        state = WeightsState(runner.model, model)
        with self._lock:
            if self._kept is None or self._kept[0] != state or self._kept[1].settings != settings:
                identity = identity_across_processes(runner.model, model) if settings.folder else ""
                self._kept = state, PrefixCache(settings, identity)
            return self._kept[1]

    def clear(self) -> None:
        """Frees all rows, once the engines that are running have ended."""
        with self._lock:
            self._kept = None
