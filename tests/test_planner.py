"""What `auto` and `tree` put into a step."""

import copy

import pytest
import torch
from tiny import convert, noise, text

from modeling_tidar.costs import Costs
from modeling_tidar.step import Step

FREE = Costs([1, 64], [1.0, 1.01], 0.0)
CPU_LIKE = Costs([1, 64], [1.0, 3.0], 0.2)
DEAR = Costs([1, 64], [1.0, 640.0], 0.0)


@pytest.fixture
def run(monkeypatch):
    """Generates under a given table of costs. Returns the statistics, and each step's (tokens, blocks)."""
    steps, call = [], Step.__call__

    def recording(step, trees, *args):
        steps.append((len(trees[0].guesses), len(trees[0].anchors)))
        return call(step, trees, *args)

    monkeypatch.setattr(Step, "__call__", recording)

    def generate(model, costs, prompt, **options):
        steps.clear()
        model = copy.deepcopy(model)
        model._costs = lambda step: costs
        return model.generate(prompt, max_new_tokens=150, return_dict_in_generate=True, **options).draft_stats, [*steps]

    return generate


def test_auto_takes_more_slots_the_cheaper_they_are(guesser, run):
    prompt = text(1, 6)
    results = [run(guesser, costs, prompt, do_sample=True) for costs in (FREE, CPU_LIKE, DEAR)]
    sizes = [sum(tokens + 4 * blocks for tokens, blocks in steps) / len(steps) for _, steps in results]
    assert sizes[0] > sizes[1] > sizes[2] == 1
    assert results[1][0].tokens_per_forward > 1.3


def test_auto_stops_paying_for_guesses_that_fail(run):
    stats, steps = run(convert(), CPU_LIKE, noise(1, 6), do_sample=True, temperature=5.0)
    seconds = sum(CPU_LIKE(tokens + 4 * blocks) + CPU_LIKE.masks * (blocks > 0) for tokens, blocks in steps)
    assert seconds < 1.1 * stats.tokens


@pytest.mark.parametrize("slots", [1, 6, 20])
def test_a_tree_stays_within_draft_slots(guesser, run, slots):
    _, steps = run(guesser, None, text(1, 6), drafting="tree", draft_slots=slots)
    assert max(tokens + 4 * blocks for tokens, blocks in steps) == slots


def test_a_tree_gets_more_from_a_forward_than_the_papers_layout(guesser, run):
    forwards = {}
    for drafting in ("tree", "quadratic"):
        torch.manual_seed(1)
        options = {"drafting": drafting, "draft_slots": 48, "draft_lookup": False, "do_sample": True}
        forwards[drafting] = sum(run(guesser, None, text(1, 6), **options)[0].forwards for _ in range(3))
    assert forwards["tree"] < forwards["quadratic"]


def test_measuring_leaves_the_random_state_alone():
    model = convert("gpt2").train()
    model.backbone.transformer.drop.p = 0.5
    state = torch.get_rng_state()
    assert model._costs(model._new_step(1))(8) > 0
    assert torch.equal(torch.get_rng_state(), state)
