"""Times a training step, so that a job can turn its minutes into steps."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.optim import Optimizer

# Rows of other lengths, logs and checkpoints add to the time of a step.
_OVERHEAD = 1.08


def agreed(value: Any) -> Any:
    """Returns the first process's value, so that no clock sends the processes different ways."""
    return broadcast_object_list([value])[0]


def step_seconds(model: nn.Module, batch: Mapping[str, Tensor], optimizer: Optimizer, patience: float) -> float:
    """Returns the seconds of a step on such a batch. It leaves the weights as they were."""
    device, times = next(model.parameters()).device, list[float]()
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    model.train()
    while len(times) < 2 or (sum(times) < patience and len(times) < 30):
        start = time.monotonic()
        loss = model(**batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for an accelerator.
        times.append(time.monotonic() - start)
    model.eval()
    return _OVERHEAD * agreed(statistics.fmean(times[1:]))
