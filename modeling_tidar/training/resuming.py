"""Lets a stopped run go on as if it had never stopped."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint import FileSystemReader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from .logs import say

# A checkpoint holds one of each line. DeepSpeed keeps all of its state in a folder.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model*", "global_step*")
_PROGRESS = [("optimizer*", "global_step*"), ("scheduler.pt", "global_step*"), ("rng_state*",)]


def _read_ends(path: Path) -> None:
    """Raises unless a file is whole, as far as its format can tell without reading all of it."""
    if path.suffix == ".json":
        value = json.loads(path.read_bytes())
        for shard in set(value["weight_map"].values()) if path.name.endswith(".index.json") else ():
            (path.parent / shard).stat()
    elif path.suffix == ".safetensors":
        safe_open(path, "pt")
    elif path.suffix in (".pt", ".pth", ".bin"):
        zipfile.ZipFile(path).close()
    elif path.name == ".metadata":
        for piece in FileSystemReader(path.parent).read_metadata().storage_data.values():
            if (path.parent / piece.relative_path).stat().st_size < piece.offset + piece.length:
                raise EOFError


def _damage(checkpoint: Path, with_progress: bool) -> str | None:
    """Returns why a run cannot go on from a checkpoint, if it cannot. Trainer writes its state file last."""
    for patterns in [("trainer_state.json",), _WEIGHTS, *_PROGRESS * with_progress]:
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"{patterns[0]} is missing"
    for path in sorted(checkpoint.rglob("*")):
        try:
            _read_ends(path)
        except (EOFError, FileNotFoundError, SafetensorError, ValueError, pickle.PickleError, zipfile.BadZipFile):
            return f"{path.relative_to(checkpoint)} is cut short or damaged"
    return None


def last_checkpoint(folder: Path, with_progress: bool = True) -> str | None:
    """Returns the newest whole checkpoint, and names newer ones. `with_progress` asks for the optimizer's state too."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    for _, path in sorted(((int(step), path) for path, step in steps.items() if step.isdigit()), reverse=True):
        if (damage := _damage(path, with_progress)) is None:
            return str(path)
        say(f"Passing over {path}: {damage}.")
    return None


class OrderByEpoch(TrainerCallback):
    """Makes the order of rows that are grouped by length depend on the epoch alone.

    Trainer draws it from the global random stream. A resumed run finds that stream as it was in the first epoch only.
    """

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        batches = kwargs["train_dataloader"].batch_sampler
        sampler = getattr(getattr(batches, "batch_sampler", batches), "sampler", None)
        if isinstance(sampler, LengthGroupedSampler) and (epoch := int(state.epoch or 0)):
            seed = args.seed if args.data_seed is None else args.data_seed
            sampler.generator = torch.Generator().manual_seed(seed + epoch)


class ResumingTrainer(Trainer):
    """A Trainer that reaches the same weights wherever it was stopped."""

    _resumed_step = 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = kwargs.get("resume_from_checkpoint")
        if isinstance(checkpoint, str) and (state := Path(checkpoint, "trainer_state.json")).exists():
            self._resumed_step = TrainerState.load_from_json(str(state)).global_step
        return super().train(*args, **kwargs)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        """Leaves no epoch to run after the last step. Trainer would take one more step before it saw that."""
        epochs, *sizes, max_steps = super().set_initial_training_values(*args, **kwargs)
        return 0 if self._resumed_step >= max_steps else epochs, *sizes, max_steps

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Takes back the random number that the loader draws, since a run may have been saved just before that."""
        with torch.random.fork_rng([]):
            return super().evaluate(*args, **kwargs)
