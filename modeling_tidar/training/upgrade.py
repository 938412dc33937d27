"""Brings the files that FSDP adds to a checkpoint from format 1 to format 2.

All other files are converted as they load. PyTorch matches these by name before any code of the model sees them.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp

from ..model.drafter import Drafter


def _renamed(value: object, rename: Callable[[str], str]) -> object:
    """Returns nested state with all of its names changed. An optimizer's are keys, and items of lists."""
    if isinstance(value, dict):
        return {_renamed(key, rename): _renamed(item, rename) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, rename) for item in value]
    return rename(value) if isinstance(value, str) else value


def _upgrade_file(source: Path, target: Path, drafter: Drafter) -> bool:
    """Writes the state in `source` to `target`, if any of its names is an old one. Returns whether it did."""
    state, names = torch.load(source, map_location="cpu", weights_only=True, mmap=True), set[str]()

    def collect(name: str) -> str:
        names.add(name)
        return name

    _renamed(state, collect)
    if renames := drafter.updates.renames(names):
        torch.save(_renamed(state, lambda name: renames.get(name, name)), target)
    return bool(renames)


def _has_old_names(shards: Path) -> bool:
    return any(".updates.0.down" in name for name in FileSystemReader(shards).read_metadata().state_dict_metadata)


def upgrade_checkpoint(checkpoint: Path, drafter: Drafter) -> list[str]:
    """Renames the drafter's LoRAs in FSDP's weights and optimizer state. Returns the names of the changed files.

    Each is replaced only once its successor is whole. `drafter` gives the names, and needs no weights.
    """
    changed = []
    for path in sorted([*checkpoint.glob("pytorch_model_fsdp*"), *checkpoint.glob("optimizer[._][b0-9]*")]):
        if path.is_dir() and not _has_old_names(path):
            continue
        with tempfile.TemporaryDirectory(dir=checkpoint, prefix=".upgrade-") as folder:
            old, new, shards = (Path(folder, name) for name in ("old", "new", "shards"))
            if path.is_dir():
                dcp_to_torch_save(path, old)
            if not _upgrade_file(old if path.is_dir() else path, new, drafter):
                continue
            if path.is_dir():
                torch_save_to_dcp(new, shards)
                aside = path.rename(path.with_name(f".format-1-{path.name}"))
                shards.rename(path)
                shutil.rmtree(aside)
            else:
                new.replace(path)
        changed.append(path.name)
    return changed
