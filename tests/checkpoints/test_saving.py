"""A save replaces only what an earlier save of ours wrote, and a failed one changes nothing."""

import json
import resource
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from processes import run_on_two_processes
from safetensors import SafetensorError
from safetensors.torch import save_file
from tiny import convert, make_tokenizer, stock_model
from transformers import AutoModel

from modeling_tidar.cli import main

SAVES = ["save_pretrained", "save_drafter"]
# In the manner of formats 1 to 3, without checksums.
OLD_CODE = {
    "modeling_tidar.py": "from .checks import check_choice\nfrom .engine_row import (\n Row)\nclass TiDARForCausalLM:",
    "checks.py": "def check_choice(): ...",
    "engine_row.py": "from .layout import Layout\nclass Row: ...",
}


@pytest.fixture
def model():
    return convert(freeze_backbone=True, drafter_rank=2)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(save, folder, name):
    before, changed = contents(folder), folder.stat().st_mtime_ns
    with pytest.raises(FileExistsError, match=name):
        save(folder)
    assert (contents(folder), folder.stat().st_mtime_ns) == (before, changed)


def assert_holds(folder, model):
    torch.testing.assert_close(AutoModel.from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("over_a_save", [False, True])
def test_no_file_of_the_users_is_replaced(model, tmp_path, over_a_save):
    model.save_pretrained(tmp_path / "ours")
    # Beside our config, a damaged file of weights or of settings is taken for ours.
    for name in [name for name in contents(tmp_path / "ours") if not over_a_save or name.endswith(".py")]:
        folder = tmp_path / f"with {name}"
        shutil.copytree(tmp_path / "ours", folder) if over_a_save else folder.mkdir()
        with (folder / name).open("a") as file:
            file.write("# my work\n")
        assert_refused(model.save_pretrained, folder, name)


@pytest.mark.parametrize("lines_cut", [0, 1])
def test_code_that_was_edited_at_its_top_is_not_replaced(model, tmp_path, lines_cut):
    model.save_pretrained(tmp_path)
    lines = (tmp_path / "modeling_tidar_standalone.py").read_text().splitlines(keepends=True)
    (tmp_path / "modeling_tidar_standalone.py").write_text("".join(["# my work\n", *lines[lines_cut:]]))
    assert_refused(model.save_pretrained, tmp_path, "modeling_tidar_standalone.py")


def test_a_copy_of_our_code_under_another_name_stays(model, tmp_path):
    model.save_pretrained(tmp_path)
    shutil.copy(tmp_path / "modeling_tidar_standalone.py", tmp_path / "backup.py")
    before = contents(tmp_path)
    model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_clone_with_other_line_ends_and_linked_weights_is_replaced_and_the_links_target_stays(model, tmp_path):
    convert(freeze_backbone=True, drafter_rank=3).save_pretrained(clone := tmp_path / "clone")
    for path in (*clone.glob("*.py"), *clone.glob("*.json")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    blob = (clone / "model.safetensors").rename(tmp_path / "blob")
    (clone / "model.safetensors").symlink_to(blob)
    before = blob.read_bytes()
    model.save_pretrained(clone)
    assert_holds(clone, model)
    assert blob.read_bytes() == before


@pytest.mark.parametrize("beside_ours", [False, True])
def test_a_stock_adapter_whose_model_has_a_backbone_too_is_not_replaced(model, tmp_path, beside_ours):
    if beside_ours:
        model.save_pretrained(tmp_path)
    name = "base_model.model.backbone.layers.0.mixer.in_proj.lora_A.weight"  # As PEFT names one of Mamba 2's.
    save_file({name: torch.ones(2, 2)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    before = contents(tmp_path)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(FileExistsError, match="adapter_model"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_drafter_does_not_take_the_config_of_a_variant(model, tmp_path):
    model.save_pretrained(tmp_path, variant="other")
    assert_refused(model.save_drafter, tmp_path, "whole model")


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", ["stock", "stock over ours", "another tidar", "settings", "list", "text"])
def test_another_config_is_not_replaced(model, tmp_path, save, kind):
    if kind in ("stock over ours", "text"):
        getattr(model, save)(tmp_path)
    if kind.startswith("stock"):
        stock_model().save_pretrained(tmp_path)
    else:
        texts = {"another tidar": '{"model_type": "tidar"}', "settings": '{"rate": 1}', "list": "[]", "text": "# mine"}
        (tmp_path / "config.json").write_text(texts[kind])
    assert_refused(getattr(model, save), tmp_path, "config.json")


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
@pytest.mark.parametrize("beside_ours", [False, True])
def test_another_models_weights_are_not_replaced_or_deleted(model, tmp_path, shard_size, beside_ours):
    stock_model().save_pretrained(tmp_path / "stock", max_shard_size=shard_size)
    model.save_drafter(tmp_path / "folder") if beside_ours else (tmp_path / "folder").mkdir()
    for path in (tmp_path / "stock").glob("model*"):
        shutil.copy(path, tmp_path / "folder")
    assert_refused(model.save_pretrained, tmp_path / "folder", "safetensors")


def test_a_save_replaces_the_earlier_one_and_leaves_the_rest(model, tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "used")
    for name in ("README.md", "checks.py", "layout.py"):
        (tmp_path / "used" / name).write_text("# my work\n")
    users = contents(tmp_path / "used")
    for step, size in enumerate(("1GB", "100KB", "200KB", "1GB")):
        model.drafter.mask_embeddings.weight.data += 1
        for folder in (tmp_path / "used", tmp_path / str(step)):
            model.save_pretrained(folder, max_shard_size=size)
        assert contents(tmp_path / "used") == users | contents(tmp_path / str(step))
    assert_holds(tmp_path / "used", model)


def test_a_variant_lies_beside_the_other_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path, variant="other")
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {"model.safetensors", "model.other.safetensors"}


def test_an_adapter_is_saved_again(model, tmp_path):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    first = contents(tmp_path)["adapter_model.safetensors"]
    model.backbone.model.layers[0].self_attn.q_proj.lora_B.default.weight.data += 1
    model.save_pretrained(tmp_path)
    assert contents(tmp_path)["adapter_model.safetensors"] != first


def with_old_code(model, folder, code):
    model.save_pretrained(folder)
    for path in folder.glob("*.py"):
        path.unlink()
    config = folder / "config.json"
    config.write_text(config.read_text().replace("modeling_tidar_standalone.", "modeling_tidar."))
    for name, text in code.items():
        (folder / name).write_text(text)
    return folder


def test_old_code_without_checksums_is_set_aside_and_the_users_stays(model, tmp_path):
    users = {"layout.py": "# my work, where ours was", "train.py": "from .checks import check_choice"}
    old = with_old_code(model, tmp_path / "old", OLD_CODE | users)
    with pytest.warns(UserWarning, match="is now in") as warned:
        (loaded := AutoModel.from_pretrained(old)).save_pretrained(old)
    loaded.save_pretrained(tmp_path / "new")
    (aside,) = old.glob("_*")
    assert str(aside) in str(warned[0].message)
    assert {name: data.decode() for name, data in contents(aside).items()} == OLD_CODE
    shutil.rmtree(aside)
    assert contents(old) == contents(tmp_path / "new") | {name: text.encode() for name, text in users.items()}


@pytest.mark.parametrize("edited", [None, *OLD_CODE])
def test_the_code_of_format_4_goes_unless_it_was_edited(model, tmp_path, edited):
    stamp = "# Written by modeling-tidar. A later save replaces this file, unless it has changed. Checksum: "
    code = {name: f"{stamp}{zlib.crc32((name + text).encode()):08x}\n{text}" for name, text in OLD_CODE.items()}
    if edited:
        code[edited] += "\n# my work\n"
    old = with_old_code(model, tmp_path / "old", code)
    if edited:
        assert_refused(model.save_pretrained, old, edited)
    else:
        for folder in (old, tmp_path / "new"):
            model.save_pretrained(folder)
        assert contents(old) == contents(tmp_path / "new")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize("size", [0, 100])
def test_a_damaged_save_can_be_replaced(model, tmp_path, name, size):
    model.save_pretrained(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
    (tmp_path / "_unfinished-save").mkdir()
    (tmp_path / "_unfinished-save/model-00001-of-00002.safetensors").touch()
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model)
    assert not [*tmp_path.glob("_*"), *tmp_path.glob("model-*")]


@pytest.fixture
def full_disk():
    """Returns what limits the size of new files until the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("room", [1000, 50_000])
def test_a_save_on_a_full_disk_leaves_the_old_one(model, tmp_path, capsys, full_disk, save, room):
    getattr(model, save)(tmp_path)
    before, other = contents(tmp_path), convert(freeze_backbone=True, drafter_rank=3)
    full_disk(room)
    with pytest.raises((OSError, SafetensorError)):
        getattr(other, save)(tmp_path)
    full_disk(resource.RLIM_INFINITY)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("just_after_a_move", [False, True])
@pytest.mark.parametrize("moves", [0, 1, 2, 7, 11])
def test_a_save_that_is_interrupted_between_two_files_is_undone(model, tmp_path, monkeypatch, moves, just_after_a_move):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    before, replace, left = contents(tmp_path), Path.replace, iter([True] * moves + [False])

    def interrupted(source, target):
        if not next(left, True):
            if just_after_a_move:
                replace(source, target)
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_at_no_moment_does_a_folder_mix_the_shards_of_two_saves(model, tmp_path, monkeypatch):
    """A process that is killed cannot undo anything, and such a mix would load."""
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    old, replace, ages = {path.stat().st_ino for path in tmp_path.glob("model-*")}, Path.replace, set()

    def watched(source, target):
        ages.add(frozenset(path.stat().st_ino in old for path in tmp_path.glob("model-*")))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(old) > 1 and frozenset({True}) in ages and frozenset({True, False}) not in ages


def test_a_failed_export_can_be_run_again(model, tmp_path, capsys, full_disk):
    model.save_pretrained(tmp_path / "run")
    make_tokenizer().save_pretrained(tmp_path / "run")
    command = ["export", str(tmp_path / "run"), str(tmp_path / "out"), "--vllm"]
    full_disk(50_000)
    status = main(command)
    full_disk(resource.RLIM_INFINITY)
    assert (status, contents(tmp_path / "out"), main(command)) == (1, {}, 0)
    before = contents(tmp_path / "out")
    assert (main(command), contents(tmp_path / "out")) == (1, before)


def test_a_checkpoints_config_names_no_folder_and_its_drafter_still_finds_the_backbone(tmp_path):
    stock_model().save_pretrained(tmp_path / "private")
    model = type(convert()).from_backbone(tmp_path / "private", freeze_backbone=True)
    model.save_pretrained(tmp_path / "run")
    assert [name for name, data in contents(tmp_path / "run").items() if str(tmp_path).encode() in data] == [
        "_local_sources.json"
    ]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "drafter"), "--drafter"]) == 0
    assert_holds(tmp_path / "drafter", model)
    convert(freeze_backbone=True).save_pretrained(tmp_path / "run")
    assert AutoModel.from_pretrained(tmp_path / "run").config.backbone_source is None
    assert json.loads((tmp_path / "drafter/config.json").read_text())["backbone_source"]["name"].endswith("private")


SHARDED = """
import os, pytest, torch
from processes import choose_fsdp_on_a_cpu
from tiny import rows, trainer
from transformers import AutoModel
from transformers.distributed import DistributedConfig

model = AutoModel.from_pretrained("start", distributed_config=DistributedConfig(fsdp_size=2))
with pytest.raises(FileExistsError):
    model.save_pretrained("taken")
for _ in range(2):
    model.save_pretrained("gathered")
    assert os.path.exists("gathered/modeling_tidar_standalone.py") and not os.path.exists("gathered/_unfinished-save")
    model.save_pretrained("pieces", distributed_checkpoint=True)
choose_fsdp_on_a_cpu()
run = trainer(AutoModel.from_pretrained("start"), "trained", rows(), fsdp=True, learning_rate=1e-4)
run.train()
run.save_model()
"""


def test_two_processes_save_and_train_a_float32_drafter_over_a_sharded_bfloat16_backbone(tmp_path):
    model = convert(freeze_backbone=True, dtype="bfloat16")
    model.save_pretrained(tmp_path / "start")
    stock_model().save_pretrained(tmp_path / "taken")
    (tmp_path / "run.py").write_text(SHARDED)
    run_on_two_processes("run.py", folder=tmp_path)
    assert_holds(tmp_path / "gathered", model)
    assert len(list((tmp_path / "pieces").rglob("shard-*.safetensors"))) == 2
    trained = AutoModel.from_pretrained(tmp_path / "trained")
    step = (trained.drafter.mask_embeddings.weight - model.drafter.mask_embeddings.weight).abs()
    assert trained.dtype == torch.bfloat16 and 0 < step.median() < 1e-4  # Less than bfloat16 can tell.
