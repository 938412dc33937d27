"""Measures peak memory. Each engine gets a process of its own, since a process has only one peak."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ..modeling_tidar import TiDARForCausalLM
from .engines import make_engine

_WAYS = ("stock generate", "TiDAR, not tuned", "TiDAR, tuned, without the compiler", "TiDAR, tuned")


def _peak(load: Callable[[], TiDARForCausalLM], way: str, prompts: list[list[int]], max_new_tokens: int) -> float:
    model = load()
    if way == _WAYS[0]:
        del model.drafter
    if way in _WAYS[2:]:
        torch.compiler.set_stance("force_eager" if way == _WAYS[2] else "default")
        model.optimize_for_generation()
    make_engine("stock" if way == _WAYS[0] else "tidar", model, {"do_sample": False})(prompts, max_new_tokens)
    return peak_megabytes(model.device.type)


def peak_megabytes(device: str) -> float:
    """Returns the most memory that this process has held on `device`."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    # Not `ru_maxrss`, which a process inherits from its parent.
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_memory(
    load: Callable[[], TiDARForCausalLM], prompts: list[list[int]], max_new_tokens: int, tuned: bool
) -> dict[str, float]:
    """Returns the megabytes that it takes to load the model and answer `prompts`, by way of generating."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {
            way: pool.submit(_peak, load, way, prompts, max_new_tokens).result() for way in _WAYS[: 4 if tuned else 2]
        }
