"""Picks a token after every slot on the device, as Transformers' warpers and `torch.multinomial` would."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...drafting.plan import DRAWS_AHEAD, SamplingParams
from .frame import Inputs

# Ranking this many tokens is quick. It is twice the `top_k` that it serves, since tokens that tie with the last stay.
_FEW = 128
_GROUPS = 2048


def ranked_for(all_params: Iterable[SamplingParams | None], vocabulary: int) -> int | None:
    """Returns how many tokens a step has to rank: none if no row drops any by rank, and None if no row samples."""
    if not (sampled := [params for params in all_params if params and params.draws]):
        return None
    if all(not params.top_k and params.top_p == 1 for params in sampled):
        return 0
    return min(_FEW, vocabulary) if all(0 < 2 * params.top_k <= _FEW for params in sampled) else vocabulary


def noise_lines(inputs: Inputs, ahead: Tensor) -> Tensor:
    """Returns the lines, among those of all rings, for the tokens so far `ahead` of the one after each row's root."""
    return inputs.ring.clamp(min=0) * DRAWS_AHEAD + (inputs.line + ahead) % DRAWS_AHEAD


def _rising(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the `count` largest logits and their ids, rising. Ties go by id, as in Transformers' `top_p`."""
    if count == logits.shape[2]:
        return logits.sort(stable=True)
    ids = logits.topk(count, sorted=False).indices.sort().values
    scores, order = logits.gather(2, ids).sort(stable=True)
    return scores, ids.gather(2, order)


def pick(logits: Tensor, inputs: Inputs, depth: Tensor, rings: Tensor, ranked: int | None) -> Tensor:
    """Returns (rows, slots) tokens. `depth` counts from the root, and `rings` holds exponential numbers."""
    likeliest = logits.argmax(-1)
    if ranked is None:
        return likeliest
    scores, ids = _rising(logits, ranked) if ranked else (logits, None)
    scores, lines = scores.float() / inputs.temperature[..., None], noise_lines(inputs, depth)
    if ids is not None:
        last = (ranked - inputs.top_k.where(inputs.top_k > 0, ranked).clamp(max=ranked))[..., None]
        scores = scores.masked_fill(scores < scores.gather(2, last.expand(*depth.shape, 1)), -torch.inf)
        is_tail = scores.softmax(2).cumsum(2) <= inputs.dropped[..., None]
        scores[..., :-1].masked_fill_(is_tail[..., :-1], -torch.inf)
    chances = scores.softmax(2)
    chances = chances.masked_fill(chances < inputs.min_p[..., None] * chances.amax(2, keepdim=True), 0)
    noise = rings.flatten(0, 1)
    if ids is None:
        sampled = (chances / noise[lines]).argmax(2)
    else:
        sampled = ids.gather(2, (chances / noise[lines[..., None], ids]).argmax(2, keepdim=True))[..., 0]
    return sampled.where(inputs.ring >= 0, likeliest)


def roughly_top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` for guesses, at the cost of one pass: it ranks only the best of each group of tokens."""
    groups = min(_GROUPS, scores.shape[-1])
    best, member = scores[..., : scores.shape[-1] // groups * groups].unflatten(-1, (-1, groups)).max(-2)
    values, group = best.topk(min(count, groups))
    return values, member.gather(-1, group) * groups + group
