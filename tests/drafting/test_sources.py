"""Each source saves forwards, and none changes the text or remembers another request."""

import copy

import torch
from tiny import text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.recycling import Recycling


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
    monkeypatch.setattr(Recycling, "offer", lambda self, level, *_: [{}] * len(level))
    assert sum(with_recycling) < 0.95 * sum(forwards(model, prompts, **options))


def test_without_lookup_only_the_masks_guess(guesser):
    output = guesser.generate(
        text(1, 4), max_new_tokens=24, draft_lookup=False, drafting="tree", return_dict_in_generate=True
    )
    assert set(output.draft_stats.sources[0]) == {"mask", "model"}


def test_a_head_with_a_reach_guesses_past_its_block_and_without_one(guessers, each_runner):
    model, prompts = copy.deepcopy(guessers("qwen3")), text(8, 4)
    options = {"drafting": "tree", "draft_lookup": False, "max_new_tokens": 24, "return_dict_in_generate": True}
    assert max(len(model.generate(own, **options).draft_stats.accepted_histogram) for own in prompts[:, None]) == 6
    assert sum(forwards(model, prompts, drafting="tree", draft_lookup=False, draft_slots=3)) < 0.7 * 8 * 24
    assert forwards(model, prompts[:1], drafting="off") == [24]
