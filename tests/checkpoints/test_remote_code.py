"""The copy of the code that a checkpoint carries."""

import ast
import json
import sys

import torch
from processes import run_python

BESIDE_THE_PACKAGE = """
import json, torch, transformers, modeling_tidar
torch.compiler.set_stance("force_eager")
def show(model):
    output = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=20, drafting="tree", return_dict_in_generate=True)
    print(json.dumps([output.sequences.tolist(), output.draft_stats.runner]))
ours = modeling_tidar.TiDARForCausalLM.from_pretrained("saved").optimize_for_generation()
ours.generation_config.runner = "compiled"
registered = dict(transformers.AttentionInterface())
remote = transformers.dynamic_module_utils.get_class_from_dynamic_module("modeling_tidar.TiDARForCausalLM", "saved")
remote = remote.from_pretrained("saved").optimize_for_generation()
assert type(remote) is not type(ours)
assert all(transformers.AttentionInterface()[name] is function for name, function in registered.items())
show(ours), show(remote)
remote.save_pretrained("again")
"""
SUBCLASS = """
import modeling_tidar
class Mine(modeling_tidar.TiDARForCausalLM):
    pass
"""


def code_in(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def test_the_copy_is_flat_and_needs_only_torch_and_transformers(guesser, tmp_path):
    type(guesser).register_for_auto_class("AutoModelForCausalLM")
    guesser.save_pretrained(tmp_path)
    code = code_in(tmp_path)
    allowed = {*sys.stdlib_module_names, "torch", "transformers", "huggingface_hub", "safetensors", "tqdm", "numpy"}
    for node in (node for text in code.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1 and f"{node.module}.py" in code
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed
    assert "engine_engine.py" in code
    assert not [name for name in code if name.startswith(("cli", "bench", "training", "data"))]


def test_a_checkpoints_code_leaves_the_installed_package_alone_and_saves_itself(guesser, tmp_path):
    guesser.save_pretrained(tmp_path / "saved")
    printed = run_python("-c", BESIDE_THE_PACKAGE, folder=tmp_path)
    expected = guesser.backbone.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=20)
    assert list(map(json.loads, printed.splitlines())) == [[expected.tolist(), "compiled"]] * 2
    assert code_in(tmp_path / "again") == code_in(tmp_path / "saved")


def test_a_users_subclass_is_copied_too(guesser, tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(SUBCLASS)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("my_model").Mine.from_backbone(guesser.backbone).save_pretrained(tmp_path / "saved")
    assert code_in(tmp_path / "saved")["my_model.py"] == SUBCLASS
    assert (
        json.loads((tmp_path / "saved/config.json").read_text())["auto_map"]["AutoModelForCausalLM"] == "my_model.Mine"
    )
