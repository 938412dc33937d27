"""The training forward: rows and their blocks go through the backbone, and each label gets its two losses."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from .attention_masks import attention_masks, for_attention, map_masks
from .blocks import IGNORE, hang_blocks
from .compat import CACHE
from .layout import Layout
from .loss import correct_slots, label_losses, router_loss
from .masked_decoder import MaskedDecoder
from .output_head import OutputHead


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
    output: Any


def score(
    model: Any,
    embeds: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor,
    with_metrics: bool,
    **kwargs: Any,
) -> Scores:
    config = model.config
    for name, given in (("labels", labels), ("attention_mask", attention_mask)):
        if given is not None and given.shape != embeds.shape[:2]:
            raise ValueError(f"{name} must have shape {tuple(embeds.shape[:2])}, got {tuple(given.shape)}.")
    if kwargs.get("shift_labels") is not None:
        raise ValueError("shift_labels mean that a row is split over processes, and TiDAR's loss needs whole rows.")
    layout, targets = hang_blocks(config, labels.to(embeds.device), attention_mask, position_ids, model.training)
    tokens, masks, output = run_rows(model, embeds, layout, **kwargs)
    if model.drafter.head is not None:
        masks = correct_slots(model.drafter.head, masks, embeds, targets)
    head = OutputHead(model.backbone)
    logits = None if model.training and config.loss_chunk_size else head(tokens)
    losses = label_losses(head, tokens, masks, targets, logits, config, with_metrics)
    routed = output.get("router_logits")
    balance = router_loss(model.backbone, routed, tokens, attention_mask) if routed else None
    return Scores(targets.labels != IGNORE, losses, logits, balance, output)


def run_rows(model: Any, embeds: Tensor, layout: Layout, **kwargs: Any) -> tuple[Tensor, Tensor, Any]:
    """Returns the hidden states of the tokens and of the masks, and the decoder's output that holds the tokens."""
    backbone, width = model.backbone, embeds.shape[1]
    slots = model.drafter.append_masks(embeds, layout.anchors.shape[1])
    seen = attention_masks(backbone.config, layout, embeds.dtype)
    decoder = MaskedDecoder(backbone.base_model, model.drafter, **kwargs)

    def run(part: Tensor, start: int, cache: DynamicCache | None) -> Any:
        stop = start + part.shape[1]
        return decoder(
            part,
            width - start,
            attention_mask=for_attention(backbone.config, map_masks(lambda mask: mask[:, :, start:stop, :stop], seen)),
            position_ids=layout.slot_positions[:, start:stop],
            use_cache=cache is not None,
            return_dict=True,
            **{CACHE: cache},
        )

    tokens_learn = embeds.requires_grad or any(weight.requires_grad for weight in backbone.parameters())
    # Gradient checkpointing drops the cache that the second of two passes would need.
    checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in backbone.modules())
    if tokens_learn or checkpoints:
        output = run(slots, 0, None)
        tokens, hidden = output.last_hidden_state[:, :width], output.last_hidden_state[:, width:]
    else:
        # Tokens never see masks, so over a frozen backbone they need no backward pass.
        cache = DynamicCache()
        output = run(embeds, 0, cache)
        tokens, hidden = output.last_hidden_state, run(slots[:, width:], width, cache).last_hidden_state
    return tokens, hidden.unflatten(1, (-1, model.config.block_size)), output
