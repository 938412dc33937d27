"""The settings of `tidar train-drafter`, and the file in which a job keeps what it has decided."""

import dataclasses
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from ...configuration_tidar import TiDARConfig
from ..folder import is_unused, read_json, write_json
from ..muon import fast_dtype

_PLAN = "plan.json"
# The previous-token head's reach. After 110 steps on SmolLM2-135M, 2 gave 2.13 tokens a forward, and none gave 2.07.
_REACH, _REACH_ALONE = 2, 3
# Tokenizers number their tokens from common to rare, and the head hardly ever guesses a rare one right.
_DRAFT_VOCABULARY = 32768


def model_settings(kind: str, width: int, device: torch.device, earlier: TiDARConfig | None) -> dict[str, Any]:
    """Returns the `model` section. The `earlier` drafter, if the job goes on from one, keeps its shape."""
    settings: dict[str, Any] = {"freeze_backbone": True, "loss_chunk_size": 2048, "loss_vocabulary": 2048}
    if kind == "head":
        shape = {"block_size": 1, "drafter_rank": 0, "head_width": width * 5 // 32 * 8, "head_reach": _REACH_ALONE}
        settings |= {"dtype": "auto", "draft_vocabulary": _DRAFT_VOCABULARY}
    else:
        shape = {"block_size": 4 if device.type == "cpu" else 8, "head_reach": _REACH}  # A GPU has free slots.
        settings |= {"dtype": str(fast_dtype(device)).removeprefix("torch."), "num_anchors": 48}
    if earlier is not None:
        shape = {"head_reach": earlier.head_reach or _REACH * earlier.previous_token_head}
    return settings | shape


def kind_of(block_size: int) -> str:
    return "head" if block_size == 1 else "masks"


def training_settings(steps: int, batch_size: int, step_seconds: float) -> dict[str, Any]:
    """Returns the `training` section, but for its optimizer. It saves at least every five minutes."""
    return {
        "max_steps": steps,
        "per_device_train_batch_size": batch_size,
        "adam_beta2": 0.95,
        "warmup_steps": min(steps // 10, 50),
        "lr_scheduler_type": "linear",
        "logging_steps": math.ceil(steps / 20),
        "save_steps": math.ceil(min(300 / step_seconds, steps / 4)),
        "save_total_limit": 2,
        "dataloader_pin_memory": False,
    }


@dataclass(frozen=True)
class Job:
    """What the user has asked for.

    Attributes:
        chosen: The part of a recipe's `model` section that names the backbone, and a drafter to go on from.
        config: The backbone's.
        kind: The kind of drafter, if the user has named one.
        prompts: The user's data, if any.
        folder: Where the drafter goes. The job's other files are in its folder `run`.
        int8: Whether to store the drafter in 8 bits.
        asked: What a resumed job may not change, besides the prompts.
        start: The `time.monotonic()` at which the job began or was resumed.
        seconds: Its time in all.
    """

    chosen: dict[str, Any]
    config: PreTrainedConfig
    kind: str | None
    prompts: str | None
    folder: Path
    int8: bool
    asked: dict[str, Any]
    start: float
    seconds: float


@dataclass
class DrafterPlan:
    """What a job was asked for, and how far it has got.

    Attributes:
        asked: What a resumed job may not change.
        model: The `model` section, which was chosen for the machine that the job began on.
        seconds: The time that had gone into writing rows before this process began.
        training: The `training` section. It is made once, when the rows are written.
    """

    asked: dict[str, Any]
    model: dict[str, Any]
    seconds: float = 0.0
    training: dict[str, Any] | None = None

    @classmethod
    def of(cls, folder: Path, asked: dict[str, Any]) -> Self | None:
        """Returns the plan of the unfinished job in `folder`, if any. Refuses a folder that holds anything else."""
        advice = "Choose another folder with --output."
        if (saved := read_json(folder / "run" / _PLAN)) is None:
            if is_unused(folder) or ([path.name for path in folder.iterdir()] == ["run"] and is_unused(folder / "run")):
                return None
            raise FileExistsError(f"{folder} holds files that are not from `tidar train-drafter`. {advice}")
        if (folder / "config.json").exists():
            raise FileExistsError(f"{folder} holds a finished drafter. {advice} --drafter {folder} goes on from it.")
        for key, value in saved["asked"].items():
            if asked[key] != value:
                raise ValueError(f"{folder} holds a job with {key} {value!r}, not {asked[key]!r}. {advice}")
        return cls(**saved)

    def end(self, job: Job) -> float:
        """Returns the `time.monotonic()` at which the job's time is up."""
        return job.start + job.seconds - self.seconds

    def save(self, job: Job) -> None:
        """Writes it, with the time that the job has taken by now."""
        seconds = self.seconds + time.monotonic() - job.start
        write_json(job.folder / "run" / _PLAN, dataclasses.asdict(self) | {"seconds": seconds})
