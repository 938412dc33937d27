"""Lets weights that are no longer read leave this process's memory."""

import ctypes
import functools
import mmap
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# A private mapping of a file (its inode is not 0), and how much of it this process has changed, in memory and in swap.
_MAPPING = r"(?ms)^(\w+)-(\w+) \S+p (\w+) \S+ ([1-9]\d*) +([^\n]*).*?^Anonymous: +(\d+).*?^Swap: +(\d+)"


class _Mapping(NamedTuple):
    """A part of a file in this process's memory. It starts at `offset` in the file."""

    addresses: range
    offset: int
    inode: int
    path: str


class MappedFiles:
    """Transformers maps a checkpoint into memory. While no page of it is changed, Linux can read any of them again."""

    @functools.cached_property
    def _unchanged(self) -> list[_Mapping]:
        listing = Path("/proc/self/smaps")
        found = re.findall(_MAPPING, listing.read_text(errors="replace")) if listing.exists() else []
        return [
            _Mapping(range(int(start, 16), int(end, 16)), int(offset, 16), int(inode), path)
            for start, end, offset, inode, path, *changed in found
            if changed == ["0", "0"]
        ]

    def _mapping_of(self, weight: Tensor) -> _Mapping | None:
        if sys.platform != "linux" or type(weight) is not nn.Parameter or not weight.is_cpu:
            return None
        first = weight.data_ptr()
        last = first + weight.nbytes - 1
        for mapping in self._unchanged:
            if first in mapping.addresses and last in mapping.addresses:
                return mapping
        return None

    def holds(self, weight: Tensor) -> bool:
        """Whether a weight lies in such a file.

        It must be older than the first call: a newer one could lie where a file was, which has been unmapped since.
        """
        return self._mapping_of(weight) is not None

    def identity(self, weight: Tensor) -> tuple[int, ...] | None:
        """Returns which bytes of which state of its file a weight is. Each write moves that file's `st_ctime_ns`."""
        mapping = self._mapping_of(weight)
        if mapping is None or not os.path.exists(mapping.path):
            return None
        file = os.stat(mapping.path)
        if file.st_ino != mapping.inode:
            return None
        offset = mapping.offset + weight.data_ptr() - mapping.addresses.start
        return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, offset

    def release(self, weight: Tensor) -> None:
        """Gives up the pages of a weight that it `holds`. Its values stay as they are."""
        if self.holds(weight):
            start = weight.data_ptr()
            _drop_pages(range(start - start % mmap.PAGESIZE, start + weight.nbytes))


def _drop_pages(addresses: range) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses)), mmap.MADV_DONTNEED)


def release_freed_memory() -> None:
    """Has glibc give back what was freed between small things that stay, which it would otherwise keep."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class ReleasingWeights(TorchFunctionMode):
    """While this is on, a forward in this thread holds only one layer's mapped weights at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._files = MappedFiles()

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        if function is nn.functional.linear and len(args) > 1:
            self._files.release(args[1])
        return output
