"""Chooses the library that computes a tower's linear layers on a CPU."""

import contextlib
import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


class ProductsByOneDNN(TorchFunctionMode):
    """While this is on, oneDNN computes this thread's linear layers in float32, where PyTorch would ask MKL."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and len(args) > 1 and args[0].dtype == torch.float32 and args[0].numel():
            return linear(args[0].contiguous().to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return function(*args, **kwargs or {})


@functools.cache
def _is_amd() -> bool:
    listing = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (listing.read_text() if listing.exists() else platform.processor())


def fastest_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """MKL is slow on AMD's CPUs: on an EPYC, a product of SmolVLM's tower took 92 ms by it and 42 ms by oneDNN."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return ProductsByOneDNN() if device.type == "cpu" and has_onednn and _is_amd() else contextlib.nullcontext()
