"""The state of recurrent and convolutional layers: it follows trees, goes back, and serves later prompts."""

import random

import pytest
import torch
from tiny import VOCAB, make_tokenizer, noise
from variants import variant

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree


@pytest.fixture(params=["lfm2", "qwen3_5_text", "granitemoehybrid experts"])
def model(request):
    return variant(request.param, max_position_embeddings=1024)


def path_to(parents, index):
    return [] if index < 0 else [*path_to(parents, parents[index]), index]


def afresh(model, text):
    """Returns the logits after a text that is read in one piece."""
    runner = model.runtime.runner("native")
    return runner.run(Plan().add(runner.open(), Tree([Guess(text[-1])], [-1], []), text[:-1]))[0].logits[0]


@torch.no_grad()
def test_rows_follow_any_path_or_none_with_the_bits_of_a_plain_text(model):
    rng, runner = random.Random(0), model.runtime.runner("native")
    texts = {runner.open(): [] for _ in range(2)}
    for step in range(12):
        plan, parts = Plan(), []
        for row in texts:
            parents = [-1, *(rng.randrange(index) for index in range(1, rng.randint(1, 6)))]
            tree = Tree([Guess(rng.randrange(VOCAB)) for _ in parents], parents, [rng.randrange(len(parents))])
            before = noise(1, 270 if step == 4 else rng.choice([0, 0, 0, 3, 21]))[0].tolist()
            plan.add(row, tree, before)
            parts.append((texts[row], before, [guess.token for guess in tree.guesses], parents))
        if step % 3 == 1:
            runner.run(plan)  # No row changes until `keep`.
        paths = []
        for (text, before, tokens, parents), output in zip(parts, runner.run(plan), strict=True):
            for end, logits in enumerate(output.logits):
                assert torch.equal(logits, afresh(model, text + before + [tokens[at] for at in path_to(parents, end)]))
            paths.append(path := path_to(parents, rng.randrange(-1, len(parents))))
            text += before + [tokens[at] for at in path] if path else []
        runner.keep(paths)
    text = max(texts.values(), key=len)
    torch.testing.assert_close(afresh(model, text), model(torch.tensor([text])).logits[0, -1], atol=2e-4, rtol=0)


def test_the_4_bit_copy_guesses_from_the_models_own_state(model):
    guessed, prompt = TiDARForCausalLM.from_backbone(model.to_backbone(), drafter="self"), noise(1, 30)
    found = guessed.generate(
        prompt, max_new_tokens=40, drafting="tree", draft_slots=12, draft_lookup=False, return_dict_in_generate=True
    )
    assert torch.equal(found.sequences, model.backbone.generate(prompt, max_new_tokens=40))
    assert 5 < found.draft_stats.sources[0].count("draft") < 39


def test_a_server_reuses_a_prompt_where_the_next_one_departs_from_its_answer(model):
    service = Service(model, make_tokenizer(), max_rows=2, cache_bytes=1e9)
    service.rules.end_tokens = set()

    def write(prompt):
        service.submit([answer := Answer(service.rules, prompt, Sampling(30, 0.0), streams=False)])
        while not service.step():
            pass
        assert answer.tokens == model.backbone.generate(torch.tensor([prompt]), max_new_tokens=30)[0, -30:].tolist()
        return answer

    def other(token):
        return [(token + 1) % VOCAB] * 40

    first = write(start := noise(1, 60)[0].tolist())
    assert write(start + first.tokens + [5]).cached == 89
    assert write(start + first.tokens[:9] + other(first.tokens[9])).cached == 60
    assert write(second := start[:55] + other(start[55])).cached == 55
    assert write(second[:90] + other(second[90])).cached == 90
    assert write(start[:20] + other(start[20])).cached == 0
