"""Checks of the numbers, names, folders and inputs that users pass."""

import inspect
import math
import os
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from torch import nn

MAX_LAYERS = 1024
_AUDIO_OR_VIDEO = ("pixel_values_videos", "video_", "num_frames", "input_features", "input_values", "audio_")


def check_number(name: str, value: object, low: float, high: float = math.inf, whole: bool = False) -> None:
    """Raises `ValueError` unless `value` is a finite number from `low` to `high`."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value != math.inf):  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole' if whole else 'finite'} number {span}, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises `ValueError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_layers(settings: Mapping[str, object]) -> None:
    """Raises `ValueError` if a backbone's settings ask for so many layers that building them would seem to hang."""
    for name in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"):
        if isinstance(count := settings.get(name), int) and count > MAX_LAYERS:
            raise ValueError(f"{name} must be at most {MAX_LAYERS}, got {count}.")


def check_has_config(name: str | os.PathLike[str], subfolder: str | None = None) -> None:
    """Raises if `name` is a folder that holds neither a model's config nor an adapter's. A Hub id passes."""
    folder = Path(name, subfolder or "")
    if folder.is_dir() and not any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
        inside = sorted(path.parent.name for path in folder.glob("*/config.json"))
        hint = f" Folders in it that have one: {', '.join(inside[:5])}." if inside else ""
        if files := sorted(path.name for path in folder.glob("*.gguf")):
            hint += f" For a model in GGUF, name its file: {', '.join(files[:5])}."
        raise FileNotFoundError(f"The folder {str(folder)!r} has no config.json, so it holds no saved model.{hint}")


def check_no_audio_or_video(inputs: Mapping[str, Any]) -> None:
    for name, value in inputs.items():
        if name.startswith(_AUDIO_OR_VIDEO) and value is not None:
            raise ValueError(f"A TiDAR model reads no audio or video, and was given {name}. Use the stock model.")


def drop_token_types(backbone: nn.Module, inputs: dict[str, Any]) -> None:
    """A multimodal model's processor marks each token as text, which the language model has no use for."""
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        is_all_text = inputs[name] is None or not inputs[name].any()
        if is_all_text and name not in inspect.signature(backbone.forward).parameters:
            del inputs[name]
