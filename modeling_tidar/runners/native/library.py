"""The C++ extension, if the install could build it, and the choice of its instruction set."""

import importlib
import os
from typing import Any

from ...checks import check_choice

VARIABLE = "TIDAR_INSTRUCTIONS"

cpp: Any
try:
    cpp, why_missing = importlib.import_module("_tidar_native"), ""
except ImportError as error:
    cpp = None
    why_missing = (
        f"its C++ code was not built when modeling-tidar was installed ({error}). Install it again where there is "
        "a C++20 compiler, such as GCC 12. `pip install -v` shows why a build fails"
    )


def instruction_set() -> str:
    """Returns the fastest instruction set of this machine, or the one that the environment names."""
    available = cpp.instruction_sets()
    name = os.environ.get(VARIABLE) or available[0]
    check_choice(f"On this machine, {VARIABLE}", name, available)
    return name
