"""The compiled runner with CUDA graphs, against the stock model: on a GPU, and on a CPU with a stand-in for graphs."""

import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from recorded import recorded_graphs
from tiny import DEVICES, FAMILIES, fit, left_padded, text
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList

pytestmark = [pytest.mark.usefixtures("without_native"), pytest.mark.filterwarnings("error:.*CUDA graph")]
SAMPLINGS = [
    {"do_sample": False},
    {"do_sample": True, "top_k": 0},
    {"do_sample": True, "top_k": 0, "temperature": 3.0, "min_p": 0.2},
    {"do_sample": True, "top_k": 3, "temperature": 2.5},
    {"do_sample": True, "top_k": 0, "temperature": 2.0, "top_p": 0.8},
    {"do_sample": True, "top_k": 6, "temperature": 4.0, "top_p": 0.7, "min_p": 0.1},
    {"do_sample": False, "repetition_penalty": 1.5},
    {"do_sample": True, "repetition_penalty": 1.3, "top_k": 5, "temperature": 0.7, "top_p": 0.8},
    {"do_sample": True, "no_repeat_ngram_size": 6},
]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    with recorded_graphs() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def optimized(model, device):
    model = copy.deepcopy(model).to(device).optimize_for_generation()
    assert model.runtime.runner("compiled").limits.picks_on
    return model


@pytest.fixture(scope="module")
def models(guessers, device):
    return functools.cache(lambda family: optimized(guessers(family), device))


@pytest.fixture
def model(models):
    return models("qwen3")


def as_stock(model, prompt, seed=1, **options):
    """Returns the statistics, having checked the tokens and where the random stream is left."""
    ours = {name: options.pop(name) for name in list(options) if name.startswith("draft")}
    options, prompt = {"max_new_tokens": 40} | options, prompt.to(model.device)
    torch.manual_seed(seed)
    output = model.generate(prompt, return_dict_in_generate=True, runner="compiled", **options, **ours)
    after = torch.rand(3, device=model.device)
    torch.manual_seed(seed)
    assert torch.equal(output.sequences, model.backbone.generate(prompt, **options))
    assert torch.equal(after, torch.rand(3, device=model.device))
    return output.draft_stats


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("drafting", ["off", "quadratic", "tree"])
def test_equal_seeds_give_stock_tokens(model, sampling, drafting):
    for seed, length in enumerate((1, 9, 70)):
        as_stock(model, text(1, length), seed, drafting=drafting, eos_token_id=17 if seed else None, **sampling)


@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
@pytest.mark.parametrize("drafting", ["linear", "quadratic", "tree"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_guesses_are_as_good_as_the_plain_runners(models, device, family, drafting, sampling):
    model = models(family)
    options = {"drafting": drafting, "draft_lookup": False, "max_new_tokens": 60} | sampling
    ours = plain = 0
    for seed in range(3):
        ours += as_stock(model, prompt := text(1, 9), seed, **options).forwards
        torch.manual_seed(seed)
        output = model.generate(prompt.to(device), runner="plain", return_dict_in_generate=True, **options)
        plain += output.draft_stats.forwards
    assert ours <= 1.08 * plain < 180


def test_auto_and_trees_of_256_slots_give_stock_tokens(model):
    as_stock(model, text(1, 9), drafting="auto")
    as_stock(model, text(1, 9), drafting="tree", draft_slots=256, do_sample=True, temperature=3.0)


def test_a_long_prompt_and_a_growing_cache_give_stock_tokens(model, monkeypatch):
    monkeypatch.setattr(model.backbone.config, "max_position_embeddings", 2048)
    for sampling in SAMPLINGS[:2]:
        as_stock(model, text(1, 1000), drafting="tree", max_new_tokens=50, **sampling)


def test_a_batch_gives_each_row_its_own_tokens_whatever_the_others_do(model):
    prompts = [text(1, 2 + index % 11)[0].tolist() for index in range(21)]
    config = GenerationConfig(max_new_tokens=20, eos_token_id=17, do_sample=True, temperature=1.5, top_k=5)

    def answers(most, **options):
        batching = ContinuousBatchingConfig(seed=3, max_requests_per_batch=most)
        return [
            result.generated_tokens for result in model.generate_batch(prompts, config, batching, **options).values()
        ]

    assert answers(18, runner="compiled", drafting="tree", draft_slots=16) == answers(1, runner="plain", drafting="off")
    batch = {name: ids.to(model.device) for name, ids in left_padded(list(map(torch.tensor, prompts[:5]))).items()}
    options = {"max_new_tokens": 20, "eos_token_id": 17, "pad_token_id": 0, "repetition_penalty": 1.4}
    found = model.generate(**batch, runner="compiled", drafting="tree", **options)
    assert torch.equal(found, model.backbone.generate(**batch, **options))


@pytest.mark.parametrize("sampling", SAMPLINGS[6:8])
def test_a_repetition_penalty_stays_on_the_device_and_skips_padding(model, sampling, monkeypatch):
    monkeypatch.setattr("modeling_tidar.engine.sampler.Sampler.pick", lambda *_: pytest.fail("The host has picked."))
    prompt = torch.cat([torch.tensor([[8, 9, 10, 11]]), torch.tensor([[1, 2, 3]])], 1)
    mask = (torch.arange(7, device=model.device) >= 4).long()[None]
    assert as_stock(model, prompt, drafting="tree", attention_mask=mask, **sampling).tokens_per_forward > 1.2


def test_embeddings_as_a_prompt_give_stock_tokens(model):
    inputs = {"inputs_embeds": model.get_input_embeddings()(text(1, 9).to(model.device)), "max_new_tokens": 12}
    found = model.generate(**inputs, runner="compiled", drafting="tree", repetition_penalty=1.5)
    assert torch.equal(found, model.backbone.generate(**inputs, repetition_penalty=1.5))


def test_numbers_that_a_streamer_or_a_processor_draws_are_not_used_again(model):
    def processor(ids, scores):
        return scores + torch.rand_like(scores)

    as_stock(model, text(1, 9), drafting="tree", do_sample=True, logits_processor=LogitsProcessorList([processor]))

    class Drawing:
        def put(self, value):
            torch.rand(1, device=model.device)

        def end(self):
            pass

    as_stock(model, text(1, 9), drafting="off", do_sample=True, temperature=3.0, streamer=Drawing())


def test_threads_and_inference_mode_share_a_model(model):
    prompts = [text(1, length).to(model.device) for length in (3, 11, 20, 7)]
    options = {"max_new_tokens": 30, "drafting": "tree", "runner": "compiled"}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(lambda prompt: model.generate(prompt, **options)), prompts))
    for prompt, ids in zip(prompts, found, strict=True):
        assert torch.equal(ids, model.backbone.generate(prompt, max_new_tokens=30))
        assert torch.equal(ids, model.generate(prompt, **options))


def test_weights_that_change_or_move_are_followed(model):
    saved = copy.deepcopy(model.state_dict())
    fit(model, lambda: text(4, 20).flip(1).to(model.device), 5, 0.02)
    as_stock(model, text(1, 9), drafting="tree")
    for weight in model.parameters():
        weight.data = -weight.data
    as_stock(model, text(1, 9), drafting="tree")
    model.load_state_dict(saved)


def test_a_drafter_that_gives_nan_changes_no_token(models):
    model = models("qwen2")
    saved = (up := model.drafter.updates()[0].up.data).clone()
    up.fill_(torch.nan)
    for sampling in SAMPLINGS[:2]:
        with pytest.warns(UserWarning, match="not finite"):
            as_stock(model, text(1, 9), drafting="tree", **sampling)
    up.copy_(saved)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("llama", "qwen2", "qwen3", "mixtral")])
def test_every_dense_family_can_be_captured(guessers, family):
    with recorded_graphs():
        as_stock(optimized(guessers(family), "cpu"), text(1, 9), drafting="tree")
