"""A run's folder: whether it may be used, and how its files are written whole."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .recipe import DataSettings, Recipe

_RECORD = "recipe.json"
RESULTS = "train_results.json"
# Trainer uploads no name that starts with an underscore.
_UNFINISHED = "_unfinished"


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the object in a file, or None if the file is missing or was cut short."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else None


@contextlib.contextmanager
def writing_into(folder: Path, is_writer: bool = True) -> Iterator[Path]:
    """Yields a place to write files in, which the process that `is_writer` then moves into `folder`, each one whole."""
    place = folder / _UNFINISHED
    if is_writer:
        place.mkdir(parents=True, exist_ok=True)
        for left in _files_in(place):
            left.unlink()
    yield place
    if is_writer:
        # Without its config, no one takes part of a model for all of it.
        for path in sorted(_files_in(place), key=lambda path: path.name == "config.json"):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            (target := folder / path.relative_to(place)).parent.mkdir(exist_ok=True)
            path.replace(target)
        shutil.rmtree(place)


def _files_in(place: Path) -> list[Path]:
    return [path for path in place.rglob("*") if path.is_file()]


def write_json(path: Path, value: dict[str, Any]) -> None:
    with writing_into(path.parent) as place:
        (place / path.name).write_text(json.dumps(value, indent=2), encoding="utf-8")


def is_finished(folder: Path) -> bool:
    return read_json(folder / RESULTS) is not None


def identity_of(source: str) -> str:
    """Returns what tells one source of data from another. A file is known by its content, so that it may move."""
    if (path := Path(source)).is_file():
        with path.open("rb") as file:
            return f"a file whose SHA-256 starts with {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
    return path.name if path.is_dir() else source


def is_unused(folder: Path) -> bool:
    return not folder.exists() or all(path.name == _UNFINISHED for path in folder.iterdir())


def _record(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that a run cannot change when it resumes."""
    data = {key: value for key, value in dataclasses.asdict(recipe.data).items() if key != "answer_batch_size"}
    data["source"] = identity_of(data["source"])
    sections = {"model": recipe.model, "data": data}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def write_record(folder: Path, recipe: Recipe) -> None:
    write_json(folder / _RECORD, _record(recipe))


def check_folder(folder: Path, recipe: Recipe) -> None:
    """Refuses a folder that holds a finished run, another run, or someone else's files."""
    advice = "Choose another folder with training.output_dir=FOLDER."
    if is_finished(folder):
        raise FileExistsError(f"{folder} holds a finished run. {advice}")
    if not (folder / _RECORD).exists():
        if not is_unused(folder):
            raise FileExistsError(f"{folder} holds files that are not from `tidar train`. {advice}")
        return
    if (saved := read_json(folder / _RECORD)) is None:
        print(f"{folder / _RECORD} is damaged, so these settings are taken to be those of the run.", file=sys.stderr)
        return
    # A run from before a key existed had its default.
    before = {f"data.{field.name}": field.default for field in dataclasses.fields(DataSettings)} | saved
    now = _record(recipe)
    # Answers are kept by prompt, so until a checkpoint exists only what they depend on is fixed.
    fixed = {"model.backbone", "model.tokenizer", "data.max_new_tokens"} if any(folder.glob("answers*")) else set()
    for key in sorted(saved.keys() | now.keys() if any(folder.glob("checkpoint-*/trainer_state.json")) else fixed):
        if before.get(key) != now.get(key):
            raise ValueError(f"{folder} holds a run with {key}={before.get(key)!r}, not {now.get(key)!r}. {advice}")
