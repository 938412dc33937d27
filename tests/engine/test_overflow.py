"""A mask or a guess that is not finite never changes the text."""

import copy

import pytest
import torch
from tiny import convert, counter, forcing, left_padded, noise, text
from transformers import GenerationConfig

OPTIONS = {"max_new_tokens": 20, "pad_token_id": 0}
WARNS = {"expected_warning": UserWarning, "match": "not finite"}


@pytest.fixture(params=["plain", "native", "compiled"])
def prepare(request):
    if request.param != "native":
        request.getfixturevalue("without_native")
    with torch.compiler.set_stance("force_eager"):
        yield lambda model: model if request.param != "compiled" else model.optimize_for_generation()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", ["mask_embeddings", "q_proj", "down_proj"])
@pytest.mark.parametrize("drafting", ["linear", "quadratic", "tree"])
def test_a_faulty_drafter_gives_the_stock_tokens(guesser, prepare, drafting, part, value):
    model = copy.deepcopy(guesser)
    next(weight for name, weight in model.drafter.named_parameters() if part in name).data[0, 0] = value
    prepare(model)
    for inputs, samples in (({"inputs": text(1, 7)}, True), (left_padded([text(1, 9)[0], text(1, 2)[0]]), False)):
        torch.manual_seed(1)
        with pytest.warns(**WARNS):
            found = model.generate(**inputs, **OPTIONS, do_sample=samples, drafting=drafting)
        torch.manual_seed(1)
        assert torch.equal(found, model.backbone.generate(**inputs, **OPTIONS, do_sample=samples))


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("part", ["mask_embeddings", "v_proj-down", "v_proj-up", "o_proj-up"])
def test_no_form_of_packed_weights_lets_a_nan_through(guesser, part, dtype):
    model, ids = copy.deepcopy(guesser).to(dtype), text(1, 10)
    prompt = ids[:, :7]
    next(weight for name, weight in model.drafter.named_parameters() if part in name).data[-1, 0] = torch.nan
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True} | forcing(ids)
    with torch.compiler.set_stance("force_eager"):
        found = model.optimize_for_generation().generate(prompt, drafting="tree", runner="compiled", **options)
    torch.testing.assert_close(found.logits, model.backbone.generate(prompt, **options).logits, atol=0.15, rtol=0.02)


def test_a_faulty_previous_token_head_gives_the_stock_tokens(guesser, prepare):
    model, prompt = copy.deepcopy(guesser), text(1, 7)
    model.drafter.head.out.data[0, 0] = torch.nan
    found = prepare(model).generate(prompt, **OPTIONS, drafting="quadratic")
    assert torch.equal(found, model.backbone.generate(prompt, **OPTIONS))


def test_a_rejected_guess_that_overflows_changes_no_row_and_slows_only_its_own(prepare):
    model = counter()
    model.get_input_embeddings().weight.data[9] = torch.inf
    prompts = [[3, 4, 5, 6, 7], [11, 12, 13]]
    # The masks will guess the 9 that follows an 8, and the text cannot hold it. The second row ends long before.
    config = GenerationConfig(max_new_tokens=6, suppress_tokens=[9], eos_token_id=0, drafting="quadratic")
    with pytest.warns(**WARNS):
        results = list(prepare(model).generate_batch(prompts, config).values())
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.backbone.generate(torch.tensor([prompt]), max_new_tokens=6, suppress_tokens=[9])
        assert prompt + result.generated_tokens == expected[0].tolist()
    assert results[0].draft_stats.forwards == 7 > 6 > results[1].draft_stats.forwards


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("scale", [30.0, 1e3, 1e4, 6e4])
def test_masks_that_are_huge_in_float16_leave_the_logits_alone(attention, scale, each_runner):
    model, ids = convert("llama", attention, drafter_rank=4).half(), noise(1, 11)
    prompt = ids[:, :7]
    model.backbone.model.layers[0].self_attn.q_proj.weight.data *= 100
    model.drafter.updates()[0].up.data[64:96] *= scale  # The masks' keys.
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True} | forcing(ids)
    found, expected = model.generate(prompt, drafting="tree", **options), model.backbone.generate(prompt, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=5e-3, rtol=0)


def test_masks_that_pick_tokens_must_be_finite(guesser, each_runner):
    model = copy.deepcopy(guesser)
    model.drafter.mask_embeddings.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"beta=0\.5 .* not finite"):
        model.generate(text(1, 7), beta=0.5, **OPTIONS)


def test_ids_that_only_stand_in_for_embeddings_are_never_read(guesser, each_runner):
    model, inputs = copy.deepcopy(guesser), left_padded([text(1, 30)[0], text(1, 2)[0]])
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs["input_ids"])
    inputs["input_ids"][0, 1::2] = -200
    model.get_input_embeddings().weight.data[0] = torch.nan
    expected = model.backbone.generate(**inputs, **OPTIONS)
    for drafting in ("off", "tree"):
        assert torch.equal(model.generate(**inputs, **OPTIONS, drafting=drafting), expected)
