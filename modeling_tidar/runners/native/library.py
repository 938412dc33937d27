"""The C++ extension, if the install could build it, and the choice of its instruction set and its threads."""

import importlib
import os
from typing import Any

import torch

from ...checks import check_choice
from ..control_groups import cpu_quota

VARIABLE = "TIDAR_INSTRUCTIONS"

cpp: Any
try:
    cpp, why_missing = importlib.import_module("_tidar_native"), ""
except ImportError as error:
    cpp = None
    why_missing = (
        f"its C++ code was not built when modeling-tidar was installed, or does not load: {error}. Mend that, and "
        "install it again. It needs GCC 12 or clang, and Python's headers"
    )


def instruction_set() -> str:
    """Returns the fastest instruction set of this machine, or the one that the environment names."""
    available = cpp.instruction_sets()
    name = os.environ.get(VARIABLE) or available[0]
    check_choice(f"On this machine, {VARIABLE}", name, available)
    return name


most_threads = cpu_quota()


def threads() -> int:
    """Returns PyTorch's number of threads, within the quota. More would use it up early, and then all wait."""
    return min(torch.get_num_threads(), most_threads)


def set_threads(count: int | None) -> None:
    """Gives PyTorch and the native runner so many threads, whatever the quota, or else what that allows."""
    global most_threads
    most_threads = count or most_threads
    torch.set_num_threads(count or threads())
