"""The benchmark's arithmetic, on engines that take a known time."""

import time

import pytest
import torch

from modeling_tidar.bench.divergence import compare
from modeling_tidar.bench.engines import Answers
from modeling_tidar.bench.lineup import Lineup
from modeling_tidar.bench.llama import fastest
from modeling_tidar.bench.measure import Batch, measure, summarize

BASELINES = {way: way for way in ("stock", "off", "llama.cpp")}


@pytest.fixture
def engine_at(monkeypatch):
    """Makes engines that repeat the prompt's one token, plus `error`. A forward takes `pace` times its value."""
    now = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def make(pace, per_step=1, error=0, prefill=0):
        def engine(prompts, count):
            token, forwards = prompts[0][0], 1 + (count - 1) // per_step
            first = now[0] + prefill + pace * token
            now[0] += prefill + pace * token * forwards
            return Answers([[token + error] * count], forwards, first)

        return engine

    return make


def test_a_ratio_covers_only_the_prompts_that_both_engines_answered(engine_at):
    engines = {"stock": engine_at(6, error=1), "off": engine_at(1), "tidar": engine_at(1, 3), "llama.cpp": engine_at(2)}
    batches = [Batch("x", [[1]]), Batch("y", [[9]], skipped_by=("stock",))]
    runs = measure(engines, batches, 4, repeats=2)
    ours, stock = (summarize(runs, name, BASELINES) for name in ("tidar", "stock"))
    assert (ours["tokens_per_second"], stock["tokens_per_second"]) == pytest.approx((2 / 5, 1 / 6))
    assert (ours["speedup"], *ours["speedup_by_repeat"]) == pytest.approx((12, 12, 12))
    assert (ours["over_off"], ours["over_llama_cpp"], ours["tokens_per_forward"]) == pytest.approx((2, 4, 2))
    assert (ours["categories"]["y"]["speedup"], ours["categories"]["y"]["over_llama_cpp"]) == (None, 4)
    assert (ours["equal_answers"], ours["equal_to_off"], ours["prompts"], stock["prompts"]) == (0, 1, 2, 1)


def test_a_steps_time_leaves_out_prefill(engine_at):
    engines = {"tidar": engine_at(2, per_step=3, prefill=50), "off": engine_at(1, prefill=50)}
    figures = summarize(measure(engines, [Batch("", [[1]])], 7, repeats=1), "tidar", BASELINES)
    assert (figures["over_off"], figures["decoding_over_off"]) == pytest.approx((57 / 56, 6 / 4))
    assert (figures["first_token_ms"], figures["step_ms"], figures["speedup"]) == (52_000, 2_000, None)


def test_engines_warm_up_and_then_take_turns_in_an_order_that_rotates():
    calls = []
    engines = {name: lambda prompts, _, name=name: calls.append(f"{name}{len(prompts[0])}") for name in "ab"}
    measure(engines, [Batch("", [[0, 0]]), Batch("", [[0]])], 4, repeats=1)
    assert calls == ["a1", "b1", "a2", "b2", "b1", "a1"]


@pytest.mark.parametrize(("length", "best"), [(20, "quick prefill"), (100, "quick decode")])
def test_llama_cpp_gets_the_setting_that_is_faster_for_a_whole_answer(engine_at, length, best):
    engines = {"quick prefill": engine_at(2), "quick decode": engine_at(1, prefill=50)}
    choices = [type(name, (), {"answer": engine}) for name, engine in engines.items()]
    assert fastest(choices, [1], length).__name__ == best


def test_each_precision_is_compared_with_off_and_llama_cpp_in_that_precision():
    files = {"F16": "a", "Q8_0": "b", "Q5_0": "c"}
    lineup = Lineup(None, "bfloat16", ["int8", "bfloat16", "int4"], {}, {}, [[1]], 1, 1, None, files)
    entries = lineup.entries(["stock", "tidar", "sampled", "llama.cpp"])
    found = {entry.name: [*map(lineup.baselines(entry).get, ("off", "llama.cpp"))] for entry in entries}
    assert found == {
        "stock": ["off:bfloat16", "llama.cpp:F16"],
        "tidar": ["off", "llama.cpp"],
        "tidar:bfloat16": ["off:bfloat16", "llama.cpp:F16"],
        "tidar:int4": ["off:int4", None],
        "sampled": ["off", "llama.cpp"],
        "llama.cpp:F16": [None, "llama.cpp:F16"],
        "llama.cpp": [None, "llama.cpp"],
        "llama.cpp:Q5_0": [None, "llama.cpp:Q5_0"],
    }


def test_the_divergence_is_weighted_by_the_reference():
    reference, other = torch.tensor([[0.9, 0.1], [0.9, 0.1]]).log(), torch.tensor([[0.4, 0.6], [0.9, 0.1]]).log() + 3
    assert compare(other, reference).flatten().tolist() == pytest.approx([0.550661, 0, 0, 1], abs=1e-6)
