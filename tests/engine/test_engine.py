"""Requests that join and leave at any step each get what they would get alone."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch
from tiny import stock_model, text
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TopKLogitsWarper,
)

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import LAYOUTS, Options
from modeling_tidar.engine.engine import Engine
from modeling_tidar.engine.request import Request
from modeling_tidar.engine.row import Prompt
from modeling_tidar.engine.sampler import Sampler
from modeling_tidar.engine.scheduler import Policy

COSTS = Costs([1, 64], [1.0, 2.0], 0.1, 1e-4, 1e-5)
# Arguments of stock `generate`, and the processors that they stand for.
SETTINGS = [
    ({}, []),
    ({"repetition_penalty": 1.4}, [RepetitionPenaltyLogitsProcessor(1.4)]),
    ({"no_repeat_ngram_size": 3}, [NoRepeatNGramLogitsProcessor(3)]),
    ({"do_sample": True, "top_k": 6}, [TopKLogitsWarper(6)]),
]


@pytest.fixture(scope="module", params=["plain", "native", "compiled"])
def model(guessers, request):
    with torch.compiler.set_stance("force_eager"):
        model = copy.deepcopy(guessers()).optimize_for_generation()
        model.generation_config.runner = request.param
        yield model


def new_engine(model, **settings):
    return Engine(model.runtime.runner(model.generation_config.runner), COSTS, Policy(**settings))


def new_request(prompt, new_tokens, processors=(), end=None, seed=None, drafting="tree"):
    criteria = [MaxLengthCriteria(prompt.shape[1] + new_tokens), *([EosTokenCriteria(end)] if end else [])]
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    sampler = Sampler(
        prompt, LogitsProcessorList(processors), StoppingCriteriaList(criteria), seed is not None, generator
    )
    return Request([Prompt(prompt[0].tolist(), prompt[0].tolist())], sampler, Options.checked(4, drafting))


def random_request(model, rng):
    """Returns a request, and the tokens that stock `generate` gives for it."""
    prompt, new_tokens = text(1, rng.choice([1, 2, 7, 30, 90])), rng.randint(1, 30)
    (settings, processors), end, seed = rng.choice(SETTINGS), rng.choice([None, 17]), rng.randrange(1000)
    torch.manual_seed(seed)
    expected = model.backbone.generate(prompt, max_new_tokens=new_tokens, eos_token_id=end, **settings)[0].tolist()
    seed = seed if "do_sample" in settings else None
    return new_request(prompt, new_tokens, processors, end, seed, rng.choice(LAYOUTS)), expected


def tensor_bytes():
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) is torch.Tensor and found.layout == torch.strided]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_join_and_abort_at_random_get_their_own_tokens_and_leave_nothing(model, seed):
    rng = random.Random(seed)
    engine = new_engine(model, max_rows=rng.choice([None, 5]), max_prefill=rng.choice([None, 16, 40]))
    before = tensor_bytes()
    expected = dict(random_request(model, rng) for _ in range(20))
    waiting, aborted, most = list(expected), set(), 0
    busy_steps = itertools.count()
    while waiting or engine.waiting or engine.running:
        while waiting and rng.random() < 0.4:
            engine.add(waiting.pop())
        if engine.running and next(busy_steps) % 16 == 5:
            aborted.add(request := rng.choice([*engine.running, *engine.waiting]))
            engine.abort(request)
        most = max(most, len(engine.step()))
    for request, tokens in expected.items():
        assert request.is_done
        found = request.sampler.ids[0].tolist()
        assert request.error is None
        assert found == (tokens[: len(found)] if request in aborted else tokens)
        assert (len(found) < len(tokens)) == (request in aborted)
    assert aborted and 2 < most <= (engine.scheduler.policy.max_rows or most)
    assert {source for request in expected for source in request.stats.sources[0]} >= {"model", "mask"}

    alive = [weakref.ref(request) for request in expected]
    del expected, aborted, request
    if engine.runner.name == "compiled":  # Its pages outlive its rows.
        assert not engine.runner.cache.pages
        engine.runner.cache.clear(frees=True)
    assert tensor_bytes() <= before
    assert not any(reference() for reference in alive)


def finish(engine):
    while engine.step():
        pass


def test_a_long_prompt_is_prefilled_in_chunks_within_the_steps_of_others(model):
    engine, short, long = new_engine(model, max_prefill=20), text(1, 3), text(1, 100)
    decoding, prefilling = new_request(short, 50), new_request(long, 1)
    engine.add(decoding)
    engine.step()
    engine.add(prefilling)
    assert [engine.step() for _ in range(5)] == [[decoding, prefilling]] * 5
    assert torch.equal(prefilling.sampler.ids, model.backbone.generate(long, max_new_tokens=1))
    assert (prefilling.is_done, prefilling.stats.forwards) == (True, 5)
    finish(engine)
    assert torch.equal(decoding.sampler.ids, model.backbone.generate(short, max_new_tokens=50))


def test_requests_wait_or_are_preempted_while_the_kv_cache_is_full_and_keep_their_text(model):
    engine, rng, used, opened = new_engine(model), random.Random(0), [], []
    runner, run, open_row = engine.runner, engine.runner.run, engine.runner.open
    runner.has_room = lambda rows: sum(row.length for row in rows) <= 150
    runner.open = lambda kv: opened.append(open_row(kv)) or opened[-1]
    runner.run = lambda plan: used.append(sum(runner.length(p.row) + p.slots(4) for p in plan.rows)) or run(plan)
    prompts, seeds = [text(1, length) for length in (5, 9, 2, 30)], [rng.randrange(1000) for _ in range(4)]
    requests = [new_request(prompt, 50, seed=seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    too_long = new_request(text(1, 140), 5)
    for request in (*requests, too_long):
        engine.add(request)
    finish(engine)
    assert max(used) <= 150 and len(opened) > len(requests)
    assert isinstance(too_long.error, MemoryError) and too_long.is_done
    for request, prompt, seed in zip(requests, prompts, seeds, strict=True):
        torch.manual_seed(seed)
        expected = model.backbone.generate(prompt, max_new_tokens=50, do_sample=True, top_k=0)
        assert torch.equal(request.sampler.ids, expected)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [5.0] * 16}
SCALED = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32},
}


@pytest.mark.parametrize("runner", ["plain", "native"])
@pytest.mark.parametrize("family", SCALED)
def test_texts_on_both_sides_of_the_original_length_get_their_own_rotary_frequencies(family, runner):
    stock = stock_model(family, initializer_range=0.15, **SCALED[family])
    model = TiDARForCausalLM.from_backbone(stock, block_size=4)
    engine = Engine(model.runtime.runner(runner), COSTS, Policy(max_prefill=16))
    prompts = [text(1, length) for length in (4, 25, 32, 33, 70, 45)]
    requests = [new_request(prompt, 14) for prompt in prompts]
    for request in requests:
        engine.add(request)
    finish(engine)
    for request, prompt in zip(requests, prompts, strict=True):
        # Dynamic RoPE's frequencies outlast a call, and Phi's way past the original length is that of no cache.
        expected = copy.deepcopy(stock).generate(prompt, max_new_tokens=14, use_cache=family != "phi3")
        assert torch.equal(request.sampler.ids, expected)


def test_a_request_that_fails_takes_no_other_with_it(model):
    def fail(ids, scores):
        if ids.shape[1] > 9:
            raise RuntimeError("a processor's fault")
        return scores

    engine, prompt = new_engine(model), text(1, 5)
    failing, other = new_request(text(1, 5), 20, [fail]), new_request(prompt, 20)
    for request in (failing, other):
        engine.add(request)
    for bad, message in ((torch.tensor([[3, 99]]), "vocabulary of 24"), (text(1, 161), "161 tokens")):
        with pytest.raises(ValueError, match=message):
            engine.add(new_request(bad, 1))
    finish(engine)
    assert (str(failing.error), failing.rows, other.error) == ("a processor's fault", [], None)
    assert torch.equal(other.sampler.ids, model.backbone.generate(prompt, max_new_tokens=20))


def test_the_cache_shrinks_when_most_requests_have_left(model):
    engine = new_engine(model)
    if engine.runner.name != "plain":
        pytest.skip("only the plain runner pads its rows to one length")
    for new_tokens in [3] * 15 + [60]:
        engine.add(new_request(text(1, 4), new_tokens))
    sizes = []
    while engine.step():
        sizes.append(sum(buffer.numel() for buffer in engine.runner.cache.buffers))
    assert sizes[-1] == 0 < sizes[-2] < sizes[0] / 4
