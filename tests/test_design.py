"""Imports point one way, and other libraries' private names stay in one module."""

import ast
from pathlib import Path

import pytest
import torch
from tiny import stock_model

import modeling_tidar

ROOT = Path(modeling_tidar.__file__).parent
MODULES = {path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
# From the top down. A part may import itself and those on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench", "serve", "training", "vllm_plugin"],
    ["data", "__init__"],
    ["native"],
    ["modeling_tidar"],
    ["hub"],
    ["configuration_tidar"],
    ["graphed"],
    ["compiled"],
    ["engine"],
    ["drafting", "objective"],
    ["drafter"],
    ["backbone"],
    ["layout", "checks", "internals", "namespace"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports_of(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ((*module[: -node.level], *name.split(".")) for name in names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "modeling_tidar" not in ast.unparse(node)


@pytest.mark.parametrize("part", DEPTH)
def test_imports_point_down(part):
    assert {module[0] for module in MODULES} == set(DEPTH)
    imported = {target[0] for module in MODULES if module[0] == part for target in imports_of(module)}
    assert [other for other in imported - {part} if DEPTH[other] <= DEPTH[part]] == []


def test_the_planner_knows_no_model_and_no_runner():
    assert {target[0] for target in imports_of(("drafting", "planner"))} == {"drafting"}


def private_names(tree):
    """Returns the private names that a module defines, and those that it reads from an object or passes on."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.arg):
            defined.add(node.arg)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.keyword | ast.alias):
            used.update((getattr(node, "arg", None) or getattr(node, "name", "")).split("."))
        elif isinstance(node, ast.ImportFrom):
            used.update((node.module or "").split("."))
    return [{name for name in names if name[:1] == "_" and name[-1] != "_"} for names in (defined, used)]


def test_only_internals_uses_private_names_of_other_libraries():
    found = [private_names(tree) for module, tree in MODULES.items() if module != ("internals",)]
    defined, used = (set().union(*names) for names in zip(*found, strict=True))
    assert used - defined == {"_decode_as_stock"}  # Ours, from `internals`.
    stock = stock_model()
    assert not defined & {
        name for own in (stock, stock.config, stock.generation_config, torch.Tensor) for name in dir(own)
    }
