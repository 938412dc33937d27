"""Reuse changes no bit in any native family, whatever is evicted, paused or restarted. And memory has a bound."""

import gc
import random
import time

import pytest
import torch
from restarts import Restarts, finish
from tiny import VOCAB, make_tokenizer, noise, stock_model
from variants import HYBRIDS, VARIANTS, variant

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.engine.prefix_cache.privacy import Privacy
from modeling_tidar.engine.scheduler import NoRoomError
from modeling_tidar.generation.prefixes.folder import PrefixFolder
from modeling_tidar.runners.native.library import cpp


def limit_pages(monkeypatch, model, pages):
    """Has the memory seem to hold so many pages, and to be free of those that other tests have left."""
    gc.collect()
    budget, live_bytes = pages * model.runtime.runner().new_cache().page_bytes, cpp.Cache.live_bytes
    others = live_bytes()
    monkeypatch.setattr(cpp.Cache, "live_bytes", lambda: live_bytes() - others)
    monkeypatch.setattr("modeling_tidar.runners.memory.cache_budget", lambda device, held: budget)
    return budget


@pytest.mark.parametrize("name", VARIANTS)
def test_a_fuzz_with_evictions_pauses_and_restarts_gives_the_bits_of_cold_runs(name, tmp_path, monkeypatch):
    rng, model = random.Random(name), variant(name)
    model.to(rng.choice([torch.float32, torch.bfloat16]))
    monkeypatch.setattr("modeling_tidar.chat.service._TURN_TOKENS", 3)
    page_bytes = model.runtime.runner().new_cache().page_bytes
    restarts = Restarts(model, tmp_path, max_rows=2, cache_bytes=rng.choice([1e9, 12 * page_bytes]))
    restarts.restart()
    longest = min(150, restarts.service.limits.positions.limit - 10)
    texts, reused = [noise(1, length)[0].tolist() for length in (35, 70)], 0

    def prompt():
        text = rng.choice(texts)
        start = text[: rng.choice([len(text), len(text), 64, rng.randrange(len(text))])]
        return [*start, *(rng.randrange(VOCAB) for _ in range(rng.choice([0, 1, 5, 40])))][:longest] or [1]

    for turn in range(8):
        if turn in (3, 6):
            restarts.folder.wait()
            restarts.max_bytes = rng.choice([1e9, restarts.size / 2])
            restarts.restart()
        if rng.random() < 0.3:
            restarts.service.prefixes.evict()
        prompts = [prompt() for _ in range(rng.randint(1, 3))] + texts[-2:-1]  # The last has been asked before.
        answers = restarts.write(prompts, count=rng.randint(1, 9))
        texts += [text for answer in answers for text in (answer.prompt, answer.prompt + answer.tokens)]
        reused += sum(answer.cached for answer in answers)
    restarts.folder.wait()
    assert restarts.service.runner_name == "native" and reused > 100


@pytest.mark.parametrize("name", sorted(HYBRIDS))
@pytest.mark.parametrize("has_secret", [True, False])
@pytest.mark.parametrize("restarting", [False, True])
def test_a_hybrid_keeps_its_state_where_prompts_part(name, has_secret, restarting, tmp_path):
    restarts, system = Restarts(variant(name, max_position_embeddings=1024), tmp_path), noise(1, 300)[0].tolist()
    privacy = Privacy() if has_secret else Privacy(has_secret=False, message_edges={300})
    restarts.restart()
    prompts = [[*system, token, *noise(1, 40)[0].tolist()] for token in range(4)]
    if restarting:
        counts = [restarts.answer(prompt, privacy).cached for prompt in prompts]
    else:
        counts = [restarts.write([prompt], privacy)[0].cached for prompt in prompts]
    # Where the messages are not known, the second prompt shows where the system prompt ends.
    assert counts == [0, 0 if has_secret else 300, 300, 300]


def test_prompts_that_come_together_share_a_hybrids_state(each_runner):
    model, system = variant("qwen3_5_text"), noise(1, 80)[0].tolist()
    service = Service(model, make_tokenizer(), max_rows=4, cache_bytes=1e9)
    service.rules.end_tokens = set()
    prompts = [[*system, token, *noise(1, 30)[0].tolist()] for token in range(3)]
    answers = finish(service, [Answer(service.rules, prompt, Sampling(4, 0), streams=False) for prompt in prompts])
    assert [answer.cached for answer in answers] == [0, 80, 80]
    for answer in answers:
        assert (
            answer.tokens == model.backbone.generate(torch.tensor([answer.prompt]), max_new_tokens=4)[0, -4:].tolist()
        )


ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "factor": 4.0}
    | {"original_max_position_embeddings": 32},
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_an_answer_past_the_original_length_stays_when_it_gives_up_its_row(rope, cache_bytes, each_runner, monkeypatch):
    monkeypatch.setattr("modeling_tidar.chat.service._TURN_TOKENS", 15)
    stock = stock_model(rope_parameters=ROPES[rope], max_position_embeddings=32, initializer_range=0.2)
    service = Service(TiDARForCausalLM.from_backbone(stock), make_tokenizer(), max_rows=1, cache_bytes=cache_bytes)
    service.rules.end_tokens = set()

    def answers():
        return [Answer(service.rules, prompt, Sampling(60, 0), streams=False) for prompt in prompts]

    prompts = [noise(1, length)[0].tolist() for length in (10, 40)]
    together, ended = answers(), []
    for answer in together:
        service.submit([answer])
    while not ended:
        ended = service.step()
    assert min(len(answer.tokens) for answer in together) > 30  # They have taken turns.
    while len(ended) < 2:
        ended += service.step()
    assert [answer.tokens for answer in together] == [finish(service, [answer])[0].tokens for answer in answers()]


@pytest.fixture
def service():
    model = TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=4000))
    model.generation_config.draft_slots = 8
    service = Service(model, make_tokenizer(), max_rows=8, cache_bytes=1e9)
    service.rules.end_tokens = set()
    return service


def answers_to(service, prompts, count=70):
    return [Answer(service.rules, prompt, Sampling(count, 0), streams=False) for prompt in prompts]


def test_requests_wait_for_memory_and_cached_rows_go_first(service, monkeypatch):
    budget, prompts = limit_pages(monkeypatch, service.model, 12), [noise(1, 250)[0].tolist() for _ in range(6)]
    answers, ended, running = answers_to(service, prompts), 0, set()
    service.submit(answers)
    while ended < len(answers):
        ended += len(service.step())
        running.add(service.running)
        assert cpp.Cache.live_bytes() <= budget
    assert max(running) == 2
    for answer in answers:
        stock = service.model.backbone.generate(torch.tensor([answer.prompt]), max_new_tokens=70)
        assert answer.tokens == stock[0, 250:].tolist()


def test_choices_that_share_a_prompt_fit_where_two_copies_would_not(service, monkeypatch):
    limit_pages(monkeypatch, service.model, 60)
    answers, running = answers_to(service, [noise(1, 2000)[0].tolist()] * 8, count=20), set()
    service.submit(answers)
    while not service.step():
        running.add(service.running)
    assert max(running) == 8


def test_a_text_with_no_room_alone_is_refused_at_once_and_costs_no_cached_row(service, monkeypatch):
    limit_pages(monkeypatch, service.model, 12)
    short, long = noise(1, 100)[0].tolist(), noise(1, 2000)[0].tolist()
    finish(service, answers_to(service, [short], 2))
    service.submit(answers_to(service, [long]))
    ((_, delta),) = service.step()
    assert isinstance(delta.error, NoRoomError) and "2,000 tokens" in str(delta.error)
    assert finish(service, answers_to(service, [short], 2))[0].cached == 99
    with pytest.raises(MemoryError, match="no room"):
        service.model.generate(torch.tensor([long]), max_new_tokens=1)


def test_an_answer_that_outgrows_the_memory_alone_ends_with_an_error(service, monkeypatch):
    limit_pages(monkeypatch, service.model, 12)
    (answer,) = answers_to(service, [noise(1, 600)[0].tolist()], count=300)
    service.submit([answer])
    (delta,) = [delta for _ in range(320) if service.running or not answer.tokens for _, delta in service.step()]
    assert isinstance(delta.error, NoRoomError) and answer.tokens and not service.running


def test_a_request_that_only_just_fits_beside_another_is_not_prefilled_over_and_over(service, monkeypatch):
    limit_pages(monkeypatch, service.model, 13)
    scheduler, preempted = service._engine.scheduler, []
    preempt = scheduler.preempt
    monkeypatch.setattr(scheduler, "preempt", lambda request: (preempted.append(request), preempt(request)))
    first, second = (answers_to(service, [noise(1, length)[0].tolist()], 40) for length in (10, 650))
    service.submit(first)
    service.step()
    service.submit(second)
    while len(second[0].tokens) < 40:
        assert not any(delta.error for _, delta in service.step())
    assert not preempted


def test_the_row_that_a_prompt_starts_from_makes_way_for_it_too(service, monkeypatch):
    limit_pages(monkeypatch, service.model, 12)
    prompts = [[*[1] * 100, token, *noise(1, 450)[0].tolist()] for token in range(2)]
    answers = [finish(service, answers_to(service, [prompt], 5))[0] for prompt in prompts]
    assert answers[1].cached == 100
    stock = service.model.backbone.generate(torch.tensor(prompts[1:]), max_new_tokens=5)
    assert answers[1].tokens == stock[0, -5:].tolist()


def test_a_request_waits_for_the_memory_of_rows_that_are_being_saved(service, tmp_path, monkeypatch):
    restarts, save = Restarts(service.model, tmp_path), PrefixFolder._save
    restarts.restart()
    limit_pages(monkeypatch, service.model, 12)
    monkeypatch.setattr(PrefixFolder, "_save", lambda *given: (time.sleep(0.3), save(*given)))
    for token in range(2):
        finish(restarts.service, answers_to(restarts.service, [[token, *noise(1, 550)[0].tolist()]], 2))
    restarts.folder.wait()
    assert len(restarts.files) == 2


def test_a_prompt_that_was_cancelled_before_its_first_chunk_lends_its_end_to_no_other_text(service):
    secret, privacy = noise(1, 200)[0].tolist(), Privacy(has_secret=False, message_edges={70})

    def answer(prompt):
        return Answer(service.rules, prompt, Sampling(1, 0), streams=False, privacy=privacy)

    finish(service, [answer(secret)])
    long, guess = answer([(secret[0] + 1) % VOCAB, *noise(1, 600)[0].tolist()]), answer(secret[:90])
    service.submit([long, guess])
    service.step()
    long.is_cancelled = guess.is_cancelled = True
    service.step()
    assert finish(service, [answer(secret[:90])])[0].cached == 70
