"""Says what is wrong with a model's files, where Transformers would name no file, or go on with random weights."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .downloads import Name, download_options, find_file


def _local_folder(repository: Name, options: Mapping[str, Any]) -> Path | None:
    """Returns a model's folder, or the one with those files of a repository that have been downloaded."""
    if os.path.isdir(repository):
        return Path(repository, options.get("subfolder") or "")
    cached = download_options(options)
    cached.update(local_files_only=True, force_download=False)
    with contextlib.suppress(HFValidationError):
        if config := find_file(repository, CONFIG_NAME, ADAPTER_CONFIG_NAME, **cached):
            return Path(config).parent
    return None


def _local_files(repository: Name, options: Mapping[str, Any], pattern: str) -> list[Path]:
    folder = _local_folder(repository, options)
    return sorted(folder.glob(pattern)) if folder else []


def _check_readable(path: Path) -> None:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            safe_open(path, "pt")
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from error


@contextlib.contextmanager
def naming_damage(repository: Name, options: Mapping[str, Any]) -> Iterator[None]:
    """Raises `ValueError` with the name of the file, where reading a model or its tokenizer meets a damaged one."""
    try:
        yield
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        for path in _local_files(
            repository, options, "*.safetensors" if isinstance(error, SafetensorError) else "*.json"
        ):
            _check_readable(path)
        raise


def check_none_missing(repository: Name, missing: Collection[str]) -> None:
    """Raises `ValueError` if Transformers has found no tensor for some weights, and so has made random ones."""
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"{str(repository)!r} is damaged: it lacks the tensor {min(missing)}{more}.")


def _not_stock(repository: Name, traces: str) -> ValueError:
    return ValueError(
        f"{str(repository)!r} is a damaged TiDAR checkpoint: it has TiDAR's {traces}, and its {CONFIG_NAME} "
        f"does not have the model_type 'tidar'. Restore that file."
    )


def check_no_tidar_weights(repository: Name, config_dict: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Refuses a TiDAR checkpoint whose config passes for a stock model's. It downloads nothing."""
    if config_dict.get("model_type") == "tidar":
        return
    if {"format_version", "block_size", "text_config"} <= config_dict.keys():
        raise _not_stock(repository, "settings")
    for path in _local_files(repository, options, "model*.safetensors"):
        with contextlib.suppress(SafetensorError):  # Loading it says so, if it is needed.
            if any(name.startswith("drafter.mask_embeddings.") for name in list(safe_open(path, "pt").keys())):
                raise _not_stock(repository, "tensors")


def check_no_tidar_code(repository: Name, options: Mapping[str, Any]) -> None:
    """The same for a model with a stock config, by the code that a checkpoint has."""
    if _local_files(repository, options, "modeling_tidar*.py"):
        raise _not_stock(repository, "code")
