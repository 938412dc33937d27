"""Imports point one way, and other libraries' private names stay in one module."""

import ast
from pathlib import Path

import pytest
import torch
from tiny import stock_model

import modeling_tidar

ROOT = Path(modeling_tidar.__file__).parent
MODULES = {path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
# Checkpoints carry these, and the package imports none of them.
MODULES = {module: tree for module, tree in MODULES.items() if module[0] != "standalone"}
# From the top down. A part may import itself and those on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench", "serve", "training", "vllm_plugin"],
    ["chat"],
    ["data", "__init__"],
    ["modeling_tidar"],
    ["loading"],
    ["generation"],
    ["draft_models"],
    ["runners/compiled"],
    ["runners/native"],
    ["checkpoints"],
    ["engine"],
    ["runners"],
    ["drafting"],
    ["model", "vision"],
    ["backbone"],
    ["configuration_tidar"],
    ["layout", "checks", "internals", "namespace"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def part_of(module):
    return "/".join(module[:2]) if "/".join(module[:2]) in DEPTH else module[0]


def imports_of(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                yield next(name for name in (source, (*source, alias.name), (*source, "__init__")) if name in MODULES)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "modeling_tidar" not in ast.unparse(node)


def reached_from(*modules):
    """Returns the modules, those that they import, those that these import, and so on."""
    reached, waiting = set(), list(modules)
    while waiting:
        if (module := waiting.pop()) not in reached:
            reached.add(module)
            waiting += imports_of(module)
    return reached


@pytest.mark.parametrize("part", DEPTH)
def test_imports_point_down(part):
    assert set(map(part_of, MODULES)) == set(DEPTH)
    reached = set(map(part_of, reached_from(*(module for module in MODULES if part_of(module) == part))))
    assert [other for other in reached - {part} if DEPTH[other] <= DEPTH[part]] == []


def test_no_module_imports_itself_through_others():
    assert [module for module in MODULES if module in reached_from(*imports_of(module))] == []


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
    owners = stock, stock.config, stock.generation_config, torch.Tensor
    assert defined & {name for owner in owners for name in dir(owner)} == set()


def test_no_module_reaches_into_the_private_state_of_another():
    """A private attribute is used only through `self`, or in the module that defines it."""
    reaches = []
    for module, tree in MODULES.items():
        defined, _ = private_names(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr[:1] == "_" and node.attr[-1] != "_":
                if ast.unparse(node.value) not in ("self", "cls", "super()") and node.attr not in defined:
                    reaches.append(("/".join(module), node.attr))
            elif isinstance(node, ast.ImportFrom) and node.level:
                reaches += [("/".join(module), alias.name) for alias in node.names if alias.name.startswith("_")]
    assert [(module, name) for module, name in reaches if module != "internals"] == []


def test_one_class_is_the_model_and_one_place_builds_an_engine():
    classes, builders = [], []
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and node.name == "TiDARForCausalLM" and module[0] != "standalone":
                classes.append(module)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Engine":
                builders.append(module)
    assert (classes, builders) == ([("modeling_tidar",)], [("generation", "runtime")])


def test_no_draft_model_names_a_kind_of_runner():
    """They may name the plain one, which is the reference for any network."""
    reached = {part_of(name) for module in MODULES if module[0] == "draft_models" for name in imports_of(module)}
    assert not reached & {"runners/native", "runners/compiled"}
