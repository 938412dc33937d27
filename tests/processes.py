"""Runs Python in another process, as a user's second program would."""

import os
import re
import subprocess
import sys
from pathlib import Path


def code_of(page):
    """Returns the Python examples of a page of the docs, as one program."""
    return "".join(re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL))


def run_python(*arguments, folder, status=0, **environment):
    """Returns the standard output. The process is offline unless told otherwise, and keeps its caches in `folder`."""
    defaults = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": folder, "env": os.environ | defaults | environment, "timeout": 600}
    result = subprocess.run(command, **options, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr[-6000:]
    return result.stdout
