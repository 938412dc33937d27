"""Families with recurrent layers, chunked attention or embeddings in each layer, against their stock models."""

import copy
import functools

import pytest
import torch
from tiny import ROLLS_BACK, VOCAB, fit, left_padded, make_tokenizer, noise, stock_model, text
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, Cache, GenerationConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.cli import main
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE
from modeling_tidar.model.blocks import hang_blocks
from modeling_tidar.model.scoring import run_rows

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 8}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3, "n_groups": 1}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128, "embedding_multiplier": 3.0, "lm_head_multiplier": 2.0},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 32},
}
SETTINGS = HYBRIDS | {
    "llama4_text": {"attention_chunk_size": 7, "floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0]}
    | {"num_local_experts": 2, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2},
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6, "global_head_dim": 16}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
}
needs_rollback = pytest.mark.skipif(not ROLLS_BACK, reason="needs a newer Transformers")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@functools.cache
def trained(family):
    if family not in CONFIG_MAPPING or (family in HYBRIDS and not ROLLS_BACK):
        pytest.skip("needs a newer Transformers")
    torch.manual_seed(0)
    stock, rows = stock_model(family, **SETTINGS[family]), text(256, 24)
    model = TiDARForCausalLM.from_backbone(stock, block_size=4, drafter_rank=4, previous_token_head=True)
    return fit(model, lambda: rows[torch.randint(256, (6,))], 40)


@pytest.fixture(params=SETTINGS)
def model(request):
    return trained(request.param)


@pytest.mark.parametrize("runner", ["auto", "plain"])
@pytest.mark.parametrize("samples", [False, True])
def test_a_row_gets_stock_tokens_with_guesses_that_are_sometimes_right(model, samples, runner):
    hits = misses = 0
    for seed, drafting in enumerate(["quadratic", "linear", "auto" if model.parts.backbone.is_recurrent else "tree"]):
        prompt, options = noise(1, 1 + 6 * seed), {"max_new_tokens": 24, "do_sample": samples}
        torch.manual_seed(seed)
        found = model.generate(prompt, drafting=drafting, runner=runner, return_dict_in_generate=True, **options)
        torch.manual_seed(seed)
        assert torch.equal(found.sequences, model.backbone.generate(prompt, **options))
        counts = found.draft_stats.accepted_histogram
        hits, misses = hits + sum(counts[1:]), misses + sum(counts[:3])
    assert hits > 3 and misses > 3


def test_a_batch_gets_each_rows_own_tokens(model):
    prompts = [text(1, length)[0] for length in (2, 19, 7)]
    found = model.generate(**left_padded(prompts), max_new_tokens=12, drafting="quadratic", pad_token_id=0)
    for prompt, answer in zip(prompts, found, strict=True):
        assert torch.equal(answer[-12:], model.backbone.generate(prompt[None], max_new_tokens=12)[0, -12:])
    config, prompts = (
        GenerationConfig(max_new_tokens=12, do_sample=True, eos_token_id=17),
        [prompt.tolist() for prompt in prompts],
    )
    answers = []
    for options in ({"drafting": "off"}, {"drafting": "quadratic"}):
        torch.manual_seed(0)
        config.prefill_chunk_size = 5 if answers else None
        answers.append(
            [output.generated_tokens for output in model.generate_batch(prompts, config, **options).values()]
        )
    assert answers[0] == answers[1]


@torch.no_grad()
def test_training_gives_stock_logits_and_the_drafts_of_generation_which_see_no_answer(model):
    first, second, ids = text(1, 13)[0], text(1, 9)[0], torch.zeros(2, 22, dtype=torch.long)
    ids[0], ids[1, 13:] = torch.cat([first, second]), second
    mask, positions = torch.ones_like(ids), torch.cat([torch.arange(13), torch.arange(9)]).repeat(2, 1)
    mask[1, :13] = 0
    labels = ids.masked_fill(mask == 0, -100)
    logits = model(ids, mask, positions, labels=labels).logits
    for found, document in ((logits[0, :13], first), (logits[0, 13:], second), (logits[1, 13:], second)):
        torch.testing.assert_close(found, model.backbone(document[None]).logits[0], **CLOSE)
    layout, _ = hang_blocks(model.config, labels, mask, positions, training=False)
    blocks = model.parts.backbone.head()(run_rows(model.parts, model.parts.backbone.embed(ids), layout, ids)[1])
    runner, checked = model.runtime.runner("plain"), 0
    for row, number in (layout.anchors >= 0).nonzero().tolist():
        anchor = int(layout.anchors[row, number])
        # Generation is given no token after the anchor.
        *before, root = ids[row, 13 * (anchor >= 13) : anchor + 1].tolist()
        (step,) = runner.run(Plan().add(runner.open(), Tree([Guess(root)], [-1], [0]), before))
        torch.testing.assert_close(step.mask_logits[0], blocks[row, number], **CLOSE)
        checked += 1
    assert checked >= 7


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_frozen_drafter_trains_saves_and_loads(model, tmp_path, checkpointing):
    stock, ids = model.to_backbone(), text(3, 20)
    stock.save_pretrained(tmp_path / "stock")
    frozen = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True, block_size=4, drafter_rank=2)
    if checkpointing:
        frozen.gradient_checkpointing_enable()
    before = frozen(ids, labels=ids).diffusion_loss
    after = fit(frozen, lambda: ids, 4)(ids, labels=ids).diffusion_loss
    assert after < before
    frozen.save_drafter(tmp_path / "drafter")
    frozen.save_pretrained(tmp_path / "whole")
    for name in ("drafter", "whole"):
        loaded = AutoModel.from_pretrained(tmp_path / name)
        torch.testing.assert_close(loaded(ids, labels=ids).diffusion_loss, after)
        torch.testing.assert_close(loaded(ids).logits, stock(ids).logits)


def test_bfloat16_passes_the_probe_trains_and_drafts(model):
    half, ids = TiDARForCausalLM.from_backbone(model.to_backbone(), dtype="bfloat16", freeze_backbone=True), text(2, 12)
    output = half(ids, labels=ids)
    output.loss.backward()
    assert half.drafter.mask_embeddings.weight.grad.abs().sum() > 0
    assert (output.logits.float() - model(ids).logits).norm() < 0.1 * output.logits.float().norm()
    assert half.generate(ids, max_new_tokens=4, drafting="quadratic").shape == (2, 16)


@needs_rollback
def test_a_hybrid_refuses_a_tree_and_says_why_it_is_not_compiled():
    model = trained("falcon_h1")
    with pytest.raises(ValueError, match="read one chain of guesses"):
        model.generate(text(1, 4), max_new_tokens=2, drafting="tree")
    with pytest.warns(UserWarning, match="Cannot tune .* recurrent or convolutional"):
        copy.deepcopy(model).optimize_for_generation()


@needs_rollback
def test_a_hybrid_returns_no_partial_cache_and_leaves_a_given_one_to_stock_decoding():
    model, prompt, options = trained("qwen3_5_text"), text(1, 6), {"return_dict_in_generate": True}
    assert model.generate(prompt, max_new_tokens=3, **options).get(CACHE) is None
    first = model.backbone.generate(prompt, max_new_tokens=3, **options)
    found = model.generate(first.sequences, max_new_tokens=5, **{CACHE: first[CACHE]}, **options)
    assert torch.equal(found.sequences, model.backbone.generate(prompt, max_new_tokens=8))


@needs_rollback
def test_a_long_prompt_beside_a_short_one_is_recorded_in_pieces(monkeypatch):
    monkeypatch.setattr("modeling_tidar.backbone.mixers._PIECE", 4)
    model, prompts = trained("falcon_h1"), [text(1, length)[0] for length in (1, 6, 30)]
    found = model.generate(**left_padded(prompts), max_new_tokens=9, drafting="quadratic", pad_token_id=0)
    for prompt, answer in zip(prompts, found, strict=True):
        assert torch.equal(answer[-9:], model.backbone.generate(prompt[None], max_new_tokens=9)[0, -9:])


@needs_rollback
def test_on_the_plain_runner_a_server_reuses_a_hybrids_row_only_as_a_whole():
    model = trained("falcon_h1")
    service = Service(model, make_tokenizer(), max_rows=2, cache_bytes=1e9)
    service.rules.end_tokens = set()

    def write(prompt):
        service.submit([answer := Answer(service.rules, prompt, Sampling(6, 0.0), streams=False)])
        while not service.step():
            pass
        assert answer.tokens == model.backbone.generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist()
        return answer

    first = write(start := text(1, 40)[0].tolist())
    assert write(start + first.tokens + [5]).cached == 45
    assert write([*start[:38], 1, 2]).cached == 0


@needs_rollback
def test_train_drafter_takes_a_hybrid(tmp_path, capsys):
    trained("lfm2").to_backbone().save_pretrained(tmp_path / "stock")
    make_tokenizer().save_pretrained(tmp_path / "stock")
    assert main(["train-drafter", str(tmp_path / "stock"), "--minutes", "0.1", "--output", str(tmp_path / "out")]) == 0
    assert "tokens a forward" in capsys.readouterr().out


def test_an_older_transformers_is_named(monkeypatch):
    monkeypatch.delattr(Cache, "get_recurrent_states_to_keep", raising=False)
    with pytest.raises(ValueError, match=r"need Transformers 5\.27"):
        TiDARForCausalLM.from_backbone(stock_model("lfm2", **SETTINGS["lfm2"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0.05, 1, 8])
def test_the_probe_refuses_alibi_and_takes_llama_at_any_dtype_and_scale(dtype, scale):
    def scaled(stock):
        for weight in stock.parameters():
            weight.data = (weight.data * (scale if weight.ndim > 1 else 1)).to(dtype)
        return stock

    sizes = {"vocab_size": VOCAB, "d_model": 64, "n_heads": 4, "n_layers": 2}
    mpt = AutoModelForCausalLM.from_config(CONFIG_MAPPING["mpt"](**sizes))
    with pytest.raises(ValueError, match="ALiBi"):
        TiDARForCausalLM.from_backbone(scaled(mpt))
    assert TiDARForCausalLM.from_backbone(scaled(stock_model())).dtype == dtype
