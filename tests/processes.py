"""Runs Python in another process, as a user's second program would."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState


def code_of(page):
    """Returns the Python examples of a page of the docs, as one program."""
    return "".join(re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL))


def run_python(*arguments, folder, status=0, **environment):
    """Returns the standard output. The process is offline unless told otherwise, and keeps its caches in `folder`.

    A `PYTHONPATH` goes before the present one, which may be what finds the package under test.
    """
    if "PYTHONPATH" in environment and (inherited := os.environ.get("PYTHONPATH")):
        environment["PYTHONPATH"] += os.pathsep + inherited
    defaults = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": folder, "env": os.environ | defaults | environment, "timeout": 600}
    result = subprocess.run(command, **options, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr[-6000:]
    return result.stdout


def run_on_two_processes(*arguments, folder):
    """Runs a script under torchrun. It can import the tests' modules."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    path = str(Path(__file__).parent)
    return run_python(*launch, "--local-addr=127.0.0.1", *arguments, folder=folder, PYTHONPATH=path)


def choose_fsdp_on_a_cpu():
    """Accelerate chooses FSDP on accelerators only, though it works on CPUs too."""
    choose = AcceleratorState.__init__

    def choose_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        choose(self, *args, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = choose_fsdp


def run_against(hub, script, folder):
    """Runs a script in a fresh Python, to which `hub` is the Hub."""
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "hf_test"}
    try:
        run_python("-c", script, folder=folder, **settings)
    finally:
        hub.shutdown()
