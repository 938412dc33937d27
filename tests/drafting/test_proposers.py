"""Each source saves forwards, and none changes the text or remembers another request."""

import torch
from tiny import counter, fit, text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import Options
from modeling_tidar.drafting.planner import Candidates, Prices, RowState, plan_trees
from modeling_tidar.drafting.recycling import RecyclingProposer
from modeling_tidar.drafting.tree import Guess


def forwards(model, prompts, **options):
    counts = []
    for prompt in prompts[:, None]:
        output = model.generate(prompt, max_new_tokens=24, return_dict_in_generate=True, **options)
        assert torch.equal(output.sequences, model.backbone.generate(prompt, max_new_tokens=24))
        counts.append(output.draft_stats.forwards)
    return counts


def test_recycling_saves_forwards_without_a_drafter(guesser, each_runner, monkeypatch):
    model, prompts = TiDARForCausalLM.from_backbone(guesser.backbone), text(8, 4)
    options = {"drafting": "off", "draft_lookup": True}
    with_recycling = forwards(model, prompts, **options)
    assert forwards(model, prompts.flip(0), **options) == with_recycling[::-1]
    monkeypatch.setattr(RecyclingProposer, "propose", lambda self, drafts: [draft.nothing for draft in drafts])
    assert sum(with_recycling) < 0.95 * sum(forwards(model, prompts, **options))


def test_auto_spends_no_slots_on_a_drafter_until_it_is_trained(guesser):
    model = TiDARForCausalLM.from_backbone(guesser.backbone, block_size=4)

    def blocks():
        runner = model.runtime.runner("plain")
        state = RowState(Options.checked(4), depth=8, block_hits=1.3, block_guesses=4.0)
        prices = Prices.of([state], runner.limits, Costs([1, 64], [1.0, 1.1]))
        return len(plan_trees([Candidates(state, Guess(3), [])], prices)[0][0].anchors)

    assert blocks() == 0
    assert model.bfloat16().float().drafter.is_untrained
    fit(model, lambda: text(2, 8), 1)
    assert blocks() == 1


def test_without_lookup_only_the_masks_guess(guesser):
    output = guesser.generate(
        text(1, 4), max_new_tokens=24, draft_lookup=False, drafting="tree", return_dict_in_generate=True
    )
    assert set(output.draft_stats.sources[0]) == {"mask", "model"}


def test_a_head_with_a_reach_guesses_past_its_block_and_without_one(guessers, each_runner):
    model, prompts = guessers("qwen3"), text(8, 4)
    options = {"drafting": "tree", "draft_lookup": False, "max_new_tokens": 24, "return_dict_in_generate": True}
    assert len(counter(head_reach=2).generate(prompts[:1], **options).draft_stats.accepted_histogram) == 6
    assert sum(forwards(model, prompts, drafting="tree", draft_lookup=False, draft_slots=3)) < 0.7 * 8 * 24
    assert forwards(model, prompts[:1], drafting="off") == [24]
