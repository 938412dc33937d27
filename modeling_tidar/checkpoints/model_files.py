"""Saves a whole model: the files of any Transformers model, and the code that `trust_remote_code` runs."""

import json
import os
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..internals import keep_custom_options
from .carried_code import CODE_FILES, write_code
from .publishing import hide_local_paths, upload_files
from .saving import SOURCE_FILE, STAGING, TOWER_FILE, check_replaceable, replacing
from .tower_files import write_tower

_PUSH_OPTIONS = ("private", "token", "commit_message", "create_pr")


def save_checkpoint(model: Any, folder: Path, is_main_process: bool, *args: Any, **kwargs: Any) -> None:
    """Does `save_pretrained`, whose arguments it takes."""
    pushes = kwargs.pop("push_to_hub", False)
    if pushes and kwargs.get("distributed_checkpoint"):
        raise ValueError("A distributed_checkpoint cannot be pushed. Save the gathered weights for that.")
    keep_custom_options(model.generation_config)
    # Trainer cannot resume from the older tensor names under which mixtures of experts are saved by default.
    kwargs.setdefault("save_original_format", False)
    pattern = _file_pattern(kwargs.get("variant"))
    sharding = getattr(model.config, "distributed_config", None)
    if sharding:
        check_replaceable(folder, pattern)  # In every process, or the others would wait for one that has refused.

    saved_files = []
    if model.should_save_on_this_rank(is_main_process):
        with replacing(folder, pattern) as staging:
            PreTrainedModel.save_pretrained(model, staging, is_main_process, *args, **kwargs)
            write_code(staging)
            if model.tower and (staging / "config.json").exists():  # An adapter is saved without its model.
                write_tower(model.tower, staging, folder)
            _move_local_paths_out_of_config(staging)
            _drop_salt(staging / "generation_config.json")
            saved_files = [folder / name for name in os.listdir(staging)]
    else:
        target = folder / STAGING if kwargs.get("distributed_checkpoint") else folder
        PreTrainedModel.save_pretrained(model, target, is_main_process, *args, **kwargs)
    model.barrier_after_gathered_checkpoint_save(sharding)

    if pushes and saved_files:
        options = {name: kwargs[name] for name in _PUSH_OPTIONS if name in kwargs}
        upload_files(saved_files, kwargs.get("repo_id", folder.name), model.model_tags or (), **options)


def _file_pattern(variant: str | None) -> str:
    """Returns a pattern for the files that a checkpoint writes or makes obsolete, however its weights are sharded."""
    infix = re.escape(f".{variant}") if variant else ""
    weights = rf"(shard-\d+-)?model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    others = "config.json", "generation_config.json", SOURCE_FILE, TOWER_FILE, *CODE_FILES
    return "|".join([weights, *map(re.escape, others)])


def _drop_salt(path: Path) -> None:
    """A `cache_salt` is a secret. And all who loaded it would have one, so their prompts would match to the token."""
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if settings.pop("cache_salt", None) is not None:
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _move_local_paths_out_of_config(folder: Path) -> None:
    """Trainer uploads config.json as it is. So local folders go into a file that it leaves out."""
    config = folder / "config.json"
    sources = hide_local_paths(config) if config.exists() else None  # An adapter has no such config.
    if sources:
        (folder / SOURCE_FILE).write_text(json.dumps(sources), encoding="utf-8")
