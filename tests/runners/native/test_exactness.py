"""The native runner against the stock model, and against itself in other layouts."""

import copy

import pytest
import torch
from tiny import convert, left_padded, noise, stock_model, text
from transformers import ContinuousBatchingConfig, GenerationConfig
from variants import VARIANTS, variant

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.diagnostics import weight_bytes
from modeling_tidar.runners.native.families import FAMILIES

WITH_LOGITS = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
ONE_OF_EACH_KIND = ["llama odd widths", "gemma4_text small", "gpt2", "gpt_oss", "lfm2", "qwen3_5_moe_text"]
ONE_OF_EACH_KIND += ["granitemoehybrid experts"]


@pytest.fixture(params=library.cpp.instruction_sets())
def instructions(request, monkeypatch):
    monkeypatch.setenv("TIDAR_INSTRUCTIONS", request.param)
    return request.param


def logits_of(model, *args, **options):
    return torch.stack(model.generate(*args, **WITH_LOGITS | options).logits, 1)


def test_each_family_has_a_variant():
    assert {name.split()[0] for name in VARIANTS} == set(FAMILIES)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_family_gives_the_stock_logits_and_the_plain_runners_masks(name):
    model, prompt = variant(name), noise(1, 37)
    found = logits_of(model, prompt, runner="native", drafting="tree")
    torch.testing.assert_close(found, logits_of(model.backbone, prompt), atol=2e-4, rtol=0)
    masks = []
    for kind, parents, anchors in (("native", [-1, 0, 0], [1, 2]), ("plain", [-1, 0], [1])):
        runner, guesses = model.runtime.runner(kind), [Guess(1), Guess(2), Guess(2)][: len(parents)]
        plan = Plan().add(
            runner.open(), Tree(guesses, parents, anchors), prompt[0, :20].tolist(), needs_mask_logits=True
        )
        with torch.no_grad():
            masks.append(runner.run(plan)[0].mask_logits[-1])
    torch.testing.assert_close(*masks, atol=2e-4, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_each_kind_of_sublayer_gives_the_same_bits_in_any_layout_with_each_instruction_set(
    name, precision, monkeypatch
):
    model, prompt = variant(name), noise(1, 35)
    stock = model.to_backbone()
    model.to(torch.float32 if precision == "float32" else torch.bfloat16)
    model.runtime.weights = precision if "int" in precision else None
    for instructions in library.cpp.instruction_sets():
        monkeypatch.setenv("TIDAR_INSTRUCTIONS", instructions)
        output = model.generate(prompt, runner="native", drafting="off", **WITH_LOGITS)
        expected = torch.stack(output.logits, 1)
        assert torch.equal(logits_of(model, prompt, drafting="tree", prefill_chunk_size=19), expected)
        batch = left_padded([noise(1, 50)[0], prompt[0], noise(1, 2)[0]])
        assert torch.equal(logits_of(model, **batch, drafting="quadratic")[1], expected[0])
        exact = stock(output.sequences).logits[0, 34:-1]
        errors = (expected[0] - exact).norm(dim=1) / exact.norm(dim=1)
        if precision == "float32":
            assert errors.max() < 1e-4
        else:  # At any one place, rounding may turn a router's near-tie.
            assert errors.median() < (0.7 if precision == "int4" else 0.2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_any_layout_gives_the_same_bits(guesser, instructions, precision):
    model = copy.deepcopy(guesser).to(getattr(torch, "bfloat16" if "int" in precision else precision))
    model.runtime.weights, prompt = precision if "int" in precision else None, text(1, 35)
    expected = logits_of(model, prompt, runner="native", drafting="off")
    for options in ({"drafting": "tree"}, {"drafting": "quadratic"}, {"drafting": "linear", "prefill_chunk_size": 4}):
        assert torch.equal(logits_of(model, prompt, **options), expected)
    batch = left_padded([text(1, 50)[0], prompt[0], text(1, 2)[0]])
    assert torch.equal(logits_of(model, **batch, drafting="tree")[1], expected[0])
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert torch.equal(logits_of(model, prompt, drafting="tree"), expected)
    finally:
        torch.set_num_threads(threads)
    error = (expected[0, 0] - guesser(prompt).logits[0, -1]).norm() / expected[0, 0].norm()
    assert error < {"float32": 1e-5, "int4": 0.15}.get(precision, 0.02)
    assert model.runtime._native._prepared.choices[0] == instructions


def test_a_second_turn_from_the_returned_cache_gives_the_same_bits(guesser):
    model = copy.deepcopy(guesser).bfloat16()
    first = model.generate(text(1, 9), **WITH_LOGITS)
    longer = torch.cat([first.sequences, text(1, 4)], 1)
    assert torch.equal(logits_of(model, longer, **{CACHE: first[CACHE]}), logits_of(model, longer))


def test_long_prompts_give_the_same_bits_alone_and_together():
    model = TiDARForCausalLM.from_backbone(stock_model(max_position_embeddings=2048).bfloat16())
    prompts = [noise(1, length)[0].tolist() for length in (1030, 241, 3)]
    config = GenerationConfig(max_new_tokens=5, eos_token_id=0, runner="native", drafting="tree")
    batching = {"continuous_batching_config": ContinuousBatchingConfig(return_logprobs=True)}
    together = [result.logprobs for result in model.generate_batch(prompts, config, **batching).values()]
    assert together == [model.generate_batch([own], config, **batching)["req_0"].logprobs for own in prompts]


def test_float32_weights_that_fit_are_read_as_bfloat16_and_computed_in_float32(guesser, instructions):
    model, prompt = copy.deepcopy(guesser).bfloat16().float(), text(1, 9)
    assert 2 * weight_bytes(model) == weight_bytes(copy.deepcopy(guesser))
    found = logits_of(model, prompt, drafting="off")
    torch.testing.assert_close(found, logits_of(model.backbone, prompt), atol=1e-4, rtol=0)


def test_an_update_saved_in_another_order_of_layers_goes_to_the_right_ones():
    model, prompt = convert(drafter_rank=8), noise(1, 6)
    model.drafter.updates.renames({"updates.layers-0-self_attn-v_proj,q_proj,k_proj-up"})
    assert model.drafter.updates.groups[0][0].endswith("v_proj")
    found, expected = (logits_of(model, prompt, beta=0.5, runner=name) for name in ("native", "plain"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
