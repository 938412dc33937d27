"""Generating from texts with images, against the stock vision-language model."""

import copy
from unittest import mock

import pytest
import torch
from pictured import FIVE, KINDS, PLACEHOLDER, idefics3_processor, inputs_for, picture, vision_model
from tiny import convert, forcing, noise, trainer
from torch.testing import assert_close
from transformers import DynamicCache, pipeline

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.generation.images import image_prompt, why_no_images
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.native.preparation import NativeRunners
from modeling_tidar.vision.tower import Tower

AS_DICT = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 8}


def pair(kind="idefics3", **text_settings):
    whole = vision_model(kind, **text_settings)
    return whole, TiDARForCausalLM.from_backbone(whole, block_size=4)


def assert_as_stock(model, whole, inputs, stock_options=None, **options):
    """Compares the logits on a given continuation, and returns the statistics."""
    ids = inputs["input_ids"].repeat_interleave(options.get("num_return_sequences", 1), 0)
    common = AS_DICT | forcing(torch.cat([ids, noise(len(ids), 8) % 20 + 1], 1)) | (stock_options or {})
    found = model.generate(**inputs, **common | options)
    options = {name: value for name, value in options.items() if name not in ("drafting", "runner")}
    expected = whole.generate(**inputs, **common | options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=5e-4, rtol=5e-4)
    return found.draft_stats


@pytest.fixture
def tower_runs():
    with mock.patch.object(Tower, "embed", autospec=True, side_effect=Tower.embed) as embed:
        yield embed


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch_with_images_of_several_sizes_gets_stock_logits(kind):
    whole, model = pair(kind)
    inputs = inputs_for(whole, [1, 2, picture(), 3, picture(16, 32), 4, 5], [6, picture(32, 8), 7], [8, 9])
    assert assert_as_stock(model, whole, inputs, runner="plain", drafting="quadratic").runner == "plain"
    assert assert_as_stock(model, whole, inputs).runner == "native"


@pytest.mark.parametrize("kind", FIVE)
def test_it_drafts_after_an_image_and_writes_stock_text(kind):
    whole, model = pair(kind)
    inputs = inputs_for(whole, [1, picture(), *range(2, 14), 2, 3])
    copied = torch.cat([inputs["input_ids"], torch.arange(4, 12)[None]], 1)
    stats = assert_as_stock(model, whole, inputs, forcing(copied), drafting="auto")
    assert stats.forwards < 8
    for samples in (False, True):
        outputs = []
        for one in (model, whole):
            torch.manual_seed(1)
            outputs.append(one.generate(**inputs, max_new_tokens=10, do_sample=samples))
        assert torch.equal(*outputs)


@pytest.mark.parametrize("kind", FIVE)
def test_forward_and_the_calls_that_are_left_to_stock_see_the_image(kind):
    whole, model = pair(kind)
    inputs = inputs_for(whole, [1, picture(), 2, 3], [4, 5, picture(16, 32), 6])
    assert_close(model(**inputs).logits, whole(**inputs).logits, atol=1e-4, rtol=1e-4)
    found = model.generate(**inputs, num_beams=2, max_new_tokens=4, return_dict_in_generate=True)
    assert torch.equal(found.sequences, whole.generate(**inputs, num_beams=2, max_new_tokens=4))
    assert (found.draft_stats.reason, found.draft_stats.forwards) == ("beam_search", 4)
    assert assert_as_stock(model, whole, inputs, output_hidden_states=True).runner == "stock"


def test_a_call_that_starts_again_on_the_stock_model_streams_its_prompt_once():
    whole, model = pair()
    inputs = inputs_for(whole, [1, picture(), 2])
    streamer = mock.Mock()
    output = model.generate(**inputs, max_new_tokens=3, output_hidden_states=True, streamer=streamer)
    assert torch.equal(torch.cat([call.args[0].flatten() for call in streamer.put.call_args_list]), output[0])
    streamer.end.assert_called_once()


def test_a_hook_on_a_layer_is_honoured_and_one_on_the_model_is_refused():
    whole, model = pair()
    inputs = inputs_for(whole, [1, picture(), 2])
    for decoder in (whole.get_decoder(), model.base_model):
        decoder.layers[0].mlp.register_forward_hook(lambda layer, given, output: 2 * output)
    assert assert_as_stock(model, whole, inputs, drafting="off").runner == "stock"
    model.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="Images cannot go with a hook on the whole model"):
        model.generate(**inputs, drafting="off")


def test_gemma_without_token_types_is_causal_as_stock_is():
    whole, model = pair("gemma3")
    inputs = inputs_for(whole, [1, picture(), 2])
    del inputs["token_type_ids"]
    assert assert_as_stock(model, whole, inputs).reason == "images without token_type_ids"


def test_the_samples_of_a_prompt_share_one_run_of_the_tower(tower_runs):
    whole, model = pair("mistral3")
    inputs = inputs_for(whole, [1, picture(), 2], [3, 4, picture(16, 32), 5])
    assert assert_as_stock(model, whole, inputs, num_return_sequences=2, do_sample=True).runner == "native"
    assert tower_runs.call_count == 2


@pytest.mark.parametrize("repeats_first_image", [False, True])
def test_a_second_turn_goes_on_from_the_cache_of_the_first(repeats_first_image, tower_runs):
    whole, model = pair("mistral3", sliding_window=None)
    first, second = picture(), picture(16, 32)
    cache = DynamicCache()
    start = inputs_for(whole, [1, first, 2])
    answer = model.generate(**start, max_new_tokens=3, **{CACHE: cache})[0, -3:].tolist()
    inputs = inputs_for(whole, [1, first, 2, *answer, 3, second, 4])
    expected = whole.generate(**inputs, **AS_DICT)
    if not repeats_first_image:
        inputs = inputs_for(whole, [second]) | {name: inputs[name] for name in ("input_ids", "attention_mask")}
    model.runtime.image_cache.clear()
    found = model.generate(**inputs, **AS_DICT, **{CACHE: cache})
    assert_close(found.logits[0], expected.logits[0], atol=5e-4, rtol=5e-4)
    assert tower_runs.call_count == 2


def test_a_cache_whose_images_have_shifted_the_positions_is_not_continued_wrongly():
    whole, model = pair("qwen3_5")
    cache = model(**inputs_for(whole, [1, picture(), 2]), use_cache=True)[CACHE]
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="This cache holds images"):
            call(noise(1, 1), **{CACHE: cache})


def test_a_model_whose_images_have_several_axes_is_not_compiled():
    whole, model = pair("qwen3_5", layer_types=["full_attention"] * 2)
    with mock.patch.object(NativeRunners, "new", side_effect=NotImplementedError("as on a GPU")):
        with pytest.warns(UserWarning, match="keeps the plain runner: its images have positions with several axes"):
            model.optimize_for_generation()
        assert assert_as_stock(model, whole, inputs_for(whole, [1, picture(), 2])).runner == "plain"


def test_a_second_question_on_a_picture_runs_no_tower(tower_runs):
    whole, model = pair("gemma3")
    same = picture()
    assert not model.tower.is_loaded
    for text, runs in [([1, same, 2], 1), ([3, 4, same, 5], 1), ([1, picture(), 2, same, 3], 2)]:
        assert_as_stock(model, whole, inputs_for(whole, text))
        assert tower_runs.call_count == runs


def test_salts_share_no_embeddings_and_a_call_without_the_prefix_cache_frees_them(tower_runs):
    whole, model = pair("gemma3")
    same = picture()
    calls = [({"cache_salt": "a"}, 1), ({"cache_salt": "b"}, 2), ({}, 3), ({"cache_salt": "a"}, 3)]
    calls += [({"prefix_cache": False}, 4), ({"prefix_cache": False}, 5)]
    for first_token, (options, runs) in enumerate(calls, 1):
        model.generate(**inputs_for(whole, [first_token, same, 2]), max_new_tokens=1, **options)
        assert tower_runs.call_count == runs
    assert model.runtime.image_cache.nbytes == 0


@pytest.mark.parametrize("through_data", [False, True])
def test_embeddings_are_computed_anew_when_the_tower_changes(through_data):
    whole, model = pair("gemma3")
    inputs = inputs_for(whole, [1, picture(), 2])
    keys = [image_prompt(model, inputs).spans[0].key]
    assert_as_stock(model, whole, inputs)
    assert image_prompt(model, inputs).spans[0].key == keys[0]
    for stock in (whole, model.tower.stock_model(model.parts.backbone)):
        weight = stock.model.multi_modal_projector.mm_input_projection_weight
        (weight.data if through_data else weight.detach()).mul_(-2)
    assert_as_stock(model, whole, inputs)
    keys.append(image_prompt(model, inputs).spans[0].key)
    (span,) = image_prompt(model.bfloat16(), inputs).spans
    assert span.embed().dtype == torch.bfloat16 and len({*keys, span.key}) == 3


def test_the_cache_is_bounded_and_keeps_scopes_apart(tower_runs):
    whole, model = pair("gemma3")
    cache = model.runtime.image_cache
    cache.max_bytes = 2 * 4 * 64 * 4
    inputs = inputs_for(whole, [1, picture(), 2])
    for scope, runs in [("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4)]:
        (span,) = image_prompt(model, inputs, scope).spans
        span.embed()
        assert tower_runs.call_count == runs
    assert cache.nbytes == cache.max_bytes
    cache.max_bytes = 1  # The latest image stays, however large it is.
    for _ in range(2):
        image_prompt(model, inputs, "d").spans[0].embed()
    assert (tower_runs.call_count, cache.nbytes) == (5, 4 * 64 * 4)


@pytest.mark.parametrize("kind", FIVE)
def test_a_prompt_and_the_probe_load_no_tower(kind):
    whole, model = pair(kind)
    inputs = inputs_for(whole, [1, picture(), 2])
    assert why_no_images(model) is None
    prompt = image_prompt(model, inputs)
    assert sum(span.length for span in prompt.spans) == prompt.tokens.count(PLACEHOLDER)
    assert (prompt.positions is not None, prompt.spans[0].sees_itself) == (kind == "qwen3_5", "gemma" in kind)
    assert not model.tower.is_loaded


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("kind", FIVE)
def test_onednn_gives_the_embeddings_that_mkl_gives(kind, monkeypatch):
    whole, model = pair(kind)
    inputs = inputs_for(whole, [1, picture(), 2])
    embeds = []
    for is_amd in (False, True):
        monkeypatch.setattr("modeling_tidar.vision.products._is_amd", mock.Mock(return_value=is_amd))
        embeds.append([span.embed() for span in image_prompt(model, inputs, is_amd).spans])
    assert_close(*embeds, atol=1e-4, rtol=1e-4)


def test_the_probe_refuses_a_model_whose_stock_code_treats_images_otherwise(monkeypatch):
    whole, model = pair("gemma3")
    module = "transformers.models.gemma3.modeling_gemma3"
    monkeypatch.setattr(f"{module}.get_block_sequence_ids_for_mask", lambda types, device: types * 0 - 1)
    with pytest.raises(ValueError, match="another attention_mask for full_attention"):
        model.generate(**inputs_for(whole, [1, picture(), 2]))


def test_the_pipeline_gives_stock_answers(tmp_path, caplog):
    processor = idefics3_processor()
    whole, model = pair(vocab_size=64)
    processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": picture(*size)}, {"type": "text", "text": words}]}]
        for size, words in [((24, 16), "a b"), ((32, 32), "c")]
    ]
    options = {"max_new_tokens": 6, "return_full_text": False, "batch_size": 2}
    answers = [
        [
            answer[0]["generated_text"]
            for answer in pipeline("image-text-to-text", **given)(text=copy.copy(chats), **options)
        ]
        for given in (
            {"model": whole, "processor": processor},
            {"model": model, "processor": processor},
            {"model": str(tmp_path)},
        )
    ]
    assert answers[0] == answers[1] == answers[2]
    assert model.tower.is_loaded and "not supported" not in caplog.text


def test_no_call_drops_an_image_in_silence(tmp_path):
    whole, model = pair("mistral3")
    inputs = inputs_for(whole, [1, picture(), 2])
    ids = inputs["input_ids"]
    pixels = {"pixel_values": inputs["pixel_values"]}
    refused = {
        "takes no images": [lambda: model.generate_batch(ids.tolist()), lambda: model.generate_batch([[1]], **pixels)],
        "paged": [lambda: model.generate(**inputs, cache_implementation="paged")],
        "has 0 placeholders": [lambda: model.generate(**inputs | {"input_ids": ids * 0 + 1})],
        "not the inputs of a mistral3's processor": [lambda: model.generate(ids, **pixels)],
        "no audio or video": [
            lambda: model.generate(ids, pixel_values_videos=torch.zeros(1)),
            lambda: model(ids, input_features=torch.zeros(1)),
        ],
        "has no vision tower": [lambda: convert().generate(**inputs), lambda: convert()(**inputs)],
        "cannot train on images": [
            lambda: model(**inputs, labels=ids),
            lambda: trainer(model, tmp_path, [dict.fromkeys(("input_ids", "labels"), ids[0].tolist())]).train(),
            lambda: model.train()(**inputs),
        ],
    }
    with pytest.warns(UserWarning, match="no image was given"):
        model.generate(ids, max_new_tokens=1)
    for message, calls in refused.items():
        for call in calls:
            with pytest.raises(ValueError, match=message):
                call()
