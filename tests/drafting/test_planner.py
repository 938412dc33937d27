"""What `auto` and `tree` put into a step."""

import copy
import dataclasses
import types

import pytest
import torch
from tiny import ROLLS_BACK, convert, forcing, noise, stock_model, text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.backbone.positions import Positions
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.lookup import LookupProposer
from modeling_tidar.drafting.options import Options
from modeling_tidar.drafting.plan import Limits
from modeling_tidar.drafting.planner import Candidates, Prices, RowState, plan_trees
from modeling_tidar.drafting.tree import Guess
from modeling_tidar.runners.plain import PlainRunner

FREE = Costs([1, 64], [1.0, 1.01], 0.0)
CPU_LIKE = Costs([1, 64], [1.0, 3.0], 0.2)
DEAR = Costs([1, 64], [1.0, 640.0], 0.0)


@pytest.fixture
def run(monkeypatch, without_native):
    """Generates under a given table of costs. Returns the statistics, and each step's (tokens, blocks)."""
    steps, call = [], PlainRunner.run

    def recording(runner, plan):
        steps.append((len(plan.rows[0].tokens) - plan.rows[0].root, len(plan.rows[0].anchors)))
        return call(runner, plan)

    monkeypatch.setattr(PlainRunner, "run", recording)

    def generate(model, costs, prompt, **options):
        steps.clear()
        model = copy.deepcopy(model)
        model.runtime.costs = lambda *_: costs
        return model.generate(prompt, max_new_tokens=150, return_dict_in_generate=True, **options).draft_stats, [*steps]

    return generate


def test_auto_takes_more_slots_the_cheaper_they_are(guesser, run):
    prompt = text(1, 6)
    results = [run(guesser, costs, prompt, do_sample=True) for costs in (FREE, CPU_LIKE, DEAR)]
    sizes = [sum(tokens + 4 * blocks for tokens, blocks in steps) / len(steps) for _, steps in results]
    assert sizes[0] > sizes[1] > sizes[2] == 1
    assert results[1][0].tokens_per_forward > 1.3


def test_auto_stops_paying_for_guesses_that_fail(run):
    model, ids = TiDARForCausalLM.from_backbone(stock_model(vocab_size=4000), block_size=4), torch.randperm(4000)[None]
    torch.nn.init.normal_(model.drafter.mask_embeddings.weight, std=0.05)  # It now counts as trained.
    stats, steps = run(model, CPU_LIKE, ids[:, :6], **forcing(ids))
    assert any(blocks for _, blocks in steps) and stats.tokens_per_forward < 1.02
    seconds = sum(CPU_LIKE(tokens + 4 * blocks) + CPU_LIKE.masks * (blocks > 0) for tokens, blocks in steps)
    assert seconds < 1.1 * stats.tokens


def test_auto_stops_looking_for_guesses_where_the_search_costs_more_than_they_give(guesser, run, monkeypatch):
    searches, offer, quick = [], LookupProposer.propose, Costs([1, 64], [1e-3, 2e-3])
    monkeypatch.setattr(LookupProposer, "propose", lambda *args: searches.append(args[1][0].depth == 0) or offer(*args))
    assert run(guesser, quick, text(1, 6))[0].tokens_per_forward > 2
    searches.clear()
    stats, _ = run(
        TiDARForCausalLM.from_backbone(stock_model(vocab_size=4000)), quick, noise(1, 6), do_sample=True, top_k=0
    )
    assert 0 < sum(searches) < stats.forwards / 3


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


def test_measuring_leaves_the_random_state_alone(measured_costs):
    model = convert("gpt2").train()
    model.backbone.transformer.drop.p = 0.5
    state = torch.get_rng_state()
    assert model.runtime.costs("plain")(8) > 0
    assert torch.equal(torch.get_rng_state(), state)


def planned(costs, chances, context=0, pads=False, written=None):
    """Returns how many guesses each row gets. Each row has a line of guesses with the given chances."""
    limits = Limits(4, 24, Positions(4096, 4096, "default"), pads)
    states = [RowState(Options.checked(4), depth=1, context=context) for _ in chances]
    if written:
        states = [dataclasses.replace(states[0], tokens=tokens, seconds=50.0) for tokens in written]
    rows = []
    for state, own in zip(states, chances, strict=True):
        line = [Guess(0)]
        for chance in own:
            line[-1].children[1] = guess = Guess(1, line[-1], chance)
            line.append(guess)
        rows.append(Candidates(state, line[0], line[1:]))
    return [len(tree.guesses) - 1 for tree in plan_trees(rows, Prices.of(states, limits, costs))[0]]


def test_slots_go_to_the_rows_that_will_use_them_unless_the_runner_pads():
    chances = [[0.9, 0.8, 0.7], [0.02, 0.01, 0.01]]
    assert planned(CPU_LIKE, chances) == [3, 0]
    assert planned(CPU_LIKE, chances, pads=True) == [3, 3]


def test_each_row_pays_for_growing_its_own_guesses():
    def blocks(costs, count):
        state = RowState(Options.checked(4), depth=4, block_hits=1.0)
        prices = Prices.of([state] * count, Limits(4, 24, Positions(4096, 4096, "default"), False), costs)
        trees, seconds = plan_trees([Candidates(state, Guess(0), []) for _ in range(count)], prices)
        return sum(len(tree.anchors) for tree in trees), seconds

    costs = dataclasses.replace(FREE, guessing=0.25)
    assert blocks(costs, 2) == (2, pytest.approx(1.5, rel=0.01))
    assert blocks(costs, 8) == (0, pytest.approx(1.0, rel=0.01))
    assert blocks(FREE, 8)[0] == 8


def test_slots_go_to_the_row_that_lags():
    assert planned(CPU_LIKE, [[0.5, 0.3, 0.2]] * 2, written=[50, 120]) == [3, 0]


def test_drafting_shrinks_under_load_and_after_a_long_text():
    line, costs = [0.6, 0.4, 0.2, 0.1], dataclasses.replace(CPU_LIKE, per_pair=2e-4)
    assert [planned(costs, [line] * rows)[0] for rows in (1, 10, 200)] == [4, 2, 0]
    assert planned(costs, [line], context=4000) == [1]


def test_a_table_that_ends_flat_does_not_make_large_steps_free():
    assert Costs([1, 6, 11], [1.0, 2.0, 2.0])(31) == 4.0


def test_beyond_the_first_grain_slots_of_one_grain_cost_the_same():
    costs = Costs([1, 4, 8, 16], [0.5, 1.0, 2.0, 4.0], grain=4)
    assert [costs(slots) for slots in (1, 4, 5, 9)] == [0.5, 1.0, 2.0, 3.0]


def test_measuring_finds_what_slots_and_a_long_text_cost(measured_costs, monkeypatch):
    model, clock, call = convert(), [0.0], PlainRunner.run

    def run_by_the_clock(runner, plan):
        (part,) = plan.rows
        slots, entries = part.slots(4), runner.length(part.row)
        clock[0] += 1 + 0.01 * slots + 0.3 * len(part.anchors) + entries * (1e-3 + 1e-4 * slots)
        return call(runner, plan)

    monkeypatch.setattr(PlainRunner, "run", run_by_the_clock)
    monkeypatch.setattr("modeling_tidar.runners.measure.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    costs = model.runtime.costs("plain")
    assert (costs(20), costs.masks, costs.per_cached, costs.per_pair) == pytest.approx((1.2, 0.3, 1e-3, 1e-4), rel=0.02)


@pytest.mark.skipif(not ROLLS_BACK, reason="needs a newer Transformers")
@pytest.mark.parametrize("block_size", [2, 3])
def test_measuring_copes_with_a_recurrent_model_whose_second_size_is_already_dear(
    measured_costs, monkeypatch, block_size
):
    stock, clock, call = stock_model("lfm2", layer_types=["conv", "full_attention"]), [0.0], PlainRunner.run
    model = TiDARForCausalLM.from_backbone(stock, block_size=block_size)

    def run_by_the_clock(runner, plan):
        clock[0] += plan.rows[0].slots(block_size)
        return call(runner, plan)

    monkeypatch.setattr(PlainRunner, "run", run_by_the_clock)
    monkeypatch.setattr("modeling_tidar.runners.measure.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    prompt = noise(1, 3)
    assert torch.equal(
        model.generate(prompt, max_new_tokens=4, runner="plain"), stock.generate(prompt, max_new_tokens=4)
    )
    assert model.runtime.costs("plain").slots == [1, 4]
