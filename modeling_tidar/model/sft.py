"""Lets TRL's `SFTTrainer` train both losses.

TRL's trainers replace a model's `forward` with one that, given `fused_lm_head=True`, returns the AR log-probability of
each label. `SFTTrainer` sums those as its loss. So under it we take that call back, and answer with TiDAR's loss.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from .loss import joint_loss
from .scoring import Scores

LABELS_TAKEN = (
    "The trainer took the labels away from the model, so only the AR side would learn. TiDAR computes its own loss: "
    "leave label_smoothing_factor and compute_loss_func unset."
)


@dataclass
class SFTOutput(ModelOutput):
    """The fields that `SFTTrainer` reads. All but the last are (rows, tokens - 1), and zero where no label counts."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    is_top1: Tensor | None = None
    label_mask: Tensor | None = None
    aux_loss: Tensor | None = None


def sft_output(scores: Scores, alpha: float) -> SFTOutput:
    ar_losses, diffusion_losses, entropy, is_top1 = scores.by_label
    columns = -joint_loss(ar_losses, diffusion_losses, alpha), entropy.detach(), is_top1.bool()
    labelled = scores.labelled[:, 1:]
    log_probs, entropy, is_top1 = (line.new_zeros(labelled.shape).masked_scatter(labelled, line) for line in columns)
    return SFTOutput(log_probs, entropy, is_top1, labelled, scores.router_loss)


def _take_back(model: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    if kwargs.pop("fused_lm_head", False):
        kwargs["_for_sft"] = True
    elif model.training and torch.is_grad_enabled() and kwargs.get("labels") is None:
        raise ValueError(LABELS_TAKEN)
    return args, kwargs


def meet_trainer(model: nn.Module, tags: list[str] | str) -> None:
    """Prepares the model for the TRL trainer that has just tagged it. Tags are all that it learns of who trains it."""
    if isinstance(tags, str) or "trl" not in tags:
        return
    if hook := vars(model).pop("_sft_hook", None):
        hook.remove()
    if "sft" in tags:
        vars(model)["_sft_hook"] = model.register_forward_pre_hook(_take_back, with_kwargs=True)
    else:
        warnings.warn(f"The trainer tagged {tags} trains the AR side alone, and not the drafter.", stacklevel=3)
