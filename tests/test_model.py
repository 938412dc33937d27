"""Building, converting, saving and loading."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tiny import FAMILIES, convert, make_tokenizer, noise, stock_model, text
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Gemma3Config,
    LlamaConfig,
    pipeline,
)

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.cli import main


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def dtypes(model):
    return tuple({weight.dtype for weight in part.parameters()} for part in (model.backbone, model.drafter))


def test_the_default_config_is_the_small_model():
    config = TiDARConfig()
    backbone = config.text_config
    assert (backbone.model_type, backbone.n_layer, backbone.n_head, backbone.n_positions) == ("gpt2", 2, 4, 4096)
    assert (backbone.resid_pdrop, backbone.embd_pdrop, backbone.attn_pdrop) == (0, 0, 0)
    assert (config.block_size, config.alpha) == (8, 1.0)


def test_short_and_long_names_set_the_same_sizes():
    short = TiDARConfig(d_model=24, d_output=11, n_layers=1, n_heads=3, max_len=50)
    long = TiDARConfig(
        hidden_size=24, vocab_size=11, num_hidden_layers=1, num_attention_heads=3, max_position_embeddings=50
    )
    assert short.to_dict() == long.to_dict()
    assert TiDARForCausalLM(short).get_output_embeddings().weight.shape == (11, 24)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 0}, "block_size .* 1 to 256, got 0"),
        ({"block_size": 257}, "got 257"),
        ({"block_size": 2.5}, r"got 2\.5"),
        ({"alpha": -1}, "alpha .* got -1"),
        ({"alpha": float("inf")}, "alpha .* got inf"),
        ({"alpha": float("nan")}, "alpha .* got nan"),
        ({"training_mask": "full"}, "got 'full'"),
        ({"slot_weights": [1, 1]}, "8 numbers"),
        ({"d_model": 8, "hidden_size": 16}, "contradicts"),
        ({"d_model": 10}, "multiple of the 4 heads"),
        ({"num_layers": 3}, "no setting num_layers"),
        ({"text_config": LlamaConfig(), "d_model": 8}, "d_model=8 .* beside text_config"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers .* to 1024, got 1000000"),
        ({"text_config": {"model_type": "qwen2", "num_hidden_layers": 10**9}}, "num_hidden_layers .* at most 1024"),
        ({"text_config": LlamaConfig(num_hidden_layers=10**6)}, "num_hidden_layers .* at most 1024"),
        ({"drafter_rank": 10**6}, "drafter_rank .* to 4096, got 1000000"),
        ({"hidden_size": 10**6}, "hidden_size .* got 1000000"),
        ({"max_len": 10**10}, "max_len"),
        ({"d_input": 10**9}, "d_input"),
        ({"format_version": 6}, "format version 6"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        TiDARConfig(**settings)


def test_absurd_sizes_are_refused_on_every_route_in(tmp_path):
    convert().save_pretrained(tmp_path / "tidar")
    stock_model().save_pretrained(tmp_path / "stock")
    for name in ("num_hidden_layers", "drafter_rank"):
        with pytest.raises(ValueError, match=f"{name} .* got 1000000"):
            AutoModel.from_pretrained(tmp_path / "tidar", **{name: 10**6})
    config = tmp_path / "stock/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 10**6}))
    with pytest.raises(ValueError, match=r"num_hidden_layers .* got 1000000"):
        TiDARForCausalLM.from_backbone(tmp_path / "stock")


def test_a_folder_without_a_config_is_named(tmp_path):
    convert().save_pretrained(tmp_path)
    convert().save_pretrained(tmp_path / "checkpoint-1")
    (tmp_path / "config.json").unlink()
    loaders = [TiDARConfig.from_pretrained, TiDARForCausalLM.from_pretrained, TiDARForCausalLM.from_backbone]
    for load in (*loaders, lambda folder: TiDARForCausalLM.from_backbone(stock_model(), drafter=folder)):
        with pytest.raises(FileNotFoundError, match=r"has no config\.json.* checkpoint-1"):
            load(tmp_path)


def test_an_empty_input_is_named():
    with pytest.raises(ValueError, match="input is empty"):
        convert()(noise(1, 0))


def test_converting_leaves_the_callers_model_alone_and_carries_the_generation_config():
    stock = stock_model().train()
    stock.generation_config.repetition_penalty = 1.3
    model = TiDARForCausalLM.from_backbone(stock, freeze_backbone=True, attn_implementation="eager")
    assert (stock.config._attn_implementation, model.backbone.config._attn_implementation) == ("sdpa", "eager")
    assert stock.training
    assert not model.training
    back = model.to_backbone()
    assert trainable(stock) == trainable(back) == set(dict(stock.named_parameters()))
    assert type(back) is type(stock)
    assert_same_weights(back, stock)
    assert model.generation_config.repetition_penalty == back.generation_config.repetition_penalty == 1.3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mpt", {"max_seq_len": 160}),
        ("bloom", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 16}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    ],
)
def test_a_backbone_that_cannot_honour_the_mask_is_refused(family, settings):
    with pytest.raises(ValueError, match="cannot be a TiDAR backbone"):
        TiDARForCausalLM.from_backbone(stock_model(family, "eager", **settings))


def test_a_multimodal_config_is_refused():
    with pytest.raises(ValueError, match="its language model"):
        TiDARConfig(Gemma3Config())


@pytest.mark.parametrize("family", FAMILIES)
def test_saving_and_loading_restores_every_tensor(tmp_path, family):
    model, ids = convert(family, freeze_backbone=family != "gpt2", d_input=3), noise(1, 9)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 5
    for auto in (AutoModel, AutoModelForCausalLM):
        loaded = auto.from_pretrained(tmp_path)
        assert type(loaded) is TiDARForCausalLM
        assert_same_weights(loaded, model)
        assert trainable(loaded) == trainable(model)
        torch.testing.assert_close(loaded(ids, labels=ids).loss, model(ids, labels=ids).loss)


def test_loading_takes_a_dtype_and_checks_its_overrides(tmp_path):
    convert(freeze_backbone=True).save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    assert dtypes(loaded) == ({torch.bfloat16}, {torch.float32})
    assert loaded.backbone.config._attn_implementation == "eager"
    assert loaded.generate(noise(1, 4), max_new_tokens=5, drafting="tree").shape == (1, 9)
    with pytest.raises(ValueError, match="alpha"):
        AutoModel.from_pretrained(tmp_path, alpha=-2.0)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_float32_drafter_keeps_its_values_over_a_bfloat16_backbone(tmp_path, frozen):
    stock_model().bfloat16().save_pretrained(tmp_path / "stock")
    make_tokenizer().save_pretrained(tmp_path / "run")
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=frozen, drafter_rank=2)
    assert dtypes(model) == ({torch.bfloat16}, {torch.float32 if frozen else torch.bfloat16})
    for weight in model.drafter.float().parameters():
        weight.data.normal_(std=0.05)
    model.save_pretrained(tmp_path / "run", max_shard_size="100KB")
    for options in ({}, {"dtype": "bfloat16"}):
        assert_same_weights(AutoModel.from_pretrained(tmp_path / "run", **options), model)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--vllm"]) == 0
    AutoModel.from_pretrained(tmp_path / "exported/drafter").save_drafter(tmp_path / "again")
    torch.testing.assert_close(
        load_file(tmp_path / "again/drafter.safetensors"), dict(model.drafter.state_dict()), rtol=0, atol=0
    )


def test_a_model_that_trains_whole_loads_in_one_dtype(tmp_path):
    convert(drafter_rank=2).save_pretrained(tmp_path)
    assert dtypes(AutoModel.from_pretrained(tmp_path, dtype="bfloat16")) == ({torch.bfloat16}, {torch.bfloat16})


@pytest.mark.parametrize("d_input", [None, 3])
def test_steps_too_small_for_bfloat16_add_up_over_a_frozen_backbone(d_input):
    model = convert(freeze_backbone=True, dtype="bfloat16", d_input=d_input, head_reach=1).train()
    before, ids = model.drafter.mask_embeddings.weight.clone(), noise(2, 9)
    model(**{"inputs_embeds": torch.randn(2, 9, 3)} if d_input else {"input_ids": ids}, labels=ids).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-6).step()
    assert (model.drafter.mask_embeddings.weight != before)[1:].all()
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


def test_tied_embeddings_stay_tied_and_can_be_resized(tmp_path):
    TiDARForCausalLM.from_backbone(stock_model(tie_word_embeddings=True), freeze_backbone=True).save_pretrained(
        tmp_path
    )
    model = AutoModel.from_pretrained(tmp_path)
    model.resize_token_embeddings(30)
    model.save_pretrained(tmp_path)
    model, prompt = AutoModel.from_pretrained(tmp_path), torch.tensor([[29, 3, 27]])
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    expected = model.to_backbone().generate(prompt, max_new_tokens=12)
    assert torch.equal(model.generate(prompt, max_new_tokens=12, drafting="tree"), expected)


def test_a_pipeline_drafts_and_mask_is_ordinary_text(guesser):
    outputs = [
        pipeline("text-generation", model, tokenizer=make_tokenizer())(
            "a <mask> b [MASK] c", max_new_tokens=12, do_sample=False, **options
        )
        for model, options in (
            (guesser.to_backbone(), {}),
            (TiDARForCausalLM.from_backbone(guesser.backbone), {"drafting": "tree"}),
        )
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("wholly", [False, True])
def test_an_offloaded_model_drafts_as_before(guesser, tmp_path, wholly):
    guesser.save_pretrained(tmp_path)
    device_map = {"backbone.model.layers.1": "disk", "backbone.lm_head": "disk", "drafter": "cpu"}
    device_map |= {f"backbone.model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    device_map = {"": "disk"} if wholly else device_map
    loaded = AutoModel.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    options = {"inputs": text(1, 6), "max_new_tokens": 30, "drafting": "quadratic", "return_dict_in_generate": True}
    found, expected = loaded.generate(**options), guesser.generate(**options)
    assert torch.equal(found.sequences, expected.sequences)
    assert found.draft_stats == expected.draft_stats


@pytest.mark.parametrize("form", ["alone", "int8", "checkpoint", "shards"])
def test_a_drafter_loads_onto_its_backbone(tmp_path, form):
    model = convert(freeze_backbone=True, drafter_rank=3)
    if form in ("alone", "int8"):
        model.save_drafter(tmp_path, int8=form == "int8")
    else:
        model.save_pretrained(tmp_path, max_shard_size="100KB" if form == "shards" else "1GB")
    loaded = TiDARForCausalLM.from_backbone(model.to_backbone(), drafter=tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=1e-3 * (form == "int8"))
    assert trainable(loaded) == trainable(model)
    assert TiDARForCausalLM.from_backbone(model.backbone, drafter=tmp_path, dtype="bfloat16").dtype == torch.bfloat16


def test_a_drafter_is_refused_by_other_backbones_and_older_releases(tmp_path):
    model = convert(freeze_backbone=True)
    model.save_drafter(tmp_path)
    for other, message in [(stock_model(), "other weights"), (stock_model("qwen2"), "model_type='llama', not 'qwen2'")]:
        with pytest.raises(ValueError, match=f"another backbone.*{message}"):
            TiDARForCausalLM.from_backbone(other, drafter=tmp_path)
    with pytest.raises(ValueError, match="block_size=4, got 8"):
        TiDARForCausalLM.from_backbone(model.backbone, drafter=tmp_path, block_size=8)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 6}))
    with pytest.raises(ValueError, match="format version 6"):
        TiDARForCausalLM.from_backbone(model.backbone, drafter=tmp_path)


def test_a_checkpoints_drafter_belongs_to_the_weights_that_were_saved(tmp_path):
    model = convert(freeze_backbone=True)
    before = model.to_backbone()
    for weight in model.backbone.parameters():
        weight.mul_(1.1)  # As merging an adapter does.
    model.save_pretrained(tmp_path)
    TiDARForCausalLM.from_backbone(model.to_backbone(), drafter=tmp_path)
    with pytest.raises(ValueError, match="other weights"):
        TiDARForCausalLM.from_backbone(before, drafter=tmp_path)
