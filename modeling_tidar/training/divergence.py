"""Stops a run whose loss or weights are no longer finite, before it saves them."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .resuming import last_checkpoint


def _stop_unless_finite(what: str, value: Tensor | float, args: TrainingArguments, state: TrainerState) -> None:
    faults = (~torch.as_tensor(value).isfinite()).to(args.device, torch.float32)
    if args.world_size > 1:
        torch.distributed.all_reduce(faults)
    if faults:
        good = last_checkpoint(Path(str(args.output_dir)), not args.save_only_model)
        kept = f"The last good checkpoint is {good}" if good else "No checkpoint was saved"
        advice = "Try a lower training.learning_rate, or bfloat16 in place of float16, in another folder"
        raise ValueError(f"{what} is not finite at step {state.global_step}, so the run has stopped. {kept}. {advice}.")


class StopWhenNotFinite(TrainerCallback):
    """Raises `ValueError` in all processes at once. Left alone, Trainer hides such a loss even from its logs."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.batch: dict[str, Any] = {}
        self.loss: Tensor | float = 0.0
        model.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, model: nn.Module, args: object, kwargs: dict[str, Any], output: dict[str, Tensor]) -> None:
        if model.training and "labels" in kwargs:
            self.batch, self.loss = kwargs, self.loss + output["loss"].detach().float()

    def _largest_weight(self, device: torch.device) -> Tensor:
        shards = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in self.model.parameters()]
        sizes = [torch.linalg.vector_norm(shard, math.inf).to(device) for shard in shards if shard.numel()]
        return torch.stack(sizes).float().max()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        loss, self.loss = self.loss, 0.0
        _stop_unless_finite("The loss", loss, args, state)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Tries the weights that may be saved next. They can be finite, and yet so large that the next loss is not."""
        if self.batch and (control.should_save or control.should_evaluate or control.should_training_stop):
            with torch.no_grad(), torch.random.fork_rng([] if args.device.type == "cpu" else [args.device]):
                _stop_unless_finite("A weight, or its square,", self._largest_weight(args.device) ** 2, args, state)
                self.model(**self.batch)
            loss, self.loss, self.batch = self.loss, 0.0, {}
            _stop_unless_finite("The loss", loss, args, state)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        _stop_unless_finite("The held-out loss", kwargs["metrics"].get("eval_loss", 0), args, state)
