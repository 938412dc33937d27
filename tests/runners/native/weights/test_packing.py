"""`from_backbone(weights=...)`, against `optimize_for_generation(weights=...)`, which keeps the originals."""

import copy
import pickle
import sys
from unittest.mock import Mock

import pytest
import torch
from processes import run_python
from safetensors.torch import load_file
from tiny import VOCAB, forcing, make_tokenizer, rows, stock_model, text, trainer
from transformers import AutoModel

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main
from modeling_tidar.runners.native import library, preparation
from modeling_tidar.runners.native.weights import quantize

# Logits are compared along this text, whatever a model would write. Its first 9 tokens are the prompt.
TEXT = torch.arange(33)[None] * 7 % VOCAB
OPTIONS = {"max_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True} | forcing(TEXT)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
SETTINGS = {
    "llama": {"tie_word_embeddings": True, "intermediate_size": 75},
    "gpt2": {},
    "gpt_oss": EXPERTS,
    "mixtral": EXPERTS,
}


def rounding(weights):
    """Returns how far rounded inputs may move the logits. Without VNNI, those of 8-bit weights have only 7 bits."""
    return 0.06 if weights == "int8" and library.instruction_set() in ("avx2", "avx512") else 0.03


def saved(folder, family="llama", dtype=torch.float32):
    stock_model(family, "eager", initializer_range=0.07, **SETTINGS[family]).to(dtype).save_pretrained(folder / "stock")
    return folder / "stock"


def logits_of(model, **options):
    return torch.cat(model.generate(TEXT[:, :9], **OPTIONS | options).logits)


def gap(found, expected):
    return (found.float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("family", SETTINGS)
def test_it_generates_as_with_the_copies_and_so_after_saving(family, weights, tmp_path, monkeypatch):
    model = TiDARForCausalLM.from_backbone(stock := saved(tmp_path, family), weights=weights, drafter_rank=4)
    found = logits_of(model, drafting="tree", runner="native")
    expected = logits_of(TiDARForCausalLM.from_backbone(stock).optimize_for_generation(weights))
    bound = rounding(weights)
    assert found.equal(expected)

    model.save_pretrained(tmp_path / "small", max_shard_size=20_000)
    tensors = [own for path in (tmp_path / "small").glob("*.safetensors") for own in load_file(path).items()]
    size = sum(tensor.nbytes for name, tensor in tensors if name.startswith("backbone"))
    assert size < (stock / "model.safetensors").stat().st_size * {"int8": 0.45, "int4": 0.3}[weights]
    loaded, report = AutoModel.from_pretrained(tmp_path / "small", output_loading_info=True)
    assert not any(report.values())
    for same in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert logits_of(same, runner="native").equal(found)
    monkeypatch.setenv(library.VARIABLE, "portable")
    for other in (model, AutoModel.from_pretrained(tmp_path / "small")):
        assert gap(logits_of(other, runner="native"), found) < bound

    monkeypatch.setattr(library, "cpp", None)
    with pytest.warns(UserWarning, match="weights are widened"):
        widened = AutoModel.from_pretrained(tmp_path / "small")
    monkeypatch.undo()
    torch.testing.assert_close(widened.backbone.state_dict(), model.to_backbone().state_dict())
    assert gap(found, widened(TEXT).logits[0, 8:-1]) < bound


def test_another_dtype_holds_for_what_is_not_quantized(tmp_path):
    stock = saved(tmp_path, dtype=torch.bfloat16)
    model = TiDARForCausalLM.from_backbone(stock, weights="int8", dtype="float32")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    expected = logits_of(TiDARForCausalLM.from_backbone(stock, dtype="float32"))
    assert gap(logits_of(model, runner="native"), expected) < rounding("int8")
    assert gap(logits_of(model.bfloat16(), runner="native"), expected) < rounding("int8")


def test_a_drafter_of_the_original_guesses_for_it(guesser, tmp_path):
    guesser.to_backbone().save_pretrained(tmp_path / "stock")
    frozen = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True, block_size=4)
    frozen.drafter.mask_embeddings.weight.data.copy_(guesser.drafter.mask_embeddings.weight)
    frozen.save_drafter(tmp_path / "drafter")
    model, prompt = AutoModel.from_pretrained(tmp_path / "drafter", weights="int4"), text(1, 9)
    options = {"max_new_tokens": 30, "return_dict_in_generate": True, "draft_lookup": False}
    drafted, plain = (model.generate(prompt, drafting=layout, **options) for layout in ("tree", "off"))
    assert drafted.sequences.equal(plain.sequences) and "mask" in drafted.draft_stats.sources[0]


def test_its_drafter_trains_and_all_that_needs_the_originals_says_so(tmp_path):
    model = TiDARForCausalLM.from_backbone(stock := saved(tmp_path), weights="int4")
    before = model.drafter.mask_embeddings.weight.clone()
    with pytest.warns(UserWarning, match="widened, slowly"):
        trainer(model, tmp_path / "run", rows(), max_steps=2).train()
    assert not before.equal(model.drafter.mask_embeddings.weight)
    for needs_originals in (
        lambda: model.optimize_for_generation("int8"),
        lambda: model.backbone.lm_head.weight.data.mul_(2),
        lambda: model.backbone.lm_head.to("meta"),
        lambda: model.to("meta"),
        lambda: TiDARForCausalLM.from_backbone(stock, weights="int4", freeze_backbone=False),
    ):
        with pytest.raises(ValueError, match="needs the original weights"):
            needs_originals()
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}


def test_what_cannot_be_quantized_is_refused_before_its_weights_are_read(tmp_path):
    stock_model("opt").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs the native runner, but it does not know opt"):
        TiDARForCausalLM.from_backbone(tmp_path, weights="int4")
    with pytest.raises(ValueError, match="weights"):
        TiDARForCausalLM.from_backbone(tmp_path, weights="int3")


def test_a_saved_model_takes_no_other_weights(tmp_path, capsys):
    TiDARForCausalLM.from_backbone(saved(tmp_path), weights="int8").save_pretrained(folder := tmp_path / "int8")
    make_tokenizer().save_pretrained(folder)
    flags = ["generate", "a", "--model", str(folder), "--max-new-tokens", "2", "--weights"]
    assert (main([*flags, "int8"]), main([*flags, "int4"])) == (0, 1)
    assert "needs the original weights" in capsys.readouterr().err
    with pytest.raises(ValueError, match="then call optimize_for_generation"):
        TiDARForCausalLM.from_pretrained(folder, weights="int4")


def test_the_commands_keep_the_copy_until_the_file_changes(tmp_path, monkeypatch, capsys):
    make_tokenizer().save_pretrained(stock := saved(tmp_path))
    monkeypatch.setenv("TIDAR_CACHE", str(tmp_path / "cache"))

    def run():
        assert main(["generate", "a b", "--model", str(stock), "--weights", "int4", "--max-new-tokens", "9"]) == 0
        out, err = capsys.readouterr()
        return out, "Saved the int4" in err

    first, is_made = run()
    with monkeypatch.context() as patch:
        patch.setattr(quantize, "Balance", Mock(side_effect=AssertionError))
        patch.setattr(preparation, "Probe", Mock(side_effect=AssertionError))
        assert is_made and run() == (first, False)
    with (stock / "model.safetensors").open("r+b") as file:
        file.seek(-3000, 2), file.write(bytes(4))
    assert run()[1]


MEMORY = """
import re, sys, modeling_tidar
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
modeling_tidar.TiDARForCausalLM.from_backbone("small/stock", weights="int4")
before = kilobytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
modeling_tidar.TiDARForCausalLM.from_backbone("large", weights="int4")
assert kilobytes("VmHWM") - before < 110_000, kilobytes("VmHWM") - before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory of a process")
def test_the_originals_are_never_in_memory_together(tmp_path):
    saved(tmp_path / "small")
    stock_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=16).save_pretrained(
        tmp_path / "large"
    )  # 206 MB
    run_python("-c", MEMORY, folder=tmp_path)
