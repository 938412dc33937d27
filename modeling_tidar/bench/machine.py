"""What a benchmark ran on."""

import platform
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ..runners.native import diagnostics


def _cpu_name() -> str:
    """Returns the CPU's name. Virtual machines often hide the exact one, so its family and model follow if known."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", path.read_text() if path.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {fields['cpu family']} model {fields['model']})" if "cpu family" in fields else name


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "instruction_set": diagnostics.instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
