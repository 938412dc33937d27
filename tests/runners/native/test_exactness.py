"""The native runner against the stock model, and against itself in other layouts."""

import copy

import pytest
import torch
from tiny import convert, left_padded, noise, stock_model, text
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.diagnostics import weight_bytes

WITH_LOGITS = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
BOTH_KINDS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8, "partial_rotary_factor": 0.5}
VARIANTS = [
    (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "num_attention_heads": 4, "num_key_value_heads": 2},
    ),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 44}),
    ("mistral", {}),
    ("qwen2", {"use_sliding_window": True, **BOTH_KINDS}),
    ("qwen3", {"num_key_value_heads": 2}),
    ("smollm3", {"no_rope_layers": [1, 0]}),
    ("phi3", {"sliding_window": 7, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 80}),
    ("granite", {"residual_multiplier": 0.4, "attention_multiplier": 0.3}),
    ("gemma", {}),
    ("gemma2", {"attention": "eager", "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **BOTH_KINDS}),
    ("gemma2", {"attention": None, "attn_logit_softcapping": 0.5, **BOTH_KINDS}),
    ("gemma3_text", {"query_pre_attn_scalar": 20}),
]


@pytest.fixture(params=library.cpp.instruction_sets())
def instructions(request, monkeypatch):
    monkeypatch.setenv("TIDAR_INSTRUCTIONS", request.param)
    return request.param


def logits_of(model, *args, **options):
    return torch.stack(model.generate(*args, **WITH_LOGITS | options).logits, 1)


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_each_family_gives_the_stock_logits_and_the_plain_runners_masks(family, settings):
    model = TiDARForCausalLM.from_backbone(stock_model(family, **copy.deepcopy(settings)), block_size=3, drafter_rank=8)
    with torch.no_grad():
        for weight in model.parameters():  # So that no norm is 1, and no bias or update is 0.
            weight += torch.randn_like(weight) * 0.1
    prompt = noise(1, 37)
    found = logits_of(model, prompt, runner="native", drafting="tree")
    torch.testing.assert_close(found, logits_of(model.backbone, prompt), atol=2e-4, rtol=0)
    masks = []
    for name in ("native", "plain"):
        runner, tree = model._runners.new(model._parts, name), Tree([Guess(1), Guess(2), Guess(3)], [-1, 0, 0], [1, 2])
        with torch.no_grad():
            masks.append(
                runner.run(Plan().add(runner.open(), tree, prompt[0, :20].tolist(), needs_mask_logits=True))[
                    0
                ].mask_logits[1]
            )
    torch.testing.assert_close(*masks, atol=2e-4, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_any_layout_gives_the_same_bits(guesser, instructions, precision):
    model = copy.deepcopy(guesser).to(getattr(torch, "bfloat16" if "int" in precision else precision))
    model._runners.weights, prompt = precision if "int" in precision else None, text(1, 35)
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
    assert model._runners._native._prepared.choices[0] == instructions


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
