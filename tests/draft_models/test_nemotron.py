"""Nemotron-Labs-Diffusion, against stock Ministral3 under an attention mask."""

import copy
import json

import pytest
import torch
from published import YARN, rewrite, shaken
from safetensors.torch import save_file
from tiny import make_tokenizer, noise, rows, stock_model, trainer
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.internals import CACHE

pytestmark = pytest.mark.filterwarnings("ignore:The first guess")
MASK, RANK, ALPHA = 2, 4, 16
ALONE = {"drafting": "tree", "draft_lookup": False, "return_dict_in_generate": True}


def write(folder, has_adapter=True, rope=YARN):
    """Returns the stock model, and its copy with the adapter merged."""
    torch.manual_seed(0)
    stock = shaken(
        stock_model("ministral3", rope_parameters=rope | {"llama_4_scaling_beta": 0.1}, max_position_embeddings=512)
    )
    settings = stock.config.to_dict() | {"model_type": "nemotron_labs_diffusion", "use_cache": False, "block_size": 32}
    settings |= {
        "architectures": ["NemotronLabsDiffusionModel"],
        "mask_token_id": MASK,
        "dlm_paradigm": "bidirectional",
    }
    settings |= {"ar_loss_weight": 1.0, "dlm_loss_weight": None, "dp_varying_mask_ratio": False}
    settings |= {"attention_bias": False, "mlp_bias": False, "attn_implementation": "sdpa", "torch_dtype": "float32"}
    settings["auto_map"] = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    make_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "remote.py").write_text("raise SystemExit('it ran')")
    weights = stock.state_dict().items()
    renamed = {name.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): own for name, own in weights}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    merged, adapter = copy.deepcopy(stock), {}
    for index, layer in enumerate(merged.model.layers if has_adapter else ()):
        down, up = torch.randn(RANK, 64) * 0.1, torch.randn(64, RANK) * 0.1
        layer.self_attn.o_proj.weight.data += ALPHA / RANK * up @ down
        name = f"base_model.model.encoder.layers.{index}.self_attn.o_proj.lora_"
        adapter |= {f"{name}A.weight": down, f"{name}B.weight": up}
    if adapter:
        (folder / "linear_spec_lora").mkdir()
        (folder / "linear_spec_lora/adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
        save_file(adapter, folder / "linear_spec_lora/adapter_model.safetensors")
    return stock, merged


def block_logits(stock, merged, text, block):
    """Runs `block` in both directions over the cache of `text`, as its makers do."""
    stock(torch.tensor([text]), **{CACHE: (cache := DynamicCache())})
    seen = torch.zeros(1, 1, len(block), len(text) + len(block))
    return merged(torch.tensor([block]), attention_mask=seen, **{CACHE: cache}).logits[0]


@pytest.mark.parametrize(
    ("name", "has_adapter"), [("native", False), ("native", True), ("plain", True), ("compiled", True)]
)
def test_both_kinds_of_block_give_the_logits_of_the_stock_layers(name, has_adapter, tmp_path):
    (stock, merged), text = write(tmp_path, has_adapter), noise(1, 9)[0].tolist()
    model = TiDARForCausalLM.from_backbone(tmp_path, block_size=4).optimize_for_generation()
    with torch.no_grad():
        runner = model.runtime.runner(name)
        tree = Tree([Guess(text[-2]), Guess(5)], [-1, 0], [0])
        (fused,) = runner.run(Plan().add(row := runner.open(), tree, text[:-2], needs_mask_logits=True))
        expected = block_logits(stock, merged, text[:-1], [MASK] * 4)
        torch.testing.assert_close(fused.mask_logits[0], expected, atol=1e-4, rtol=1e-4)
        runner.keep([[0]])
        (rooted,) = runner.run(Plan().add(row, Tree([Guess(text[-1])], [-1], [-1]), needs_mask_logits=True))
        expected = block_logits(stock, merged, text[:-1], [text[-1], *[MASK] * 3])
        torch.testing.assert_close(rooted.mask_logits[0], expected, atol=1e-4, rtol=1e-4)
    # The second text is so hot that any masks are right now and then.
    for sampling in ({}, {"do_sample": True, "temperature": 5.0}):
        torch.manual_seed(1)
        found = model.generate(torch.tensor([text]), max_new_tokens=30, runner=name, **sampling, **ALONE)
        torch.manual_seed(1)
        assert torch.equal(found.sequences, stock.generate(torch.tensor([text]), max_new_tokens=30, **sampling))
    assert "draft" in found.draft_stats.sources[0]


def test_it_fine_tunes_and_saves_as_ours_and_as_ministral3(tmp_path):
    write(tmp_path / "nemotron")
    model, prompt = TiDARForCausalLM.from_backbone(tmp_path / "nemotron", block_size=4), noise(1, 5)
    batch = {"input_ids": (ids := torch.tensor([rows()[1]["input_ids"]])), "labels": ids}
    before = model(**batch).loss
    trainer(model, tmp_path / "run", rows(), max_steps=6).train()
    assert model.eval()(**batch).loss < before
    model.save_pretrained(tmp_path / "ours")
    model.to_backbone().save_pretrained(tmp_path / "stock")
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", output_loading_info=True)
    assert stock.config.model_type == "ministral3" and not report["missing_keys"]
    first, second = (
        own.generate(prompt, max_new_tokens=20, **ALONE)
        for own in (model, AutoModel.from_pretrained(tmp_path / "ours"))
    )
    assert torch.equal(second.sequences, stock.generate(prompt, max_new_tokens=20))
    assert first.draft_stats.sources == second.draft_stats.sources


def test_the_commands_take_it_without_its_code(tmp_path, capsys):
    write(tmp_path)
    assert main(["generate", "a b c", "--model", str(tmp_path), "--max-new-tokens", "5"]) == 0
    assert "guesses come from the model's own masks" in capsys.readouterr().err
    save_file({"lm_head.lora_A.weight": torch.zeros(1)}, tmp_path / "linear_spec_lora/adapter_model.safetensors")
    assert main(["generate", "a b c", "--model", str(tmp_path)]) == 1
    assert "has the tensor 'lm_head.lora_A.weight'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["encoder.layers.0.self_attn.q_norm.weight", "diffusion_head.weight"])
def test_a_tensor_that_ministral3_lacks_or_has_in_another_shape_is_refused(name, tmp_path):
    write(tmp_path)
    rewrite(tmp_path, **{name: torch.zeros(3)})
    with pytest.raises(ValueError, match=name):
        TiDARForCausalLM.from_backbone(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [("logit_scale", 2), ("dlm_paradigm", "block_diff"), ("mask_token_id", -1), ("mask_token_id", None)],
)
def test_an_unknown_key_or_value_is_refused_before_the_weights_are_read(key, value, tmp_path):
    write(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {key: value}))
    with pytest.raises(ValueError, match=key):
        TiDARForCausalLM.from_backbone(tmp_path)


def test_a_yarn_factor_below_1_runs_natively(tmp_path):
    """The base models have that."""
    (stock, _), prompt = write(tmp_path, rope=YARN | {"factor": 0.25}), noise(1, 9)
    found = TiDARForCausalLM.from_backbone(tmp_path).generate(prompt, max_new_tokens=20, runner="native")
    assert torch.equal(found, stock.generate(prompt, max_new_tokens=20))


def test_its_drafter_saved_alone_keeps_the_second_pass(tmp_path):
    write(tmp_path / "nemotron")
    model = TiDARForCausalLM.from_backbone(tmp_path / "nemotron", freeze_backbone=True)
    model.save_drafter(tmp_path / "drafter")
    assert TiDARForCausalLM.from_pretrained(tmp_path / "drafter").config.draft_model == model.config.draft_model
