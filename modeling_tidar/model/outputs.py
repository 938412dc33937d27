"""What the model's `forward` returns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from .loss import joint_loss
from .scoring import Scores


@dataclass
class TiDAROutput(CausalLMOutputWithPast):
    """The usual output, with the two parts of the loss. `logits` are the AR logits of the tokens given."""

    ar_loss: Tensor | None = None
    diffusion_loss: Tensor | None = None


def loss_output(scores: Scores, num_labels: Tensor | int | None, alpha: float, backbone: Any) -> TiDAROutput:
    """Averages the losses over `num_labels`: those of the whole accumulated or distributed batch, or else of this."""
    if num_labels is None:
        num_labels = scores.labelled.sum()
    ar_loss, diffusion_loss = scores.by_label.sum(1) / torch.as_tensor(num_labels).to(scores.by_label).clamp(min=1)
    loss = joint_loss(ar_loss, diffusion_loss, alpha)
    if scores.router_loss is not None:
        loss = loss + backbone.router_aux_loss_coef * scores.router_loss

    # The decoder's records may go on with the masks.
    length = scores.labelled.shape[1]
    hidden_states = scores.output.get("hidden_states")
    attentions = scores.output.get("attentions")
    return TiDAROutput(
        loss=loss,
        logits=scores.logits,
        hidden_states=hidden_states and tuple(layer[:, :length] for layer in hidden_states),
        attentions=attentions and tuple(layer[..., :length, :length] for layer in attentions),
        ar_loss=ar_loss,
        diffusion_loss=diffusion_loss,
    )
