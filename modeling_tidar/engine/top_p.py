"""Applies logits processors, with a short cut for top-p. Sorting a whole vocabulary takes milliseconds for a token."""

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopPLogitsWarper


def process(processors: LogitsProcessorList, ids: Tensor, scores: Tensor) -> Tensor:
    """Returns what the `processors` give for (rows, vocabulary) `scores`, to the bit."""
    if type(processors) is not LogitsProcessorList or TopPLogitsWarper not in map(type, processors):
        return processors(ids, scores)  # type: ignore[arg-type]
    for processor in processors:
        if type(processor) is TopPLogitsWarper and processor.filter_value == -np.inf and _is_plain(scores):
            scores = _top_p(processor, ids, scores)
        else:
            scores = LogitsProcessorList([processor])(ids, scores)  # type: ignore[arg-type]
    return scores


def _is_plain(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32 and len(scores) == 1 and not scores.requires_grad


def _top_p(warper: TopPLogitsWarper, ids: Tensor, scores: Tensor) -> Tensor:
    """Sorts only the tokens that are left, which after top-k are few."""
    left = torch.from_numpy(np.flatnonzero(scores[0].numpy() != -np.inf))
    ascending, order = scores[0, left].sort()
    first = scores.shape[1] - len(left)
    # The softmax gets the whole row as the warper would have sorted it, so that its sum is rounded in the same way.
    whole = torch.full_like(scores, -torch.inf)
    whole[0, first:] = ascending
    is_removed = whole.softmax(-1)[0, first:].cumsum(-1) <= 1 - warper.top_p
    is_removed[-warper.min_tokens_to_keep :] = False
    cut = int(is_removed.sum())
    if cut and ascending[cut - 1] == ascending[cut]:  # Which of equal tokens stay depends on how the whole is sorted.
        return warper(ids, scores)  # type: ignore[arg-type]
    return scores.index_fill(1, left[order[is_removed]], -torch.inf)
