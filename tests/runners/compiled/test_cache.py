"""The paged KV cache: its size, its budget, and what the engine does when it is full."""

import copy

import numpy as np
import pytest
import torch
from recorded import recorded_graphs
from tiny import text
from transformers import GenerationConfig

from modeling_tidar.engine.scheduler import Scheduler
from modeling_tidar.runners.compiled import cache as cache_module
from modeling_tidar.runners.compiled.cache import PagedCache, free_memory
from modeling_tidar.runners.compiled.runner import CompiledRunner
from modeling_tidar.runners.interface import Growth

pytestmark = pytest.mark.usefixtures("without_native")
GB = 10**9


def held(cache):
    return sum(buffer.nbytes for buffer in cache.buffers)


def qwen3_8b(monkeypatch, memory):
    """Returns an empty cache of that model, on a device with so many bytes beside the weights."""
    cache = PagedCache([torch.empty(8, 0, 128, dtype=torch.bfloat16, device="meta")] * 36)
    monkeypatch.setattr(cache_module, "free_memory", lambda _: memory - held(cache))
    return cache


def test_one_long_row_among_short_ones_takes_about_what_they_need(monkeypatch):
    cache, lengths = qwen3_8b(monkeypatch, 60 * GB), [8200] + [80] * 16
    for length in lengths:
        cache.open(cache.free_pages(length))
    assert 1.39 * GB < sum(lengths) * 36 * 2 * 8 * 128 * 2 <= held(cache) < 2 * GB


def test_it_grows_up_to_three_quarters_of_the_free_memory_and_no_further(monkeypatch):
    cache, tokens = qwen3_8b(monkeypatch, 60 * GB), 0
    while cache.has_room(tokens := tokens + 5000):
        cache.open(cache.free_pages(5000))
    assert 44 * GB < held(cache) < 45.2 * GB and cache.generation < 12


def test_memory_that_others_take_meanwhile_is_not_promised(monkeypatch):
    cache = qwen3_8b(monkeypatch, 60 * GB)
    assert cache.has_room(100)
    monkeypatch.setattr(cache_module, "free_memory", lambda _: GB)
    assert cache.has_room(5000) and not cache.has_room(5200)


def test_a_shared_prefix_is_free_again_when_its_last_row_closes():
    cache, kv = PagedCache([torch.empty(2, 0, 4)]), list(torch.randn(2, 2, 7, 4))
    first = cache.open(cache.write(kv))
    twin = cache.open(pages := cache.pages[first][:5])
    cache.close(first)
    cache.open(cache.write(list(torch.randn(2, 2, 3000, 4))))
    torch.testing.assert_close(cache.read(twin), [part[:, :5] for part in kv], atol=0, rtol=0)
    cache.close(twin)
    assert np.array_equal(cache.free_pages(5), pages)


def test_a_gpus_free_memory_includes_what_its_allocator_has_cached(monkeypatch):
    for name, value in (("mem_get_info", (5, 80)), ("memory_reserved", 30), ("memory_allocated", 20)):
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert free_memory(torch.device("cuda", 0)) == 15 and free_memory(torch.device("cpu")) > 10**6


@pytest.fixture
def small(guessers, monkeypatch):
    """A model whose cache has a budget of 150 tokens."""
    with recorded_graphs():
        model = copy.deepcopy(guessers("qwen3")).optimize_for_generation()
        monkeypatch.setattr(PagedCache, "_budget", lambda _: 150)
        yield model


def test_requests_wait_or_are_preempted_and_still_get_the_stock_tokens(small, monkeypatch):
    preempted, used, preempt, run = [], [], Scheduler.preempt, CompiledRunner.run

    def noting(runner, plan):
        used.append(sum(map(len, runner.cache.pages.values())) + sum(part.slots(4) for part in plan.rows))
        return run(runner, plan)

    monkeypatch.setattr(Scheduler, "preempt", lambda *arguments: preempted.append(1) or preempt(*arguments))
    monkeypatch.setattr(CompiledRunner, "run", noting)
    prompts, options = text(6, 20), {"max_new_tokens": 50, "repetition_penalty": 1.2}
    found = small.generate(prompts, runner="compiled", drafting="tree", draft_slots=16, **options)
    assert torch.equal(found, small.backbone.generate(prompts, **options))
    assert preempted and 100 < max(used) <= 150


def test_a_request_without_room_fails_alone(small):
    prompts, config = [text(1, length)[0].tolist() for length in (140, 5)], GenerationConfig(max_new_tokens=9)
    with pytest.warns(UserWarning, match="no room for the KV cache"):
        long, short = small.generate_batch(prompts, config, drafting="tree", draft_slots=16).values()
    expected = small.backbone.generate(torch.tensor(prompts[1:]), config)
    assert long.error and short.generated_tokens == expected[0, 5:].tolist()


def test_parked_rows_count_against_the_budget(small):
    runner = small.runtime.runner("compiled")
    row = runner.open([torch.zeros(1, 100, 32)] * 4)
    assert runner.has_room([Growth(100, 100), Growth(0, 50)])
    parked = runner.park(row)
    runner.close(row)
    assert runner.has_room([Growth(0, 50)]) and not runner.has_room([Growth(0, 51)])
    assert runner.has_room([Growth(100, 125)] * 2)  # They share the parked row's pages.
    del parked
    assert runner.has_room([Growth(0, 150)])
