"""Reads a YAML recipe and its overrides, and refuses keys that nothing would use."""

import dataclasses
import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from transformers import TrainingArguments

from ..checks import check_choice, check_number
from ..configuration_tidar import SETTING_NAMES, SIZE_NAMES

_MODEL_KEYS = ("backbone", "tokenizer", "dtype", "attn_implementation", *SETTING_NAMES, *SIZE_NAMES)
_MODEL_KEYS += ("drafter", "drafter_revision", "drafter_subfolder", "strict_drafter")
_PATHS = [
    ("training", "output_dir"),
    ("data", "source"),
    *(("model", key) for key in ("backbone", "tokenizer", "drafter")),
]


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and reads `1e-5` as a number, as YAML 1.2 does and PyYAML does not."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise yaml.YAMLError(f"{name!r} is given twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


@dataclass(frozen=True)
class DataSettings:
    """The `data` section. docs/recipes.md explains each key."""

    source: str | None = None
    name: str | None = None
    split: str = "train"
    streaming: bool = False
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    max_length: int = 512
    max_rows: int | None = None
    balance_column: str | None = None
    eval_rows: int = 0
    answers: str = "logged"
    max_new_tokens: int = 160
    answer_batch_size: int = 64

    def __post_init__(self) -> None:
        if not self.source:
            raise ValueError("The recipe names no data. Add data.source=FILE, or the id of a Hub dataset.")
        for name in ("source", "name", "split", "balance_column", *(f"{role}_column" for role in ROLES)):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"data.{name} must be text, got {value!r}. Put it in quotes.")
        for name in ("max_length", "max_new_tokens", "answer_batch_size"):
            check_number(f"data.{name}", getattr(self, name), 2 if name == "max_length" else 1, whole=True)
        check_number("data.eval_rows", self.eval_rows, 0, whole=True)
        check_choice("data.answers", self.answers, ("logged", "own"))
        check_choice("data.streaming", self.streaming, (True, False))
        if self.max_rows is not None:
            check_number("data.max_rows", self.max_rows, 1, whole=True)
        if self.streaming and self.balance_column:
            raise ValueError(f"data.balance_column={self.balance_column!r} cannot go with data.streaming.")


ROLES = ("messages", "prompt", "completion", "text")


@dataclass(frozen=True)
class Recipe:
    model: dict[str, Any]
    data: DataSettings
    training: dict[str, Any]


def shipped_recipes() -> dict[str, Path]:
    """Returns our recipes by name. A wheel holds them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configuration"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{origin} is not valid YAML: {error}") from error


def _check_keys(section: Any, known: Collection[str], prefix: str) -> None:
    if not isinstance(section, dict):
        raise ValueError(f"{prefix.rstrip('.') or 'A recipe'} must hold `key: value` lines, got {section!r:.80}.")
    for key in section.keys() - set(known):
        close = difflib.get_close_matches(str(key).lower(), known, 1)
        hint = f"Did you mean {prefix}{close[0]}?" if close else "docs/recipes.md lists the keys."
        raise ValueError(f"Unknown recipe key {prefix}{key}. {hint}")


def _check_training(training: dict[str, Any]) -> None:
    """`TrainingArguments` takes any value, and a wrong one fails only once training has begun."""
    for field in dataclasses.fields(TrainingArguments):
        if field.name in training and field.type in (int, float):
            low = 1 if field.name.endswith(("batch_size", "accumulation_steps")) else -1
            check_number(f"training.{field.name}", training[field.name], low, whole=field.type is int)
        elif field.name in training and field.type is bool:
            check_choice(f"training.{field.name}", training[field.name], (True, False))
    steps, epochs = training.get("max_steps", -1), training.get("num_train_epochs", 1)
    if steps == 0 or (steps < 0 and epochs <= 0):
        setting = "max_steps=0" if steps == 0 else f"num_train_epochs={epochs}"
        raise ValueError(f"training.{setting} asks for no steps. Make num_train_epochs or max_steps positive.")


def read_recipe(source: str, overrides: list[str]) -> Recipe:
    """Reads a file, or a shipped recipe by name. Each override is `section.key=value`, with a YAML value."""
    path = Path(source) if Path(source).is_file() else shipped_recipes().get(source)
    if path is None:
        raise FileNotFoundError(f"No recipe {source!r}. Give a YAML file, or one of {', '.join(shipped_recipes())}.")
    known = {
        "model": _MODEL_KEYS,
        "data": [field.name for field in dataclasses.fields(DataSettings)],
        "training": [field.name for field in dataclasses.fields(TrainingArguments) if field.init],
    }
    recipe_dict = _parse(path.read_bytes(), str(path))
    _check_keys(recipe_dict, known, "")
    sections = {name: recipe_dict.get(name) or {} for name in known}
    for name, section in sections.items():
        _check_keys(section, known[name], f"{name}.")
    for override in overrides:
        if not (match := re.fullmatch(r"(model|data|training)\.(\w+)=(.*)", override, re.DOTALL)):
            raise ValueError(f"An override looks like training.max_steps=100, or model. or data., got {override!r}.")
        name, key, value = match.groups()
        _check_keys({key: value}, known[name], f"{name}.")
        sections[name][key] = value if key in ("source", "output_dir") else _parse(value, override)
    for key, value in sections["training"].items():
        if key.endswith("_strategy") and value is False:
            sections["training"][key] = "no"  # YAML reads a bare `no` as false.
    if not sections["training"].get("output_dir"):
        raise ValueError("The recipe names no folder for the result. Add training.output_dir=FOLDER.")
    _check_training(sections["training"])
    for name, key in _PATHS:
        # A shell leaves the ~ in key=~/folder as it is.
        if sections[name].get(key):
            sections[name][key] = os.path.expanduser(str(sections[name][key]))
    check_choice("model.dtype", sections["model"].get("dtype"), (None, "auto", "float32", "bfloat16", "float16"))
    model = {key: value for key, value in sections["model"].items() if value is not None}
    return Recipe(model, DataSettings(**sections["data"]), sections["training"])
