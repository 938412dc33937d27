"""What a benchmark ran on."""

import platform
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ..runners.native.diagnostics import instruction_set


def describe_machine() -> dict[str, Any]:
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", path.read_text() if path.exists() else "", re.MULTILINE))
    cpu = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # Virtual machines often hide the exact name.
        cpu += f" (family {fields['cpu family']} model {fields['model']})"
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return {"cpu": cpu, "instruction_set": instruction_set(), "threads": torch.get_num_threads(), **versions}
