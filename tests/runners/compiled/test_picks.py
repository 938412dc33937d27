"""Picks on the device from a large vocabulary, against Transformers' processors on each token's own text."""

import functools

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from modeling_tidar.drafting.plan import Plan, SamplingParams
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.runners.compiled.picks import pick

VOCABULARY = 3000
TREE, PATHS = Tree([Guess(token) for token in (2, 5, 6, 7)], [-1, 0, 1, 0], []), [[], [5], [5, 6], [7]]
PROCESSORS = [
    [RepetitionPenaltyLogitsProcessor(3.0), TemperatureLogitsWarper(2.0), TopKLogitsWarper(40), TopPLogitsWarper(0.6)],
    [TopPLogitsWarper(0.5), MinPLogitsWarper(0.3)],
    [TopKLogitsWarper(100)],
    [RepetitionPenaltyLogitsProcessor(3.0)],
    [],
]


def picks_of(all_params, logits):
    plan = Plan()
    for row, params in enumerate(all_params):
        plan.add(row, TREE, [9] * row, params=params)
    return pick(plan.rows, logits)


@pytest.mark.parametrize("samples", [False, True])
def test_rows_with_ties_and_unlike_settings_get_the_picks_of_the_stock_processors(samples, monkeypatch):
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))  # As it is on a GPU.
    logits, noise = torch.randn(20, 4, VOCABULARY).mul(8).round().div(4), torch.empty(20, 3, VOCABULARY).exponential_()
    logits[..., :8] += 9  # So the penalty decides.
    all_params = [
        SamplingParams(
            PROCESSORS[row % 5], [1] * (row % 3) + [2], (lambda *_, row=row: noise[row]) if samples else None
        )
        for row in range(20)
    ]
    found = picks_of(all_params, logits)
    for row, params in enumerate(all_params):
        for token, path in enumerate(PATHS):
            scores = LogitsProcessorList(params.processors)(
                torch.tensor([params.text + path]), logits[row, token, None]
            )
            assert found[row][token] == (scores.softmax(1) / noise[row, len(path)] if samples else scores).argmax()


def test_what_the_device_cannot_pick_exactly_is_left_to_the_host():
    logits, draw = torch.randn(5, 4, VOCABULARY), lambda count, size: torch.ones(count, size)
    logits[0, 1], logits[1, 2, 7] = 0, torch.nan
    others = [NoRepeatNGramLogitsProcessor(2)], [TopKLogitsWarper(4, filter_value=-1.0)]
    all_params = [SamplingParams(steps, [2], draw) for steps in ([TopKLogitsWarper(4)], [], *others, [])]
    assert list(picks_of(all_params, logits)) == [4]
