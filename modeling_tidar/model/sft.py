"""Lets TRL's `SFTTrainer` train both losses.

TRL's trainers replace a model's `forward` with one that, given `fused_lm_head=True`, returns the AR log-probability of
each label. `SFTTrainer` sums those as its loss. So under it we take that call back, and answer with TiDAR's loss.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.utils import ModelOutput

from .loss import joint_loss
from .scoring import Scores

FOR_SFT = "_for_sft"  # The argument by which the hook asks `forward` for an `SFTOutput`.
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
    label_mask = scores.labelled[:, 1:]

    def at_labels(values: Tensor) -> Tensor:
        return values.new_zeros(label_mask.shape).masked_scatter(label_mask, values)

    return SFTOutput(
        log_probs=at_labels(-joint_loss(ar_losses, diffusion_losses, alpha)),
        entropy=at_labels(entropy.detach()),
        is_top1=at_labels(is_top1.bool()),
        label_mask=label_mask,
        aux_loss=scores.router_loss,
    )


def _take_call_back(model: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    if kwargs.pop("fused_lm_head", False):
        kwargs[FOR_SFT] = True
    elif model.training and torch.is_grad_enabled() and kwargs.get("labels") is None:
        raise ValueError(LABELS_TAKEN)
    return args, kwargs


def is_from_trl(tags: list[str] | str) -> bool:
    """Whether these are the tags that one of TRL's trainers adds. Tags are all that a model learns of its trainer."""
    return not isinstance(tags, str) and "trl" in tags


def install_sft_hook(model: nn.Module, tags: list[str] | str) -> RemovableHandle | None:
    """Has the model give TiDAR's loss, if TRL's `tags` are those of `SFTTrainer`. Warns of any other trainer."""
    if "sft" in tags:
        return model.register_forward_pre_hook(_take_call_back, with_kwargs=True)
    warnings.warn(f"The trainer tagged {tags} trains the AR side alone, and not the drafter.", stacklevel=3)
    return None
