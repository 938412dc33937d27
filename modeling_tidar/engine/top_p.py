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
    """Sorts only the scores that are left, which after top-k are few, and not their tokens, which is the slow part."""
    values = scores[0].numpy()
    ascending = torch.from_numpy(np.sort(values[values != -np.inf]))
    first = scores.shape[1] - len(ascending)
    # The softmax gets the whole row as the warper would have sorted it, so that its sum is rounded in the same way.
    whole = torch.full_like(scores, -torch.inf)
    whole[0, first:] = ascending
    is_removed = whole.softmax(-1)[0, first:].cumsum(-1) <= 1 - warper.top_p
    is_removed[-warper.min_tokens_to_keep :] = False
    cut = int(is_removed.sum())
    if not cut:
        return scores.clone()
    if ascending[cut - 1] == ascending[cut]:  # Which of equal tokens stay depends on how the whole is sorted.
        return warper(ids, scores)  # type: ignore[arg-type]
    return scores.masked_fill(scores < ascending[cut], -torch.inf)
