"""The two losses: next-token prediction on tokens, and prediction in place on masks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.checkpoint import checkpoint

from ..backbone.output_head import OutputHead
from ..configuration_tidar import TiDARConfig
from .blocks import IGNORE, Targets


def joint_loss(ar_loss: Tensor, diffusion_loss: Tensor, alpha: float) -> Tensor:
    return (alpha * ar_loss + diffusion_loss) / (1 + alpha)


def label_losses(
    head: OutputHead,
    tokens: Tensor,
    masks: Tensor,
    targets: Targets,
    logits: Tensor | None,
    config: TiDARConfig,
    *,
    with_metrics: bool,
    vocabulary: int | None,
) -> Tensor:
    """Returns (2, labels): the AR loss and the diffusion loss of each label.

    `tokens` and `masks` are hidden states. `logits` are those of `tokens`, where they have been computed already.
    `with_metrics` adds two rows: the AR side's entropy, and whether its likeliest token is the label. Masks are scored
    against the `vocabulary` tokens that the AR side finds likeliest in a chunk, or against all.
    """
    is_labelled = targets.labels != IGNORE
    row = is_labelled.nonzero()[:, 0]
    previous = targets.previous[is_labelled]
    labels = targets.labels[is_labelled]

    # The masks that count, and for each of them which of `labels` it predicts.
    counts = targets.weights > 0
    masks = masks[counts]
    weights = targets.weights[counts]
    label_numbers = is_labelled.flatten().cumsum(0).view_as(is_labelled) - 1
    predicted = label_numbers.gather(1, targets.covered.flatten(1)).view_as(counts)[counts]

    def chunk_losses(start: int, stop: int) -> Tensor:
        chunk_labels = labels[start:stop]
        predictors = row[start:stop], previous[start:stop]
        ar_logits = head(tokens[predictors]) if logits is None else logits[predictors]
        ar_log_probs = ar_logits.log_softmax(-1, dtype=torch.float32)
        ar_losses = nll_loss(ar_log_probs, chunk_labels, reduction="none")

        in_chunk = (start <= predicted) & (predicted < stop)
        index = predicted[in_chunk] - start
        mask_head, goals = _mask_goals(head, chunk_labels, ar_log_probs.detach(), config.distillation, vocabulary)
        mask_losses = cross_entropy(mask_head(masks[in_chunk]).float(), goals[index], reduction="none")
        diffusion_losses = torch.zeros_like(ar_losses).index_add(0, index, mask_losses * weights[in_chunk])

        if not with_metrics:
            return torch.stack([ar_losses, diffusion_losses])
        entropy = torch.special.entr(ar_log_probs.detach().exp()).sum(-1)
        is_top1 = ar_log_probs.argmax(-1) == chunk_labels
        return torch.stack([ar_losses, diffusion_losses, entropy, is_top1.float()])

    size = config.loss_chunk_size
    if size is None:
        return chunk_losses(0, len(labels))
    starts = range(0, _most_labels(labels, head), size)
    if len(starts) <= 1:
        return chunk_losses(0, len(labels))
    return torch.cat([checkpoint(chunk_losses, start, start + size, use_reentrant=False) for start in starts], 1)


def _mask_goals(
    head: OutputHead, labels: Tensor, ar_log_probs: Tensor, distillation: float, vocabulary: int | None
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Returns what gives the logits of masks, and what a mask is to predict for each label among those logits.

    That is the label's index or, under `distillation`, a mix of it and the AR side's distribution.
    """
    mask_head: Callable[[Tensor], Tensor] = head
    if vocabulary and len(labels):
        ids = _likely_tokens(ar_log_probs, labels, vocabulary)
        mask_head = head.restricted(ids)
        labels = torch.searchsorted(ids, labels)
        ar_log_probs = ar_log_probs[:, ids]
    if not distillation:
        return mask_head, labels
    mixed = ar_log_probs.softmax(-1).mul_(distillation)
    mixed[torch.arange(len(mixed), device=mixed.device), labels] += 1 - distillation
    return mask_head, mixed


def _likely_tokens(scores: Tensor, labels: Tensor, count: int) -> Tensor:
    """Returns, sorted, the labels and the `count` tokens that come nearest to winning in any line of `scores`."""
    return torch.cat([labels, scores.amax(0).topk(min(count, scores.shape[1])).indices]).unique()


def _most_labels(labels: Tensor, head: OutputHead) -> int:
    """Returns the number of labels to make chunks for.

    Each call of a sharded output layer talks to the other processes, so all of them need as many chunks.
    """
    count = torch.tensor(len(labels), device=labels.device)
    if hasattr(head.layer, "unshard"):
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX)
    return int(count)
