"""Picks a token after every token of a step on the device, with Transformers' own logits processors."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...drafting.plan import RowPlan, SamplingParams

# The processors that wait for nothing and remember nothing, in the order of `generate`, with the setting of each.
_ON_DEVICE = {
    RepetitionPenaltyLogitsProcessor: "penalty",
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}
# A `top_k` of up to half this many goes on with only these tokens, so that `top_p` need not sort the vocabulary.
_SHORTLIST = 128


class _Tree(NamedTuple):
    """A row's sampling parameters, and for each token of its tree the logits and the guesses that lead there."""

    params: SamplingParams
    logits: Tensor
    paths: list[list[int]]


def _paths(part: RowPlan) -> list[list[int]]:
    """Returns for each token of a row's tree the guesses from the root down to it. The root has none."""
    paths = [list[int]()]
    for token, parent in zip(part.tokens[part.root + 1 :], part.parents[part.root + 1 :], strict=True):
        paths.append([*paths[parent - part.root], token])
    return paths


def _settings(params: SamplingParams) -> Hashable | None:
    """Returns what rows must have in common to be picked together, or None if only the host can pick this one."""
    kinds, processors = list(map(type, params.processors)), params.processors
    if kinds != [kind for kind in _ON_DEVICE if kind in kinds] or (kinds and not len(params.text)):
        return None
    ends = {(getattr(each, "min_tokens_to_keep", 1), getattr(each, "filter_value", -math.inf)) for each in processors}
    values = [getattr(processor, _ON_DEVICE[type(processor)]) for processor in processors]
    return None if ends - {(1, -math.inf)} else (params.draw is None, *kinds, *values)


def _texts(trees: Sequence[_Tree], device: torch.device) -> Any:
    """Returns the text up to each token of each tree. A short one repeats its root, which the penalty counts once."""
    texts = [np.asarray(tree.params.text) for tree in trees]
    longest, deepest = max(map(len, texts)), max(len(path) for tree in trees for path in tree.paths)
    padded = np.stack([np.pad(text, (0, longest - len(text)), "edge") for text in texts])
    lines = [
        [row, *path, *[texts[row][-1]] * (deepest - len(path))] for row, tree in enumerate(trees) for path in tree.paths
    ]
    by_row, by_token = (torch.from_numpy(part).to(device, non_blocking=True) for part in (padded, np.array(lines)))
    return torch.cat([by_row[by_token[:, 0]], by_token[:, 1:]], 1)


def _noise(tree: _Tree) -> list[Tensor]:
    """Returns the exponential numbers that `torch.multinomial` would draw after each token of the tree."""
    assert tree.params.draw is not None
    numbers = tree.params.draw(max(map(len, tree.paths)) + 1, tree.logits.shape[1])
    return [numbers[len(path)] for path in tree.paths]


def _pick_alike(trees: Sequence[_Tree]) -> Tensor:
    """Returns the picks of trees with the same settings, in one line. -1 leaves a pick to the host."""
    scores: Any = torch.cat([tree.logits for tree in trees]).float()
    ids, is_sound = None, torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    for processor in trees[0].params.processors:
        if type(processor) is RepetitionPenaltyLogitsProcessor:  # Its own instance would skip a row's padding again.
            scores = RepetitionPenaltyLogitsProcessor(processor.penalty)(_texts(trees, scores.device), scores)
        elif type(processor) is TopKLogitsWarper and 2 * processor.top_k <= _SHORTLIST < scores.shape[1]:
            ids = scores.topk(_SHORTLIST, sorted=False).indices.sort().values  # Ties go by id, as in the whole.
            scores = processor(ids, scores.gather(1, ids))
            is_sound = scores.amin(1) == -math.inf  # Otherwise more tokens may tie with the last than are listed.
        else:
            scores = processor(None, scores)
    if trees[0].params.draw is not None:
        noise = torch.stack([numbers for tree in trees for numbers in _noise(tree)])
        scores = scores.softmax(1) / (noise if ids is None else noise.gather(1, ids))
        is_sound &= ~scores.amax(1).isnan()  # Stock sampling has an error to raise there.
    picks = scores.argmax(1, keepdim=True)
    return (picks if ids is None else ids.gather(1, picks))[:, 0].where(is_sound, -1)


def pick(parts: Sequence[RowPlan], logits: Sequence[Tensor]) -> dict[int, list[int]]:
    """Returns by row the token after each token of its tree, but for rows that need the host. It waits once."""
    groups: dict[Hashable, dict[int, _Tree]] = {}
    for part, lines in zip(parts, logits, strict=True):
        if part.params is not None and (settings := _settings(part.params)) is not None:
            groups.setdefault(settings, {})[part.row] = _Tree(part.params, lines, _paths(part))
    tokens = iter(torch.cat([_pick_alike([*trees.values()]) for trees in groups.values()]).tolist() if groups else ())
    picks = {row: [next(tokens) for _ in tree.paths] for trees in groups.values() for row, tree in trees.items()}
    return {row: line for row, line in picks.items() if min(line) >= 0}
