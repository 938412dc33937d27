"""A run's folder: whether it may be used, and the record of the settings and the data that the run began with."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from ..data.digest import identity_of
from .logs import say
from .recipe import DataSettings, Recipe

RECORD, RESULTS = "recipe.json", "train_results.json"
_UNFINISHED = "_unfinished"
_ADVICE = "Choose another folder with training.output_dir=FOLDER."


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the object in a file, or None if the file is missing or was cut short."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Writes a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (unfinished := path.with_name(f"{_UNFINISHED}.json")).open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def is_finished(folder: Path) -> bool:
    return read_json(folder / RESULTS) is not None


def is_unused(folder: Path) -> bool:
    return not folder.exists() or all(path.stem == _UNFINISHED for path in folder.iterdir())


def check_folder(folder: Path) -> None:
    """Refuses a folder that holds a finished run, or someone else's files."""
    if is_finished(folder):
        raise FileExistsError(f"{folder} holds a finished run. {_ADVICE}")
    if not ((folder / RECORD).exists() or is_unused(folder)):
        raise FileExistsError(f"{folder} holds files that are not from `tidar train`. {_ADVICE}")


def checked_record(recipe: Recipe, digest: str | None) -> dict[str, Any]:
    """Returns the settings and the data that a run cannot change when it resumes. Raises if they have changed."""
    data = dataclasses.asdict(recipe.data) | {"source": identity_of(str(recipe.data.source))}
    record = {f"model.{key}": value for key, value in recipe.model.items()} | {"digest": digest}
    record |= {f"data.{key}": value for key, value in data.items() if key != "answer_batch_size"}
    folder, checkpoint = Path(recipe.training["output_dir"]), recipe.training.get("resume_from_checkpoint")
    if any(folder.glob("checkpoint-*/trainer_state.json")):
        _refuse_changes(folder, record, ("model.", "data.", "digest"), _ADVICE)
    elif any(folder.glob("answers*")):  # They are kept by prompt, so they hold for any data.
        _refuse_changes(folder, record, ("model.backbone", "model.tokenizer", "data.max_new_tokens"), _ADVICE)
    if isinstance(checkpoint, str) and not recipe.training.get("ignore_data_skip"):
        advice = "To go on from its checkpoint with other data, add training.ignore_data_skip=true."
        _refuse_changes(Path(checkpoint).parent, record, ("data.source", "digest"), advice)
    return record


def _refuse_changes(folder: Path, record: dict[str, Any], fixed: tuple[str, ...], advice: str) -> None:
    """Raises if the record in `folder` differs in a key that starts with one of `fixed`."""
    if (saved := read_json(folder / RECORD)) is None:
        if (folder / RECORD).exists():
            say(f"{folder / RECORD} is damaged, so these settings are taken to be the run's.")
        return
    # A run from before a key existed had its default.
    defaults = {f"data.{field.name}": field.default for field in dataclasses.fields(DataSettings)}
    before = defaults | {"digest": record["digest"]} | saved
    for key in sorted(saved.keys() | record.keys()):
        if key.startswith(fixed) and before.get(key) != record.get(key):
            change = f"with {key}={before.get(key)!r}, not {record.get(key)!r}"
            raise ValueError(
                f"{folder} holds a run {'whose data has changed' if key == 'digest' else change}. {advice}"
            )
