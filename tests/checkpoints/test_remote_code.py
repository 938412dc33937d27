"""The code that a checkpoint carries: where the package is missing, where it is installed, and in a later save."""

import ast
import importlib.util
import json
import sys
from pathlib import Path

import pytest
from carried import WITHOUT_THE_PACKAGE, as_standalone, standalone
from processes import run_python
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, convert, counter, counting, noise, stock_model
from torch.testing import assert_close
from transformers import AutoModel

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.checkpoints.carried_code import CODE_FILES
from modeling_tidar.configuration_tidar import FORMAT_VERSION

MODEL_FILE = "modeling_tidar_standalone.py"
ALONE = """
import torch
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments
for auto in (AutoModel, AutoModelForCausalLM):
    model = auto.from_pretrained("saved", trust_remote_code=True)
    output = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=17, drafting="tree", return_dict_in_generate=True)
    print([output.sequences.tolist(), output.draft_stats.forwards])
data = [{"input_ids": [4, 5, 9], "labels": [4, 5, 9]}]
Trainer(model, TrainingArguments("run", max_steps=1, use_cpu=True), train_dataset=data).train()
for folder in ("again", "again", "saved"):
    model.save_pretrained(folder)
"""
# It runs in the checkpoint's folder, whose files then come first on Python's path.
BESIDE_THE_PACKAGE = """
import os, sys, torch
from transformers import AutoConfig, AutoModelForCausalLM
config = AutoConfig.from_pretrained(".", trust_remote_code=True)
assert "modeling_tidar" not in sys.modules
model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True, alpha=0.5, attn_implementation="eager")
import modeling_tidar
for loaded in (model, modeling_tidar.TiDARForCausalLM.from_pretrained(".", config=config)):
    assert (type(loaded), type(loaded.config)) == (modeling_tidar.TiDARForCausalLM, modeling_tidar.TiDARConfig)
assert (model.config.alpha, model.backbone.config._attn_implementation, model.name_or_path) == (0.5, "eager", ".")
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=9, return_dict_in_generate=True).draft_stats.runner)
model.config.alpha = 1.0
model.save_pretrained("../again")
"""
SUBCLASS = """
import modeling_tidar
class Mine(modeling_tidar.TiDARForCausalLM):
    pass
"""


def files_in(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def settings_of(config):
    """Leaves out where the model was loaded from, which a save keeps out of config.json."""
    settings = config.to_dict() | {"_name_or_path": None, "backbone_source": None}
    return settings | {"text_config": settings["text_config"] | {"_name_or_path": None}}


def test_it_is_two_files_that_need_only_torch_and_transformers(tmp_path):
    convert().save_pretrained(tmp_path)
    code = files_in(tmp_path, "*.py")
    assert code.keys() == {MODEL_FILE, "configuration_tidar.py"}
    nodes = [node for text in code.values() for node in ast.walk(ast.parse(text))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    others = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert others == {"torch", "transformers", "configuration_tidar", "modeling_tidar"}
    assert standalone.FORMAT_VERSION == FORMAT_VERSION == standalone.installed_format_version()


def test_without_the_package_it_drafts_trains_and_saves(tmp_path):
    (model := counter()).save_pretrained(tmp_path / "saved")
    code = files_in(tmp_path / "saved", "*.py")
    printed = run_python("-c", WITHOUT_THE_PACKAGE + ALONE, folder=tmp_path)
    assert [json.loads(line) for line in printed.splitlines()[:2]] == [[counting(1, 20).tolist(), 6]] * 2
    for name in ("run/checkpoint-1", "again", "saved"):
        assert files_in(tmp_path / name, "*.py") == code and not list((tmp_path / name).glob("_*"))
        trained = AutoModel.from_pretrained(tmp_path / name)
        assert not trained.drafter.mask_embeddings.weight.equal(model.drafter.mask_embeddings.weight)
    model.save_pretrained(tmp_path / "again")


def test_where_the_package_is_installed_it_takes_over(tmp_path):
    counter().save_pretrained(tmp_path / "saved")
    assert run_python("-c", BESIDE_THE_PACKAGE, folder=tmp_path / "saved").split() == ["native"]
    assert files_in(tmp_path / "again").keys() == files_in(tmp_path / "saved").keys()
    assert files_in(tmp_path / "again", "*.py") == files_in(tmp_path / "saved", "*.py")
    first, second = (TiDARForCausalLM.from_pretrained(tmp_path / name).config for name in ("saved", "again"))
    assert settings_of(first) == settings_of(second)


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({}, 0),
        ({"modeling_tidar/recipes/small.yaml": ""}, 0),
        ({"modeling_tidar.py": "", "configuration_tidar.py": "FORMAT_VERSION = 99\n"}, 0),
        ({"modeling_tidar/__init__.py": "1 / 0", "modeling_tidar/configuration_tidar.py": "FORMAT_VERSION = 4\n"}, 4),
    ],
    ids=["none", "what an install left", "a checkpoint as the working folder", "an older release"],
)
def test_only_a_package_that_reads_the_format_is_imported(tmp_path, monkeypatch, files, version):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    finder = importlib.machinery.PathFinder
    monkeypatch.setattr("importlib.util.find_spec", lambda name: finder.find_spec(name, [str(tmp_path)]))
    assert standalone.installed_format_version() == version
    spec = importlib.util.spec_from_file_location(standalone.__name__, standalone.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.TiDARForCausalLM is not TiDARForCausalLM


@pytest.mark.parametrize("family", FAMILIES)
def test_a_save_by_one_is_the_save_by_the_other(tmp_path, family):
    stock_model(family).bfloat16().save_pretrained(tmp_path / "stock")
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True, drafter_rank=2, d_input=3)
    alone = as_standalone(model, tmp_path / "package")
    assert_close(alone.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [weight.requires_grad for weight in alone.parameters()] == [w.requires_grad for w in model.parameters()]
    assert type(alone.to_backbone()) is type(model.backbone)
    alone.save_pretrained(tmp_path / "alone")
    assert files_in(tmp_path / "alone", "*.safetensors") == files_in(tmp_path / "package", "*.safetensors")
    first, second = (TiDARForCausalLM.from_pretrained(tmp_path / saver) for saver in ("package", "alone"))
    assert first.generation_config == second.generation_config
    assert settings_of(first.config) == settings_of(second.config) == settings_of(TiDARConfig.adopted(alone.config))
    assert str(tmp_path) not in (tmp_path / "alone/config.json").read_text()


def test_a_float32_drafter_beside_a_backbone_that_trains_in_half_precision_stays_so(tmp_path):
    model = convert(dtype="bfloat16", drafter_rank=2)
    model.drafter.float()
    assert_close(as_standalone(model, tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_new_weights_start_as_no_change_and_a_lost_one_is_an_error(tmp_path):
    model, ids = convert(), noise(1, 9)
    alone = as_standalone(model, tmp_path, drafter_rank=2, previous_token_head=True)
    assert_close(alone(ids, labels=ids).loss, model(ids, labels=ids).loss)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["backbone.model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the tensor backbone\.model\.norm\.weight"):
        standalone.TiDARForCausalLM.from_pretrained(tmp_path)


def test_what_only_the_package_can_do_says_so(tmp_path):
    alone = as_standalone(convert(), tmp_path)
    with pytest.warns(UserWarning, match="needs the package"):
        assert alone.optimize_for_generation() is alone
    with pytest.raises(ValueError, match="needs the package"):
        alone.optimize_for_generation(weights="int4")
    for method in (alone.from_backbone, alone.save_drafter, alone.push_drafter):
        with pytest.raises(ImportError, match="needs the package"):
            method("name")


def test_a_save_without_the_package_sets_other_code_aside(tmp_path):
    alone = as_standalone(convert(), tmp_path / "first")
    alone.save_pretrained(folder := tmp_path / "second")
    for name in CODE_FILES:
        (folder / name).write_text("# my work\n")
    with pytest.warns(UserWarning, match="is now in .*_earlier-code-"):
        alone.save_pretrained(folder)
    (aside,) = folder.glob("_*")
    assert files_in(aside) == dict.fromkeys(CODE_FILES, b"# my work\n")
    assert (folder / MODEL_FILE).read_text() == Path(standalone.__file__).read_text()


def test_a_users_subclass_is_copied_too_and_a_changed_copy_is_set_aside(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(SUBCLASS)
    monkeypatch.syspath_prepend(tmp_path)
    model, saved = __import__("my_model").Mine.from_backbone(stock_model()), tmp_path / "saved"
    for _ in range(2):
        model.save_pretrained(saved)
    assert not list(saved.glob("_*"))
    (saved / "my_model.py").write_text(SUBCLASS + "# My edit.\n")
    with pytest.warns(UserWarning, match="is now in .*_earlier-code-"):
        model.save_pretrained(saved)
    assert (saved / "my_model.py").read_text() == SUBCLASS
    assert [files_in(aside) for aside in saved.glob("_*")] == [{"my_model.py": f"{SUBCLASS}# My edit.\n".encode()}]

    (tmp_path / "other").mkdir()
    (tmp_path / "other/my_model.py").write_text("# Another script.")
    with pytest.raises(FileExistsError, match=r"my_model\.py"):
        model.save_pretrained(tmp_path / "other")
    assert files_in(tmp_path / "other") == {"my_model.py": b"# Another script."}

    load = "import transformers as t; print(type(t.AutoModelForCausalLM.from_pretrained('.', trust_remote_code=True)))"
    assert "Mine" in run_python("-c", load, folder=saved)
