"""What `generate` and `generate_batch` reuse of earlier calls. The reference is the same call without the cache."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from tiny import VOCAB, convert, left_padded, noise, stock_model
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.engine.prefix_cache.cache import CacheSettings
from modeling_tidar.engine.prefix_cache.text import Text
from modeling_tidar.generation.prefixes.options import ReuseOptions
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.native.library import cpp
from modeling_tidar.runners.native.runner import NativeRunner

END = VOCAB - 1
OUTPUTS = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def words(length):
    """Returns random tokens, none of which is the end token or padding."""
    return (1 + noise(1, length)[0] % (END - 1)).tolist()


@pytest.fixture
def model():
    model = convert()
    model.generation_config.eos_token_id = END
    return model


def cached(model, prompt, **options):
    """Returns how many tokens a call has reused, once its logits have proved to be those of a cold one, to the bit."""
    found = model.generate(torch.tensor([prompt]), **OUTPUTS | options)
    twin = copy.copy(model)  # It has the same weights, and a runtime of its own.
    cold = twin.generate(torch.tensor([prompt]), **OUTPUTS | options | {"prefix_cache": False})
    assert found.draft_stats.runner == "native" and cold.draft_stats.cached_tokens == 0
    assert torch.equal(torch.stack(found.logits), torch.stack(cold.logits))
    return found.draft_stats.cached_tokens


def test_without_a_salt_only_a_whole_prompt_or_text_or_message_matches(model):
    message, rest = [*words(30), END], words(40)
    text = model.generate(torch.tensor([message + rest]), **OUTPUTS).sequences[0].tolist()
    assert cached(model, [*text, 1, 2]) == len(text) - 1
    assert cached(model, message + rest) == 70
    assert cached(model, [*message, *rest, (text[71] + 1) % END, 2]) == 71
    assert cached(model, [*message, *rest[:39], (rest[39] + 1) % END, 0]) == 31
    assert cached(model, [*message[:30], 0, 0]) == 0


def test_with_a_salt_any_start_matches_and_other_salts_share_nothing(model):
    document = words(100)
    assert cached(model, [*document, 1], cache_salt="a") == 0
    assert cached(model, [*document[:77], END, 2], cache_salt="a") == 77
    assert cached(model, [*document, 1], cache_salt="b") == cached(model, [*document, 1]) == 0


def test_a_batch_keeps_the_same_rule_and_prefills_equal_prompts_once(model):
    start = words(70)
    prompts, config = [[*start, 1], [*start, 2], [*start, 1]], GenerationConfig(max_new_tokens=3, eos_token_id=END)
    for options, expected in (({}, [0, 0, 70]), ({"cache_salt": "a"}, [0, 70, 70]), ({"prefix_cache": False}, [0] * 3)):
        results = model.generate_batch(prompts, config, **options).values()
        assert [result.draft_stats.cached_tokens for result in results] == expected
        for result in results:
            stock = model.backbone.generate(torch.tensor([result.prompt_ids]), config)
            assert result.generated_tokens == stock[0, 71:].tolist()


@pytest.mark.parametrize("processors", [[], [lambda ids, scores: scores]], ids=["apart", "together"])
def test_the_samples_of_a_prompt_share_its_prefill_and_its_pages(model, processors):
    prompt, pages = torch.tensor([words(150)]), []
    options = {"do_sample": True, "num_return_sequences": 8, "logits_processor": LogitsProcessorList(processors)}

    def sample(**more):
        torch.manual_seed(1)
        before, keep = cpp.Cache.live_bytes(), NativeRunner.keep
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(NativeRunner, "keep", lambda *given: (keep(*given), pages.append(cpp.Cache.live_bytes())))
            output = model.generate(prompt, **OUTPUTS, **options, **more)
        most = max(pages) - before
        pages.clear()
        return output, most

    (cold, cold_bytes), (warm, warm_bytes) = sample(prefix_cache=False), sample()
    assert torch.equal(warm.sequences, cold.sequences) and len(set(map(tuple, warm.sequences.tolist()))) > 1
    assert warm.draft_stats.cached_tokens == 7 * 149 and warm_bytes < 0.6 * cold_bytes


def test_each_row_of_a_padded_batch_finds_its_own_prefix(model):
    one, other = words(50), words(20)
    model.generate(**left_padded([torch.tensor(one), torch.tensor(other)]), **OUTPUTS, pad_token_id=0)
    inputs = left_padded([torch.tensor([*other, END, 1]), torch.tensor([*one, END])])
    for processors in ([], [lambda ids, scores: scores]):
        options = OUTPUTS | {
            "pad_token_id": 0,
            "eos_token_id": END,
            "logits_processor": LogitsProcessorList(processors),
        }
        found = model.generate(**inputs, **options)
        assert found.draft_stats.cached_tokens >= 70
        assert torch.equal(found.sequences, model.backbone.generate(**inputs, **options).sequences)


def edit_through_data(name):
    def edit(model):
        weight = model.backbone.get_parameter(name)
        weight.data.view(-1)[weight.numel() // 2 + 3] += 0.5

    return edit


def optimizer_step(model):
    ids = noise(1, 20)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.backbone.requires_grad_().parameters(), lr=0.1).step()


CHANGES = {
    "a key's weight": edit_through_data("model.layers.0.self_attn.k_proj.weight"),
    "an embedding": edit_through_data("model.embed_tokens.weight"),
    "a norm": edit_through_data("model.layers.1.input_layernorm.weight"),
    "an optimizer's step": optimizer_step,
    "a buffer": lambda model: model.backbone.model.rotary_emb.inv_freq.data.mul_(0.5),
    "the dtype": lambda model: model.to(torch.float16),
    "the precision": lambda model: model.optimize_for_generation("int8"),
}


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "mapped"])
@pytest.mark.parametrize("change", CHANGES)
def test_it_is_never_stale(change, kind, tmp_path, monkeypatch):
    model = convert().to(torch.float32 if kind == "float32" else torch.bfloat16).requires_grad_()
    if kind == "mapped":  # As a large model is, whose files vouch for its weights.
        monkeypatch.setattr("modeling_tidar.runners.native.identity._LARGE", 0)
        model.save_pretrained(tmp_path)
        model = TiDARForCausalLM.from_pretrained(tmp_path).requires_grad_()
    prompt = list(range(VOCAB)) * 2
    assert [cached(model, prompt), cached(model, prompt)] == [0, 47]
    CHANGES[change](model)
    assert [cached(model, prompt), cached(model, prompt)] == [0, 47]


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.input_layernorm.weight"])
def test_beside_quantized_copies_the_weights_that_are_read_in_place_count(name):
    model = TiDARForCausalLM.from_backbone(stock_model(tie_word_embeddings=True), weights="int8")
    prompt = torch.tensor([list(range(VOCAB)) * 2])
    counts = []
    for edit in (None, None, edit_through_data(name)):
        edit and edit(model)
        counts.append(model.generate(prompt, **OUTPUTS).draft_stats.cached_tokens)
    assert counts == [0, 47, 0]


def test_it_follows_an_adapters_scale_and_weights_and_switch():
    peft = pytest.importorskip("peft")
    model, prompt = convert(), words(40)
    config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    layer = model.backbone.model.layers[0].self_attn.k_proj
    assert [cached(model, prompt), cached(model, prompt)] == [0, 39]
    layer.scaling["default"] *= 2
    assert [cached(model, prompt), cached(model, prompt)] == [0, 39]
    layer.lora_B["default"].weight.data[3, 1] += 1
    assert cached(model, prompt) == 0
    with adapted.disable_adapter():
        assert cached(model, prompt) == 0
    assert cached(model, prompt) == 0


def test_embeddings_and_a_given_cache_never_match(model):
    prompt = torch.tensor([words(40)])
    embeds = model.get_input_embeddings()(prompt).detach()
    model.generate(prompt * 0, **OUTPUTS)
    for given in (embeds, embeds, embeds.flip(1)):
        found = model.generate(inputs_embeds=given, **OUTPUTS)
        assert found.draft_stats.cached_tokens == 0
        assert torch.equal(found.sequences, model.backbone.generate(inputs_embeds=given, **OUTPUTS).sequences)
    own = DynamicCache()
    with torch.no_grad():
        model.backbone(prompt[:, :10].flip(1), **{CACHE: own})
    assert model.generate(prompt, **OUTPUTS, **{CACHE: own}).draft_stats.cached_tokens == 0
    assert cached(model, prompt[0].tolist()) == cached(model, prompt[0, 10:].tolist()) == 0


def test_the_cache_that_a_call_returns_is_whole_after_a_hit(model):
    prompt = torch.tensor([words(90)])
    cold, warm = (model.generate(prompt, **OUTPUTS) for _ in range(2))
    assert warm.draft_stats.cached_tokens == 89
    assert torch.equal(cold[CACHE].layers[1].values, warm[CACHE].layers[1].values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_that_are_not_finite_after_a_prefix_do_not_reach_a_prompt_that_shares_it(dtype):
    model, start = TiDARForCausalLM.from_backbone(stock_model(tie_word_embeddings=False).to(dtype)), words(70)
    model.generation_config.eos_token_id = END
    model.generate(torch.tensor([start]), max_new_tokens=1)  # The probe needs finite weights.
    model.get_input_embeddings().weight.data[0] = torch.nan
    options = {"cache_salt": "a", "drafting": "off", "suppress_tokens": [0]}
    model.generate(torch.tensor([[*start, *[0] * 50]]), max_new_tokens=1, **options)
    found, cold = (
        model.generate(torch.tensor([[*start, 1]]), **OUTPUTS, **options, prefix_cache=is_on) for is_on in (True, False)
    )
    assert found.draft_stats.cached_tokens == 70
    assert torch.equal(torch.stack(found.logits), torch.stack(cold.logits))


def test_the_plain_runner_keeps_nothing(model):
    prompt = torch.tensor([words(40)])
    assert [model.generate(prompt, **OUTPUTS, runner="plain").draft_stats.cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("way", ["argument", "config", "the model's config"])
def test_turning_it_off_frees_it(model, way):
    gc.collect()
    prompt, before = torch.tensor([words(90)]), cpp.Cache.live_bytes()
    model.generate(prompt, max_new_tokens=2)
    assert cpp.Cache.live_bytes() > before
    if way == "argument":
        model.generate(prompt, max_new_tokens=2, prefix_cache=False)
    elif way == "config":
        model.generate(prompt, GenerationConfig(max_new_tokens=2, prefix_cache=False))
    else:
        model.generation_config.prefix_cache = False
        model.generate(prompt, max_new_tokens=2)
    assert cpp.Cache.live_bytes() == before


def test_it_keeps_no_model_alive():
    model = TiDARForCausalLM.from_backbone(stock_model())
    gc.collect()
    before = cpp.Cache.live_bytes()
    model.generate(noise(1, 40), max_new_tokens=9, drafting="tree", assistant_model=stock_model())
    weight = weakref.ref(model.backbone.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None and cpp.Cache.live_bytes() == before


def test_its_memory_has_a_bound_and_of_a_longer_text_it_keeps_the_start(monkeypatch):
    model = TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=2000))
    bound = 5 * model.runtime.runner().new_cache().page_bytes
    monkeypatch.setattr(ReuseOptions, "settings", CacheSettings(max_bytes=bound))
    gc.collect()
    before, long = cpp.Cache.live_bytes(), words(1000)
    for prompt in (*(words(100) for _ in range(6)), long):
        model.generate(torch.tensor([prompt]), max_new_tokens=2, draft_lookup=False)
        assert 0 < cpp.Cache.live_bytes() - before <= bound
    assert 256 <= model.generate(torch.tensor([long]), **OUTPUTS).draft_stats.cached_tokens <= 320


def test_threads_share_it(model):
    start, found = words(100), {}

    def ask(token):
        for _ in range(5):
            found[token] = model.generate(torch.tensor([[*start, token]]), **OUTPUTS, cache_salt="a")

    threads = [threading.Thread(target=ask, args=[token]) for token in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for token in range(4):
        stock = model.backbone.generate(torch.tensor([[*start, token]]), **OUTPUTS, eos_token_id=END)
        assert torch.equal(found[token].sequences, stock.sequences) and found[token].draft_stats.cached_tokens == 100


@pytest.mark.parametrize("option", [{"prefix_cache": "no"}, {"cache_salt": ""}, {"cache_salt": 7}])
def test_bad_values_are_refused(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        model.generate(noise(1, 5), max_new_tokens=1, **option)


def test_a_salt_in_the_models_config_is_not_saved(model, tmp_path):
    model.generation_config.cache_salt, model.generation_config.drafting = "a-secret-salt", "off"
    model.save_pretrained(tmp_path)
    assert not any(b"a-secret-salt" in file.read_bytes() for file in tmp_path.iterdir())
    assert TiDARForCausalLM.from_pretrained(tmp_path).generation_config.drafting == "off"
    assert model.generation_config.cache_salt == "a-secret-salt"


def test_in_a_large_batch_equal_prompts_find_each_other_without_comparing_all_pairs(model, monkeypatch):
    prompts, comparisons, common = torch.tensor([words(40) for _ in range(200)]).repeat(2, 1), [], Text.common
    monkeypatch.setattr(Text, "common", lambda *texts: comparisons.append(None) or common(*texts))
    found = model.generate(prompts, **OUTPUTS, runner="plain", pad_token_id=0)
    assert found.draft_stats.cached_tokens == 200 * 39 and len(comparisons) < 3 * 200 * 34
