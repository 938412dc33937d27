"""The training forward: rows and their blocks go through the backbone, and each label gets its two losses."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..backbone.chains import Chains
from ..backbone.training_masks import training_masks
from ..configuration_tidar import TiDARConfig
from ..layout import Layout
from .blocks import IGNORE, hang_blocks
from .lines import correct_slots, follow_lines
from .loss import label_losses
from .masked_decoder import MaskedDecoder
from .parts import ModelParts


@dataclass(frozen=True)
class Scores:
    """What a batch scored.

    Attributes:
        labelled: (rows, tokens) True at the labels that count.
        by_label: What `label_losses` returns for them.
        logits: The AR logits, unless the loss was computed in chunks in train mode.
        router_loss: The balancing loss of a mixture of experts, before its weight.
        output: The decoder's output that holds the tokens. Masks may follow them.
    """

    labelled: Tensor
    by_label: Tensor
    logits: Tensor | None
    router_loss: Tensor | None
    output: BaseModelOutputWithPast


def score(
    model: ModelParts,
    config: TiDARConfig,
    embeds: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor,
    with_metrics: bool,
    ids: Tensor | None = None,
    **kwargs: Any,
) -> Scores:
    """Returns the losses of a batch. `with_metrics` adds what TRL logs, and `kwargs` go to the decoder."""
    training = model.whole.training
    for name, given in (("labels", labels), ("attention_mask", attention_mask)):
        if given is not None and given.shape != embeds.shape[:2]:
            raise ValueError(f"{name} must have shape {tuple(embeds.shape[:2])}, got {tuple(given.shape)}.")
    if kwargs.get("shift_labels") is not None:
        raise ValueError("shift_labels mean that a row is split over processes, and TiDAR's loss needs whole rows.")
    layout, targets = hang_blocks(config, labels.to(embeds.device), attention_mask, position_ids, training)
    tokens, masks, output = run_rows(model, embeds, layout, ids, **kwargs)
    previous_token_head = model.drafter.head
    if previous_token_head is not None and previous_token_head.reach:
        masks, targets = follow_lines(previous_token_head, tokens, masks, embeds, targets)
    elif previous_token_head is not None:
        masks = correct_slots(previous_token_head, masks, embeds, targets)

    head = model.backbone.head()
    logits = None if training and config.loss_chunk_size else head(tokens)
    vocabulary = config.loss_vocabulary if training else None
    losses = label_losses(
        head, tokens, masks, targets, logits, config, with_metrics=with_metrics, vocabulary=vocabulary
    )
    router_logits = output.get("router_logits")
    router_loss = model.backbone.router_loss(router_logits, tokens, attention_mask) if router_logits else None
    return Scores(targets.labels != IGNORE, losses, logits, router_loss, output)


def run_rows(
    model: ModelParts, embeds: Tensor, layout: Layout, ids: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor, BaseModelOutputWithPast]:
    """Returns the hidden states of the tokens and of the masks, and the decoder's output that holds the tokens."""
    backbone = model.backbone
    num_tokens = embeds.shape[1]
    slots = model.drafter.append_masks(embeds, layout.anchors.shape[1])
    attention_masks = training_masks(backbone.config, layout, embeds.dtype)
    decoder = MaskedDecoder(model, **kwargs)
    chains = Chains.of_documents(layout) if backbone.is_recurrent else None

    def run(part: Tensor, start: int, cache: DynamicCache | None) -> BaseModelOutputWithPast:
        stop = start + part.shape[1]
        positions = layout.slot_positions[:, start:stop]
        part_ids = None if ids is None else ids[:, start:]
        return decoder(part, num_tokens - start, positions, attention_masks(start, stop), cache, part_ids, chains)

    tokens_learn = embeds.requires_grad or any(weight.requires_grad for weight in backbone.stock.parameters())
    # Gradient checkpointing drops the cache that the second of two passes would need.
    if tokens_learn or backbone.checkpoints_gradients or chains:
        output = run(slots, 0, None)
        tokens = output[0][:, :num_tokens]
        masks = output[0][:, num_tokens:]
    else:
        # Tokens never see masks, so over a frozen backbone they need no backward pass.
        cache = DynamicCache()
        output = run(embeds, 0, cache)
        tokens = output[0]
        masks = run(slots[:, num_tokens:], num_tokens, cache)[0]
    return tokens, masks.unflatten(1, (-1, model.drafter.block_size)), output
