"""How much memory is left."""

from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")  # It holds a number of bytes, or "max".


def free_memory(device: torch.device) -> int:
    """Returns the bytes that tensors on a device can still take. A device that does not tell shares the host's.

    On the host, memory that holds a mapped file counts as free.
    """
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        used = psutil.Process().memory_info()
        return min(free, int(limit) - (used.rss - used.shared))
    return free
