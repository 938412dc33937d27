"""Chooses the kind of drafter for a model and a machine, and estimates what training it takes. Nothing is loaded."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ...backbone.heads import key_heads_of
from ...runners.memory import free_memory
from ...runners.native.families import FAMILIES
from ..answers import batch_size_on
from ..muon import fast_dtype

KINDS = {"masks": "masks and the previous-token head", "head": "the previous-token head alone"}
LONGEST_ROW = 768  # In tokens. It keeps a row quick to write and to train on.
# From this many parameters on, a CPU trains masks too slowly, and a block of them costs more than it earns.
_TOO_LARGE_FOR_MASKS = 10**9
# In bytes: the process with its libraries; the KV cache while answers are written; and the records.
_PROCESS, _MOST_CACHE, _MOST_RECORDS = 8 * 10**8, 4 * 10**9, 16 * 10**9
_FEWEST_ROWS = 4
# In training, a mask keeps about this many hidden states' worth of activations in each layer. A step has this many.
_ACTIVATIONS, _MASKS = 20, 768


@dataclass(frozen=True)
class Needs:
    """What a job takes. Sizes are in bytes.

    Attributes:
        kind: A key of `KINDS`.
        rows: How many answers it writes at once.
        memory: An estimate of its peak on the device.
        checkpoints: The size of the files from which it resumes.
        records: The most that its records may take on disk.
    """

    kind: str
    rows: int
    memory: int
    checkpoints: int
    records: int

    def __str__(self) -> str:
        disk = (self.checkpoints + self.records) / 1e9
        return f"about {self.memory / 1e9:.1f} GB of memory, and at most {disk:.1f} GB of disk"


def needs_of(config: PreTrainedConfig, kind: str | None, device: torch.device, folder: Path) -> Needs:
    """Returns the needs of `kind`, or else of the kind that suits. Raises `ValueError` if they cannot be met."""
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    memory, nearest = free_memory(device), next(path for path in (folder, *folder.absolute().parents) if path.exists())
    disk = shutil.disk_usage(nearest).free + sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    suits_masks = device.type != "cpu" or parameters < _TOO_LARGE_FOR_MASKS
    for choice in [kind] if kind else list(KINDS)[not suits_masks :]:
        needs = _estimate(config, parameters, choice, device, memory, disk)
        if needs.memory <= memory and needs.checkpoints <= disk // 2:
            return needs
    short = f"{needs.memory / 1e9:.1f} GB of memory, and {memory / 1e9:.1f} GB are free"
    if needs.memory <= memory:
        short = f"at least {2 * needs.checkpoints / 1e9:.1f} GB of disk, and {nearest} has {disk / 1e9:.1f} GB free"
    raise ValueError(f"Training {KINDS[choice]} needs {short}." + " --kind head needs less." * (choice == "masks"))


def _estimate(
    config: PreTrainedConfig, parameters: int, kind: str, device: torch.device, memory: int, disk: int
) -> Needs:
    width, layers = config.hidden_size, config.num_hidden_layers
    size = fast_dtype(device).itemsize if kind == "masks" else getattr(config.dtype, "itemsize", 4)
    is_quantized = kind == "head" and device.type == "cpu" and config.model_type in FAMILIES
    weights = _PROCESS + parameters * (1.1 if is_quantized else size)
    row = LONGEST_ROW * 2 * sum(count * head_dim for count, head_dim in key_heads_of(config)) * size
    room = min(_MOST_CACHE, memory - weights) if device.type == "cpu" else (memory - weights) / 2
    rows = max(_FEWEST_ROWS, min(batch_size_on(device), int(room // row)))
    # A drafter's weights are in float32. In memory each has a gradient, a momentum and copies. Three saves may exist.
    drafter = 4 * width * (5 * width if kind == "head" else 8 * width + 600 * layers)
    training = 8 * drafter + (kind == "masks") * _MASKS * layers * _ACTIVATIONS * width * size
    records = max(0, min(_MOST_RECORDS, (disk - 6 * drafter) // 2)) if kind == "head" else 0
    return Needs(kind, rows, int(weights + max(rows * row, training)), 6 * drafter, records)
