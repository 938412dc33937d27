"""A saved model runs in the commands, or they name the tokenizer or the tensor that is missing or damaged."""

import os
import re
import shutil

import pytest
from gguf_files.written import Type, rounded, write
from safetensors.torch import load_file, save_file
from tiny import convert, make_tokenizer, stock_model
from transformers import AutoModel

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

WEIGHT = "backbone.model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folders(tmp_path):
    """A stock model with its tokenizer, and its 4-bit copy without one."""
    stock_model().save_pretrained(tmp_path / "stock")
    make_tokenizer().save_pretrained(tmp_path / "stock")
    TiDARForCausalLM.from_backbone(tmp_path / "stock", weights="int4").save_pretrained(tmp_path / "int4")
    return tmp_path / "stock", tmp_path / "int4"


@pytest.fixture
def generate(capsys):
    """Returns what the command has written if it succeeds, and otherwise its message."""

    def run(folder, *flags, status=0):
        capsys.readouterr()
        flags = ["--model", str(folder), "--max-new-tokens", "8", "--drafting", "off", *flags]
        assert main(["generate", "a b", *flags]) == status
        return capsys.readouterr()[status]

    return run


def test_a_checkpoint_without_a_tokenizer_gets_its_backbones(folders, generate):
    stock, int4 = folders
    expected = generate(stock, "--weights", "int4")
    assert generate(int4) == expected
    shutil.rmtree(stock)
    assert re.search(r"holds no tokenizer, .*stock.*tokenizer\.save_pretrained", generate(int4, status=1))
    make_tokenizer().save_pretrained(int4)
    assert generate(int4) == expected


def test_so_does_one_that_was_made_from_a_gguf_file(generate, tmp_path):
    write(path := tmp_path / "model.gguf", "llama", rounded(Type.Q8_0))
    TiDARForCausalLM.from_backbone(path).save_pretrained(tmp_path / "saved")
    assert generate(tmp_path / "saved", "--raw") == generate(path, "--raw")


def test_a_missing_or_damaged_tokenizer_is_named(folders, generate, tmp_path):
    stock, _ = folders
    os.truncate(stock / "tokenizer.json", 100)
    assert "tokenizer.json is cut short or damaged" in generate(stock, status=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (stock / name).unlink()
        assert "holds no tokenizer" in generate(stock, status=1)
    for family in ("qwen2", "gpt2", "gemma3_text"):  # For these, Transformers makes a tokenizer without tokens.
        stock_model(family).config.save_pretrained(tmp_path / family)
        assert "holds no tokenizer" in generate(tmp_path / family, status=1)
    convert().save_pretrained(tmp_path / "checkpoint")
    assert "holds no tokenizer" in generate(tmp_path / "checkpoint", status=1)


def test_a_file_that_is_cut_short_is_named(folders, generate, tmp_path):
    stock, int4 = folders
    AutoModel.from_pretrained(int4).save_drafter(tmp_path / "drafter")
    for path in (tmp_path / "drafter/drafter.safetensors", int4 / "model.safetensors", stock / "model.safetensors"):
        for size in (path.stat().st_size - 1, 20):
            os.truncate(path, size)
            assert f"{path} is cut short or damaged" in generate(path.parent, status=1)


def test_a_missing_or_misshapen_part_of_a_weight_is_named(folders):
    _, int4 = folders
    whole = {name: tensor.clone() for name, tensor in load_file(int4 / "model.safetensors").items()}
    parts = [f"{WEIGHT}.{part}" for part in ("int4", "numbers", "column_scales")]

    def without(*names):
        return {name: tensor for name, tensor in whole.items() if name not in names}

    damaged = [without(*parts), without(parts[0]) | {f"{WEIGHT}.int3": whole[parts[0]]}]
    for name in parts:
        tensor = whole[name]
        changes = tensor[:-1], tensor[..., :1], tensor.repeat_interleave(2, -1), tensor[None], tensor.double()
        damaged += [without(name), *(whole | {name: changed.contiguous()} for changed in changes)]
    for tensors in damaged:
        (int4 / "model.safetensors").unlink()
        save_file(tensors, int4 / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError, match=f"is damaged: .*{WEIGHT}"):
            AutoModel.from_pretrained(int4)
