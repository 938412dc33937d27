"""The two losses: next-token prediction on tokens, and prediction in place on masks."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ..backbone.output_head import OutputHead
from ..drafter.weights import PreviousTokenHead
from .blocks import IGNORE, Targets
from .settings import LossSettings


def joint_loss(ar_loss: Tensor, diffusion_loss: Tensor, alpha: float) -> Tensor:
    return (alpha * ar_loss + diffusion_loss) / (1 + alpha)


def correct_slots(head: PreviousTokenHead, masks: Tensor, embeds: Tensor, targets: Targets) -> Tensor:
    """Passes `masks`, (rows, blocks, block_size, width), through the head, which is told the true previous tokens.

    Every fourth block stays as it is: generation shortlists guesses from the slots alone, so those have to learn too.
    """
    tokens = embeds[torch.arange(len(masks), device=masks.device)[:, None, None], targets.covered]
    slots = [masks[:, :, 0]]
    for slot in range(1, masks.shape[2]):
        slots.append(head(masks[:, :, slot], slots[-1], tokens[:, :, slot - 1]))
    stays = torch.arange(masks.shape[1], device=masks.device) % 4 == 3
    return torch.where(stays[:, None, None], masks, torch.stack(slots, dim=2))


def label_losses(
    head: OutputHead,
    tokens: Tensor,
    masks: Tensor,
    targets: Targets,
    logits: Tensor | None,
    config: LossSettings,
    with_metrics: bool,
) -> Tensor:
    """Returns (2, labels): the AR loss and the diffusion loss of each label.

    `tokens` and `masks` are hidden states. `logits` are those of `tokens`, where they have been computed already.
    `with_metrics` adds two rows: the AR side's entropy, and whether its likeliest token is the label.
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
        ar_logits = (head(tokens[at]) if logits is None else logits[at]).float()
        ar_losses = cross_entropy(ar_logits, labels[start:stop], reduction="none")
        inside = (start <= label_index) & (label_index < stop)
        index = label_index[inside]
        target = labels[index]
        if config.distillation:
            mixed = ar_logits.detach().softmax(-1).mul_(config.distillation)
            mixed[torch.arange(len(mixed), device=mixed.device), labels[start:stop]] += 1 - config.distillation
            target = mixed[index - start]
        mask_losses = cross_entropy(head(masks[inside]).float(), target, reduction="none")
        columns = [ar_losses, torch.zeros_like(ar_losses).index_add(0, index - start, mask_losses * weights[inside])]
        if with_metrics:
            entropy = torch.special.entr(ar_logits.detach().softmax(-1)).sum(-1)
            columns += [entropy, (ar_logits.argmax(-1) == labels[start:stop]).float()]
        return torch.stack(columns)

    size = config.loss_chunk_size
    if size is None or (longest := _most_labels(labels, head)) <= size:
        return chunk_losses(0, len(labels))
    return torch.cat([checkpoint(chunk_losses, i, i + size, use_reentrant=False) for i in range(0, longest, size)], 1)


def _most_labels(labels: Tensor, head: OutputHead) -> int:
    """Returns the number of labels to make chunks for.

    Each call of a sharded output layer talks to the other processes, so all of them need as many chunks.
    """
    count = torch.tensor(len(labels), device=labels.device)
    if hasattr(head.layer, "unshard"):
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX)
    return int(count)
