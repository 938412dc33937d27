"""A drafter travels as a LoRA adapter does: it finds its backbone, and may go onto a relative of it."""

import json
import shutil

import pytest
import torch
from checkpoints.format_1.make import HERE
from hub_server import Hub
from processes import run_against
from tiny import make_tokenizer, stock_model
from transformers import AutoModel, AutoModelForCausalLM

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

PROMPT, OPTIONS = torch.tensor([[1, 2, 3]]), {"max_new_tokens": 20, "drafting": "tree", "draft_lookup": False}
FROM_THE_HUB = """
import os, pytest, torch
from transformers import AutoModelForCausalLM
from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

def rank(model):
    return model.config.drafter_rank

pinned = TiDARForCausalLM.from_backbone("me/stock", revision="old", freeze_backbone=True, drafter_rank=3)
pinned.push_drafter("me/pinned")
found = AutoModelForCausalLM.from_pretrained("me/pinned", cache_dir="fresh")
torch.testing.assert_close(found.state_dict(), pinned.state_dict())

assert rank(AutoModelForCausalLM.from_pretrained("me/drafter")) == 4
assert rank(AutoModelForCausalLM.from_pretrained("me/drafter", local_files_only=True)) == 4
assert rank(AutoModelForCausalLM.from_pretrained("me/drafter", revision="small")) == 1
assert rank(AutoModelForCausalLM.from_pretrained("me/drafter", subfolder="more")) == 2
assert rank(TiDARForCausalLM.from_backbone("me/stock", drafter="me/drafter", drafter_revision="small")) == 1
assert rank(TiDARForCausalLM.from_backbone("me/stock", drafter="me/drafter", drafter_subfolder="more")) == 2

for name in ("me/closed", "me/half-closed"):
    with pytest.raises(PermissionError, match=f"{name}.*403"):
        TiDARForCausalLM.from_backbone("me/stock", drafter=name)
with pytest.raises(PermissionError, match="403"):
    AutoModelForCausalLM.from_pretrained("me/half-closed")

TiDARForCausalLM.from_pretrained("drafter").push_drafter("me/homeless")
with pytest.raises(ValueError, match="does not say where its backbone is"):
    AutoModelForCausalLM.from_pretrained("me/homeless")

os.mkdir("me")
assert main(["--traceback", "generate", "a b", "--model", "me/drafter", "--max-new-tokens", "3"]) == 0
with pytest.raises(PermissionError, match="403"):
    main(["--traceback", "generate", "a b", "--model", "me/closed"])
with pytest.raises(FileNotFoundError, match="No such folder: me/missing"):
    main(["--traceback", "generate", "a b", "--model", "me/missing"])
"""


@pytest.fixture
def model(guesser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guesser.to_backbone().save_pretrained("stock")
    make_tokenizer().save_pretrained("stock")
    model = TiDARForCausalLM.from_backbone("stock", freeze_backbone=True, block_size=4, drafter_rank=4)
    model.drafter.load_state_dict(guesser.drafter.state_dict())
    model.save_drafter("drafter")
    return model


def forwards(model):
    output = model.generate(PROMPT, return_dict_in_generate=True, **OPTIONS)
    assert torch.equal(output.sequences, model.backbone.generate(PROMPT, max_new_tokens=20))
    return output.draft_stats.forwards


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForCausalLM, TiDARForCausalLM])
def test_a_drafter_finds_its_backbone_from_anywhere(model, tmp_path, monkeypatch, loader):
    monkeypatch.chdir(tmp_path.parent)
    loaded, info = loader.from_pretrained(tmp_path / "drafter", output_loading_info=True)
    assert not any(info.values())
    assert forwards(loaded) == forwards(model) < 15
    other = loader.from_pretrained(tmp_path / "drafter", dtype=torch.bfloat16, attn_implementation="eager", alpha=2.0)
    assert (other.dtype, other.backbone.config._attn_implementation, other.config.alpha) == (torch.bfloat16, "eager", 2)


def test_the_commands_take_a_drafter_as_the_model(model, capsys):
    assert main(["generate", "a b", "--model", "drafter", "--max-new-tokens", "9"]) == 0
    assert main(["generate", "a b", "--model", "stock", "--max-new-tokens", "9", "--drafting", "off"]) == 0
    assert main(["generate", "a b", "--model", ".", "--drafter-subfolder", "drafter", "--max-new-tokens", "9"]) == 0
    first, second, third = capsys.readouterr().out.splitlines()
    assert first == second == third
    assert main(["export", "drafter", "exported"]) == 0


def test_a_backbone_that_has_gone_is_named(model, tmp_path):
    shutil.move("stock", "moved")
    with pytest.raises(FileNotFoundError, match=r"Cannot find '.*stock', the backbone of the drafter 'drafter'"):
        AutoModel.from_pretrained("drafter")
    assert forwards(TiDARForCausalLM.from_backbone("moved", drafter="drafter")) < 15


def test_a_drafters_files_run_no_code(model, tmp_path):
    (tmp_path / "stock/own.py").write_text("open('ran', 'w')")
    edit_config(tmp_path / "stock", model_type="own", auto_map={"AutoConfig": "own.Config"})
    source = {"name": str(tmp_path / "stock"), "trust_remote_code": "true"}
    edit_config(tmp_path / "drafter", backbone_source=source, trust_remote_code=True)
    for trusts in (None, True):
        with pytest.raises(ValueError, match="custom code"):
            AutoModel.from_pretrained("drafter", trust_remote_code=trusts)
    assert not (tmp_path / "ran").exists()


def test_a_drafter_in_format_1_finds_the_backbone_that_it_names(tmp_path):
    AutoModel.from_pretrained(HERE / "llama").to_backbone().save_pretrained(tmp_path / "stock")
    shutil.copytree(HERE / "drafter", tmp_path / "drafter")
    text_config = json.loads((HERE / "drafter/config.json").read_text())["text_config"]
    edit_config(tmp_path / "drafter", text_config=text_config | {"_name_or_path": str(tmp_path / "stock")})
    loaded = (AutoModel.from_pretrained(folder).state_dict() for folder in (tmp_path / "drafter", HERE / "llama"))
    torch.testing.assert_close(*loaded)


def test_a_relative_takes_a_drafter_when_asked(model):
    relative = model.to_backbone()
    for weight in relative.parameters():
        step = weight.detach().abs().max() / 15
        weight.data = (weight.data / step).round() * step
    with pytest.raises(ValueError, match="strict_drafter=False"):
        TiDARForCausalLM.from_backbone(relative, drafter="drafter")
    assert forwards(TiDARForCausalLM.from_backbone(relative, drafter="drafter", strict_drafter=False)) < 15
    with pytest.raises(ValueError, match="num_hidden_layers=2, not 1"):
        TiDARForCausalLM.from_backbone(stock_model(num_hidden_layers=1), drafter="drafter", strict_drafter=False)
    relative.save_pretrained("stock")
    command = ["generate", "a b", "--max-new-tokens", "3", "--model"]
    for names in (["drafter"], ["stock", "--drafter", "drafter"]):
        assert (main(command + names), main([*command, *names, "--no-strict-drafter"])) == (1, 0)


def test_drafters_load_from_the_hub(model, tmp_path):
    def files(folder, prefix=""):
        return {prefix + path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    def drafter(rank, prefix=""):
        TiDARForCausalLM.from_backbone("stock", freeze_backbone=True, drafter_rank=rank).save_drafter("own")
        edit_config(tmp_path / "own", backbone_source={"name": "me/stock"})
        return files("own", prefix)

    stock_model().save_pretrained("old")
    with Hub() as hub:
        hub.repos |= {"me/stock": files("stock"), "me/stock@old": files("old"), "me/drafter@small": drafter(1)}
        hub.repos |= dict.fromkeys(("me/drafter", "me/closed", "me/half-closed"), drafter(4) | drafter(2, "more/"))
        hub.refused = {"me/closed": 403, "me/half-closed/drafter.safetensors": 403}
        run_against(hub, FROM_THE_HUB, tmp_path)
    source = json.loads(hub.repos["me/pinned"]["config.json"])["backbone_source"]
    assert source == {"name": "me/stock", "revision": hub.commit_of("me/stock@old")}
    assert str(tmp_path).encode() not in hub.repos["me/homeless"]["config.json"]
