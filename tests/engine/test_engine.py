"""Requests that join and leave at any step each get what they would get alone."""

import copy
import gc
import random
import weakref

import pytest
import torch
from tiny import text
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TopKLogitsWarper,
)

from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import LAYOUTS, Options
from modeling_tidar.engine.engine import Engine
from modeling_tidar.engine.request import Request
from modeling_tidar.engine.row import Prompt
from modeling_tidar.engine.sampler import Sampler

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
    return Engine(model._runners.new(model._parts, model.generation_config.runner), COSTS, **settings)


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
    return sum(
        own.untyped_storage().nbytes() for own in gc.get_objects() if type(own) is torch.Tensor and not own.is_mkldnn
    )


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_join_and_abort_at_random_get_their_own_tokens_and_leave_nothing(model, seed):
    rng = random.Random(seed)
    engine = new_engine(model, chunk=rng.choice([None, 16]), prompt_slots=rng.choice([None, 40]))
    before = tensor_bytes()
    expected = dict(random_request(model, rng) for _ in range(20))
    waiting, aborted, most = list(expected), set(), 0
    while waiting or engine.requests:
        while waiting and rng.random() < 0.4:
            engine.add(waiting.pop())
        if engine.requests and rng.random() < 0.06:
            aborted.add(request := rng.choice(engine.requests))
            engine.abort(request)
        most = max(most, len(engine.step()))
    for request, tokens in expected.items():
        found = request.sampler.ids[0].tolist()
        assert request.error is None
        assert found == (tokens[: len(found)] if request in aborted else tokens)
        assert (len(found) < len(tokens)) == (request in aborted)
    assert aborted and most > 2
    assert {source for request in expected for source in request.stats.sources[0]} == {"model", "mask", "lookup"}

    alive = [weakref.ref(request) for request in expected]
    del expected, aborted, request
    assert tensor_bytes() <= before
    assert not any(reference() for reference in alive)


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_others(model):
    engine, long = new_engine(model, chunk=20), text(1, 100)
    writing, reading = new_request(text(1, 3), 50, drafting="off"), new_request(long, 1)
    engine.add(writing)
    engine.step()
    engine.add(reading)
    assert [engine.step() for _ in range(10)] == [[writing], [reading]] * 5
    assert torch.equal(reading.sampler.ids, model.backbone.generate(long, max_new_tokens=1))
    assert (reading.rows, reading.stats.forwards) == ([], 5)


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
    while engine.step():
        pass
    assert (str(failing.error), failing.rows, other.error) == ("a processor's fault", [], None)
    assert torch.equal(other.sampler.ids, model.backbone.generate(prompt, max_new_tokens=20))


def test_the_cache_shrinks_when_most_requests_have_left(model):
    engine = new_engine(model)
    if engine.runner.name == "native":
        pytest.skip("each of its rows has a cache of its own")
    for new_tokens in [3] * 15 + [60]:
        engine.add(new_request(text(1, 4), new_tokens))
    sizes = []
    while engine.step():
        sizes.append(sum(store.numel() for store in engine.runner.cache.stores))
    assert sizes[-1] == 0 < sizes[-2] < sizes[0] / 4
