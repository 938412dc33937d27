"""A table that was measured while memory was slow is corrected by the steps that show it."""

import dataclasses
import itertools

import pytest
import torch
from tiny import text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.costs import Costs

# Milliseconds of one model on one machine, just after loading and a minute later.
SLOTS, AT_FIRST, LATER = [1, 4, 6, 8, 12, 16], [38, 39, 41, 43, 53, 68], [26, 28, 31, 39, 53, 69]


def test_one_quick_step_tells_what_the_other_sizes_cost():
    costs = Costs(SLOTS, AT_FIRST, is_correctable=True)
    costs.note_step(4, 0, 0, 28)
    assert costs.seconds == pytest.approx(LATER, rel=0.08)


def test_the_noise_in_a_table_does_not_grow():
    costs = Costs([1, 4, 8, 16, 48], [71, 71, 78, 80, 210], is_correctable=True)
    costs.note_step(4, 0, 0, 50)
    assert costs(1) == pytest.approx(50, rel=0.02) and costs(8) / costs(1) < 1.15


@pytest.mark.parametrize(
    ("slots", "seconds", "is_correctable"), [(4, 36, True), (4, 90, True), (16, 40, True), (4, 28, False)]
)
def test_noise_and_steps_that_do_not_wait_for_memory_change_nothing(slots, seconds, is_correctable):
    costs = Costs(SLOTS, AT_FIRST, is_correctable=is_correctable)
    costs.note_step(slots, 0, 0, seconds)
    assert costs.seconds == AT_FIRST


def test_later_calls_have_the_corrected_table_and_the_same_text(guesser, monkeypatch):
    table = Costs(SLOTS, AT_FIRST, is_correctable=True)
    monkeypatch.setattr("modeling_tidar.generation.runtime.measure_costs", lambda *_: dataclasses.replace(table))
    monkeypatch.setattr("modeling_tidar.engine.engine.perf_counter", itertools.count(step=28).__next__)
    model, prompt = TiDARForCausalLM.from_backbone(guesser.backbone), text(1, 5)
    assert torch.equal(model.generate(prompt, max_new_tokens=30), guesser.backbone.generate(prompt, max_new_tokens=30))
    assert 24 < model.runtime.costs("native")(1) <= 28


@pytest.mark.usefixtures("measured_costs")
def test_only_a_runner_whose_bits_no_layout_changes_is_corrected(guesser):
    model = TiDARForCausalLM.from_backbone(guesser.backbone)
    assert model.runtime.costs("native").is_correctable and not model.runtime.costs("plain").is_correctable
