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
    with_metrics: bool,
    vocabulary: int | None,
) -> Tensor:
    """Returns (2, labels): the AR loss and the diffusion loss of each label.

    `tokens` and `masks` are hidden states. `logits` are those of `tokens`, where they have been computed already.
    `with_metrics` adds two rows: the AR side's entropy, and whether its likeliest token is the label. Masks are scored
    against the `vocabulary` tokens that the AR side finds likeliest in a chunk, or against all.
    """
    labelled = targets.labels != IGNORE
    row = labelled.nonzero()[:, 0]
    labels, predictor = targets.labels[labelled], targets.previous[labelled]
    counts = targets.weights > 0
    # For each mask that counts, which of `labels` it predicts.
    label_index = (labelled.flatten().cumsum(0).view_as(labelled) - 1).gather(1, targets.covered.flatten(1))
    label_index, masks, weights = label_index.view_as(counts)[counts], masks[counts], targets.weights[counts]

    def chunk_losses(start: int, stop: int) -> Tensor:
        at = row[start:stop], predictor[start:stop]
        ar_scores = (head(tokens[at]) if logits is None else logits[at]).log_softmax(-1, dtype=torch.float32)
        ar_losses = nll_loss(ar_scores, labels[start:stop], reduction="none")
        inside = (start <= label_index) & (label_index < stop)
        index, target, teacher = label_index[inside] - start, labels[start:stop], ar_scores.detach()
        mask_head: Callable[[Tensor], Tensor] = head
        if vocabulary and len(target):
            ids = _likely_tokens(teacher, target, vocabulary)
            mask_head, target, teacher = head.restricted(ids), torch.searchsorted(ids, target), teacher[:, ids]
        if config.distillation:
            mixed = teacher.softmax(-1).mul_(config.distillation)
            mixed[torch.arange(len(mixed), device=mixed.device), target] += 1 - config.distillation
            target = mixed
        mask_losses = cross_entropy(mask_head(masks[inside]).float(), target[index], reduction="none")
        columns = [ar_losses, torch.zeros_like(ar_losses).index_add(0, index, mask_losses * weights[inside])]
        if with_metrics:
            entropy = torch.special.entr(ar_scores.detach().exp()).sum(-1)
            columns += [entropy, (ar_scores.argmax(-1) == labels[start:stop]).float()]
        return torch.stack(columns)

    size = config.loss_chunk_size
    if size is None or (longest := _most_labels(labels, head)) <= size:
        return chunk_losses(0, len(labels))
    return torch.cat([checkpoint(chunk_losses, i, i + size, use_reentrant=False) for i in range(0, longest, size)], 1)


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
