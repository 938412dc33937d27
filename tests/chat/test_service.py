"""The service without HTTP: the prefix cache, and long texts."""

import _thread
import dataclasses
import signal
import threading
import time

import pytest
import torch
from tiny import convert, make_tokenizer, stock_model, text

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.engine.prefix_cache.privacy import Privacy


def write(service, prompts, count=8, eos=1):
    """Returns the answers, once their tokens have proved to be the stock model's."""
    answers = [Answer(service.rules, prompt, Sampling(count, 0), streams=False) for prompt in prompts]
    service.submit(answers)
    ended = 0
    while ended < len(answers):
        ended += len(service.step())
    for answer in answers:
        ids = torch.tensor([answer.prompt])
        # When Phi drops its cache, Transformers 5.17 forgets the text before that too.
        options = {
            "eos_token_id": eos,
            "do_sample": False,
            "use_cache": service.model.config.text_config.model_type != "phi3",
        }
        stock = service.model.backbone.generate(ids, max_new_tokens=count, **options)
        assert answer.tokens == stock[0, ids.shape[1] :].tolist()
    return answers


def cached(service, *prompts):
    return [answer.cached for answer in write(service, prompts)]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_next_turn_and_a_shared_start_are_not_read_again(guessers, each_runner, family):
    service = Service(guessers(family), make_tokenizer(), max_rows=4, cache_bytes=1e9)
    assert service.runner_name == each_runner
    start = text(1, 70)[0].tolist()
    (first,) = write(service, [start])
    assert first.cached == 0
    # The last token is in the cache only if it was guessed.
    assert cached(service, start + first.tokens + [5, 6])[0] - 70 - len(first.tokens) in (-1, 0)
    assert cached(service, [*start[:37], 0, 3], start, start[:64], [0, 2]) == [37, 69, 63, 0]


def test_prompts_that_come_together_read_their_common_start_once(guesser, each_runner):
    start = text(1, 50)[0].tolist()
    prompts = [[*start, token, 4] for token in (5, 6, 7)]
    assert cached(Service(guesser, make_tokenizer(), max_rows=4, cache_bytes=1e9), *prompts) == [0, 50, 50]
    assert cached(Service(guesser, make_tokenizer(), max_rows=4, cache_bytes=0), *prompts) == [0, 0, 0]


def test_past_the_budget_the_prefix_that_was_used_longest_ago_goes(guesser, each_runner):
    one, two, three = ([token, *text(1, 100)[0].tolist()] for token in (2, 3, 4))
    write(service := Service(guesser, make_tokenizer(), max_rows=1, cache_bytes=1e9), [one])
    budget = 2.5 * service.prefixes.size
    service = Service(guesser, make_tokenizer(), max_rows=1, cache_bytes=budget)
    assert cached(service, one, two, one, three, one, two) == [0, 0, 100, 0, 100, 0]
    assert budget / 2 < service.prefixes.size <= budget


def test_by_default_a_conversation_stays_that_alone_is_past_the_budget(guesser):
    long, short = ([token, *text(1, length)[0].tolist()] for token, length in ((2, 100), (3, 20)))
    write(service := Service(guesser, make_tokenizer(), max_rows=1, cache_bytes=None), [long])
    service.prefixes.settings = dataclasses.replace(service.prefixes.settings, max_bytes=service.prefixes.size - 1)
    assert cached(service, short, long, short, long) == [0, 100, 20, 100]


@pytest.mark.parametrize("family", ["phi3", "llama"])  # Only Phi prefills again at the original length.
def test_texts_on_either_side_of_longropes_original_length_get_the_stock_tokens(family, each_runner):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "rope_theta": 100.0}
    rope |= {"original_max_position_embeddings": 48, "factor": 2.0}
    stock = stock_model(family, initializer_range=0.3, rope_parameters=rope, original_max_position_embeddings=48)
    model = TiDARForCausalLM.from_backbone(stock, block_size=4)
    service, long = Service(model, make_tokenizer(), max_rows=4, cache_bytes=1e9), text(1, 90)[0].tolist()
    service.rules.end_tokens = set()
    crossing, *others = write(service, [long[:44], long[:70], long[:20]], eos=None)
    assert [answer.cached for answer in others] == [0, 0]
    prompts = [long[:30], long, crossing.prompt + crossing.tokens + [5], long[:48], long[:49]]
    counts = [answer.cached for prompt in prompts for answer in write(service, [prompt], eos=None)]
    assert counts[1] >= 70 and counts[2] >= (51 if family == "phi3" else 44) and counts[4] == 48


def test_neither_many_choices_nor_a_long_answer_keeps_a_new_request_waiting(guesser, monkeypatch):
    monkeypatch.setattr("modeling_tidar.chat.service._TURN_TOKENS", 20)
    for rows, count in ((3, 5), (1, 1)):
        service = Service(guesser, make_tokenizer(), max_rows=rows, cache_bytes=1e9)
        service.rules.end_tokens = set()
        first, second = (
            [
                Answer(service.rules, [5, 6, at], Sampling(length, 1.0, seed=at), streams=False)
                for at in range(1, 1 + own)
            ]
            for length, own in ((120, count), (4, 1))
        )
        service.submit(first)
        service.step()
        service.submit(second)
        ended = []
        while len(ended) <= count:
            ended += [answer for answer, _ in service.step()]
        assert ended[0] is second[0]
        for answer in first:  # A pause changes no token.
            service.submit([alone := Answer(service.rules, answer.prompt, answer.sampling, streams=False)])
            while not service.step():
                pass
            assert alone.tokens == answer.tokens


@pytest.mark.parametrize("has_secret", [True, False])
def test_lookup_keeps_its_table_with_a_cached_prefix_and_shows_it_to_no_stranger(guesser, has_secret):
    service = Service(guesser, make_tokenizer(), max_rows=1, cache_bytes=1e9)
    service.rules.end_tokens, start = set(), list(range(1, 21)) * 2
    lookup = service._engine.guesser.proposers[0]

    def write(prompt):
        privacy = Privacy(has_secret=has_secret)
        service.submit(
            [answer := Answer(service.rules, prompt, Sampling(30, 2.0, seed=0), streams=False, privacy=privacy)]
        )
        while not service.step():
            pass
        return answer, service.prefixes.entries[-1].row.guesses[lookup.key].sequels

    first, _ = write(start)
    answer, table = write([*start, (first.tokens[0] + 1) % 24, 0])
    assert answer.cached == 40 and table[tuple(start[:8])][0] == 9
    assert (tuple(first.tokens[:8]) in table) == has_secret


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell has started in the background ignores the signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_reaches_an_idle_service_where_a_signal_ends_no_wait():
    """`interrupt_main` does what Ctrl-C does on Windows: it marks the signal, and wakes no thread."""
    service = Service(convert(), make_tokenizer(), max_rows=1, cache_bytes=0)
    rescue = threading.Timer(20, service.wake)
    rescue.start()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        service.step()
    rescue.cancel()
    assert time.monotonic() - began < 10
