"""A run's folder: whether it may be used, and where the run resumes."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from .recipe import Recipe

_RECORD = "recipe.json"


def is_finished(folder: Path) -> bool:
    return (folder / "train_results.json").exists()


def last_checkpoint(folder: Path) -> str | None:
    """Returns the newest checkpoint that was saved to its end. Trainer writes its state file last."""
    steps = []
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            steps.append((json.loads(state.read_bytes())["global_step"], str(state.parent)))
        except ValueError:
            continue
    return max(steps)[1] if steps else None


def _record(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that a run cannot change when it resumes."""
    data = {key: value for key, value in dataclasses.asdict(recipe.data).items() if key != "answer_batch_size"}
    if (source := Path(data["source"])).is_file():
        # By its content, so that a run can move to another machine.
        with source.open("rb") as file:
            data["source"] = f"a file whose SHA-256 starts with {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
    elif source.is_dir():
        data["source"] = source.name
    sections = {"model": recipe.model, "data": data}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def write_record(folder: Path, recipe: Recipe) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _RECORD).write_text(json.dumps(_record(recipe), indent=2), encoding="utf-8")


def check_folder(folder: Path, recipe: Recipe) -> None:
    """Refuses a folder that holds a finished run, another run, or someone else's files."""
    advice = "Choose another folder with training.output_dir=FOLDER."
    if is_finished(folder):
        raise FileExistsError(f"{folder} holds a finished run. {advice}")
    if not (folder / _RECORD).exists():
        if folder.exists() and any(folder.iterdir()):
            raise FileExistsError(f"{folder} holds files that are not from `tidar train`. {advice}")
        return
    before, now = json.loads((folder / _RECORD).read_bytes()), _record(recipe)
    # Answers are kept by prompt, so until a checkpoint exists only what they depend on is fixed.
    fixed = {"model.backbone", "model.tokenizer", "data.max_new_tokens"} if any(folder.glob("answers*")) else set()
    for key in sorted(before.keys() | now.keys() if last_checkpoint(folder) else fixed):
        if before.get(key) != now.get(key):
            raise ValueError(f"{folder} holds a run with {key}={before.get(key)!r}, not {now.get(key)!r}. {advice}")
