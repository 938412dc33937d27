"""What a run tells its user: lines on standard error, and the two parts of the loss in Trainer's logs."""

import os
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_PARTS = ("ar_loss", "diffusion_loss")


def say(line: str) -> None:
    """Prints a line from the first process only."""
    if os.environ.get("RANK", "0") == "0":
        print(line, file=sys.stderr)


class BothLosses(TrainerCallback):
    """Logs `ar_loss` and `diffusion_loss`, each the mean for a label over this process's batches since the last log."""

    def __init__(self, model: nn.Module) -> None:
        self.sums: dict[str, dict[str, Any]] = {"": defaultdict(float), "eval_": defaultdict(float)}
        model.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, model: nn.Module, args: object, kwargs: dict[str, Any], output: dict[str, Tensor]) -> None:
        is_a_trial = model.training and not torch.is_grad_enabled()
        if isinstance(labels := kwargs.get("labels"), Tensor) and not is_a_trial:
            sums = self.sums["" if model.training else "eval_"]
            count = (labels[:, 1:] >= 0).sum()
            sums["labels"] += count
            for name in _PARTS:
                sums[name] += output[name].detach() * kwargs.get("num_items_in_batch", count)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        for prefix, sums in self.sums.items():
            if f"{prefix}loss" in logs and (count := sums.pop("labels", 0)):
                means = {prefix + name: float(sums.pop(name) / count) for name in _PARTS}
                logs.update(means)
                state.log_history[-1].update(means)
