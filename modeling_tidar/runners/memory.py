"""How much memory is left, and how much of it a KV cache may take."""

import math
import time

import psutil
import torch

from .control_groups import memory_left

# A KV cache may take this share of the memory that is free without it. The rest is for a step's activations and logits.
CACHE_SHARE = 0.75
# On the host, it leaves room for the mapped weights too, but may always take this share.
_LEAST_CACHE_SHARE = 0.125
# Asking is slow beside a small model's step. An answer stands for this many seconds, and until the cache grows.
_ANSWER_SECONDS = 0.2


def free_memory(device: torch.device) -> int:
    """Returns the bytes that tensors on a device can still take. A device that does not tell shares the host's.

    On the host, memory that holds a mapped file counts as free.
    """
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    return min(psutil.virtual_memory().available, memory_left())


def cache_budget(device: torch.device, held: int) -> int:
    """Returns the most bytes that a KV cache may take on a device, where it now holds `held`."""
    total = held + free_memory(device)
    mapped = getattr(psutil.Process().memory_info(), "shared", 0) if device.type == "cpu" else 0  # Only Linux tells.
    return int(max(CACHE_SHARE * (total - mapped), _LEAST_CACHE_SHARE * total))


class Budget:
    """`cache_budget`, for a caller that asks in every step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes = 0
        self._last_size = 0
        self._asked_at = -math.inf

    def allows(self, size: int, held: int) -> bool:
        """Whether a KV cache that holds `held` bytes may take `size` in all."""
        has_grown = size > self._last_size
        self._last_size = size
        if size > self._bytes or (has_grown and time.monotonic() > self._asked_at + _ANSWER_SECONDS):
            self._bytes = cache_budget(self._device, held)
            self._asked_at = time.monotonic()
        return size <= self._bytes
