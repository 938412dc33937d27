"""The copy of the code that a checkpoint carries."""

import ast
import builtins
import json
import symtable
import sys
from collections import Counter

import pytest
import torch
from processes import run_python

from modeling_tidar.checkpoints.saving import standalone_code

BESIDE_THE_PACKAGE = """
import copy, importlib.util, pytest, torch, transformers, modeling_tidar
ours, ids = modeling_tidar.TiDARForCausalLM.from_pretrained("saved").train(), torch.tensor([[1, 2, 3, 4, 5]])
expected = ours(ids, labels=ids).loss
registered = dict(transformers.AttentionInterface())
remote = transformers.dynamic_module_utils.get_class_from_dynamic_module("modeling_tidar.TiDARForCausalLM", "saved")
remote = remote.from_pretrained("saved").train()
assert not isinstance(remote, type(ours).__base__)
torch.testing.assert_close(remote(ids, labels=ids).loss, expected)
assert all(transformers.AttentionInterface()[name] is function for name, function in registered.items())
with pytest.warns(UserWarning, match="need the package"):
    remote.eval().optimize_for_generation()
for method in (remote.from_backbone, remote.save_drafter, remote.push_drafter):
    with pytest.raises(ImportError, match="need the package"):
        method("name")
output = remote.generate(ids[:, :3], max_new_tokens=20, drafting="tree", return_dict_in_generate=True)
assert output.draft_stats.runner == "plain" and output.draft_stats.forwards < 20
print(output.sequences.tolist())
if importlib.util.find_spec("peft"):
    import peft
    stock = peft.get_peft_model(ours.to_backbone(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    stock.save_pretrained("adapter")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(remote), "adapter")
    torch.testing.assert_close(adapted(ids).logits, stock(ids).logits)
for folder in ("again", "again", "saved"):
    remote.save_pretrained(folder)
"""
SUBCLASS = """
import modeling_tidar
class Mine(modeling_tidar.TiDARForCausalLM):
    pass
"""


def code_in(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def test_the_copy_is_short_and_flat_and_needs_only_torch_and_transformers(guesser, tmp_path):
    type(guesser).register_for_auto_class("AutoModelForCausalLM")
    guesser.save_pretrained(tmp_path)
    code = code_in(tmp_path)
    allowed = {*sys.stdlib_module_names, "torch", "transformers", "huggingface_hub", "safetensors", "tqdm", "numpy"}
    for node in (node for text in code.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1 and f"{node.module}.py" in code
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed
    assert len(code) <= 15


def names_bound_by(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = getattr(node, "targets", None) or [node.target]
        return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []


def globals_read(table):
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(globals_read, table.get_children()))


def test_each_name_in_a_file_of_the_copy_stands_for_one_thing():
    """The modules of a folder share a file. If two of them define one name, rename one."""
    for file, text in standalone_code().items():
        bound = Counter(name for node in ast.parse(text).body for name in names_bound_by(node))
        assert [name for name, count in bound.items() if count > 1] == [], file
        table = symtable.symtable(text, file, "exec")
        defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
        assert globals_read(table) - defined - {*dir(builtins), "__file__"} == set(), file


def test_a_checkpoints_code_trains_drafts_and_saves_itself_beside_the_package(guesser, tmp_path):
    guesser.save_pretrained(tmp_path / "saved")
    code, printed = code_in(tmp_path / "saved"), run_python("-c", BESIDE_THE_PACKAGE, folder=tmp_path)
    assert json.loads(printed) == guesser.backbone.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=20).tolist()
    assert code_in(tmp_path / "again") == code_in(tmp_path / "saved") == code


def test_a_users_subclass_is_copied_too(guesser, tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(SUBCLASS)
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("my_model").Mine.from_backbone(guesser.backbone)
    for text in (SUBCLASS, SUBCLASS + "# A change.\n"):
        (tmp_path / "my_model.py").write_text(text)
        model.save_pretrained(tmp_path / "saved")
        assert code_in(tmp_path / "saved")["my_model.py"] == text
    (tmp_path / "other").mkdir()
    (tmp_path / "other/my_model.py").write_text("# Another script.")
    with pytest.raises(FileExistsError, match=r"my_model\.py"):
        model.save_pretrained(tmp_path / "other")
    assert code_in(tmp_path / "other") == {"my_model.py": "# Another script."}
    assert (
        json.loads((tmp_path / "saved/config.json").read_text())["auto_map"]["AutoModelForCausalLM"] == "my_model.Mine"
    )
