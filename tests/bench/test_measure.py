"""The benchmark's arithmetic, on engines that take a known time."""

import os
import time

import pytest
import torch

from modeling_tidar.bench.divergence import compare
from modeling_tidar.bench.engines import Answers
from modeling_tidar.bench.loads import busy_process
from modeling_tidar.bench.measure import Batch, measure, summarize
from modeling_tidar.bench.memory import _in_fresh_process
from modeling_tidar.bench.plot import groups_of
from modeling_tidar.bench.report import as_text


@pytest.fixture
def engine_at(monkeypatch):
    """Makes engines that repeat the prompt's one token, and take `pace` times its value in seconds for each."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def make(pace, tells_first_token=True):
        def engine(prompts, count):
            first = now[0] + pace * prompts[0][0]
            now[0] += pace * prompts[0][0] * count
            return Answers([prompts[0] * count], first_token_at=first if tells_first_token else None)

        return engine

    return make


def test_a_ratio_covers_only_the_prompts_that_both_engines_answered(engine_at):
    engines = {"stock": engine_at(6), "tidar": engine_at(1), "llama.cpp": engine_at(2, tells_first_token=False)}
    batches = [Batch("x", [[1]]), Batch("y", [[9]], skipped_by=("stock",))]
    figures = summarize(measure(engines, batches, 4, repeats=2), {"tidar": "llama.cpp"})
    ours = figures["tidar"]
    assert (ours["tokens_per_second"], figures["stock"]["tokens_per_second"]) == pytest.approx((1 / 5, 1 / 6))
    assert (ours["speedup"], ours["over_llama_cpp"], *ours["speedup_by_repeat"]) == pytest.approx((6, 2, 6, 6))
    assert (ours["categories"]["y"]["speedup"], ours["categories"]["y"]["over_llama_cpp"]) == (None, 2)
    assert (ours["first_token_ms"], figures["llama.cpp"]["first_token_ms"]) == (5000, 10000)
    assert "Stock generate answered 1 of the 2 prompts" in as_text({"settings": {}, "engines": figures})


def test_the_divergence_is_weighted_by_the_reference():
    reference, other = torch.tensor([[0.9, 0.1], [0.9, 0.1]]).log(), torch.tensor([[0.4, 0.6], [0.9, 0.1]]).log() + 3
    assert compare(other, reference).flatten().tolist() == pytest.approx([0.550661, 0, 0, 1], abs=1e-6)


def test_the_plot_puts_each_precision_beside_its_llama_cpp():
    rows = [
        ("tidar", "bfloat16", "llama.cpp"),
        ("tidar:float32", "float32", "llama.cpp"),
        ("tidar:int8", "int8", None),
        ("off", "bfloat16", "llama.cpp"),
        ("stock", "bfloat16", "llama.cpp"),
        ("llama.cpp", "BF16", "llama.cpp"),
        ("llama.cpp:Q5_0", "Q5_0", "llama.cpp:Q5_0"),
    ]
    assert groups_of({name: {"precision": precision, "peer": peer} for name, precision, peer in rows}) == {
        "bfloat16": ["stock", "llama.cpp", "off", "tidar"],
        "float32": ["llama.cpp", "tidar:float32"],
        "int8": ["tidar:int8"],
        "Q5_0": ["llama.cpp:Q5_0"],
    }


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_the_busy_process_stays_on_one_core_until_it_is_ended():
    with busy_process() as process:
        time.sleep(0.1)
        assert (process.poll(), len(os.sched_getaffinity(process.pid))) == (None, 1)
    assert process.poll() is not None


def test_a_fresh_process_inherits_no_modules():
    assert _in_fresh_process(eval, "'modeling_tidar' in __import__('sys').modules") is False
