"""Saves, pushes and reads a drafter without its backbone's weights."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import create_and_tag_model_card

from ..backbone.adapter import Backbone
from ..backbone.fingerprint import has_other_weights
from ..configuration_tidar import TiDARConfig
from ..drafter.weights import Drafter, MaskLoRAs, first_not_finite
from .card import fill_card, hide_local_paths
from .downloads import find_file, naming_refusals

DRAFTER_SUBFOLDER = "drafter"  # Where a stock model keeps its drafter, for vLLM.
_WEIGHTS_NAME = "drafter.safetensors"
_SCALE = ".scale"
# The settings that decide which weights a drafter has.
_SHAPE = ("block_size", "drafter_rank", "previous_token_head")
_TRAINING = (
    "alpha",
    "freeze_backbone",
    "distillation",
    "num_anchors",
    "slot_weights",
    "loss_chunk_size",
    "head_reach",
    "loss_vocabulary",
)
_SIZES = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class SavedDrafter:
    """A drafter as read from `source`. Its `weights` have the names that they were saved under."""

    source: str
    config: TiDARConfig
    weights: dict[str, Tensor]

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the drafter's settings, overridden by those `given`."""
        saved = {name: getattr(self.config, name) for name in _SHAPE + _TRAINING}
        for name in _SHAPE:
            if given.get(name, saved[name]) != saved[name]:
                raise ValueError(f"The drafter {self.source!r} has {name}={saved[name]}, got {given[name]!r}.")
        return saved | given

    def check_made_for(self, backbone: PreTrainedModel, is_strict: bool) -> None:
        """Raises `ValueError` for a backbone of other sizes and, if `is_strict`, for one with other weights."""
        check_sizes(self.source, self.config, backbone.config)
        if is_strict and has_other_weights(backbone, self.config.backbone_fingerprint or []):
            raise ValueError(
                f"{_refusal(self.source, backbone.config)}: one with the same sizes and other weights. For a "
                "fine-tuned or quantized copy of its own, pass strict_drafter=False, or --no-strict-drafter to the "
                "command."
            )

    def named_weights(self) -> dict[str, Tensor]:
        """Returns the weights under today's names, for a reader that has no backbone."""
        if not any(re.match(r"updates\.\d+\.", name) for name in self.weights):
            return self.weights
        with torch.device("meta"):
            updates = MaskLoRAs(Backbone(AutoModelForCausalLM.from_config(self.config.text_config)), rank=1)
        renames = updates.match_names({name.removeprefix("updates.") for name in self.weights})
        renames = {f"updates.{old}": f"updates.{new}" for old, new in renames.items()}
        return {renames.get(name, name): weight for name, weight in self.weights.items()}


def _refusal(source: str, backbone: PreTrainedConfig) -> str:
    return f"The drafter {source!r} was made for another backbone than {backbone.name_or_path or 'this'}"


def check_sizes(source: str, drafter: TiDARConfig, backbone: PreTrainedConfig) -> None:
    for name in _SIZES:
        made_for, found = getattr(drafter.text_config, name), getattr(backbone, name)
        if made_for != found:
            raise ValueError(f"{_refusal(source, backbone)}: one with {name}={made_for!r}, not {found!r}.")


def write_drafter(config: TiDARConfig, drafter: Drafter, folder: str | os.PathLike[str], int8: bool) -> None:
    if not config.freeze_backbone or config.d_input:
        raise ValueError("Only a drafter with freeze_backbone=True and no d_input works alone. Use save_pretrained.")
    if any((Path(folder) / name).exists() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        raise FileExistsError(f"{folder} holds a whole model, whose config.json the drafter's would replace.")
    weights = {name: weight.cpu().contiguous() for name, weight in drafter.state_dict().items()}
    if int8:
        for name in [name for name in weights if not name.startswith("mask_embeddings")]:
            # Each scale serves the longer side of its matrix, which keeps the scales few.
            side = int(weights[name].shape[1] > weights[name].shape[0])
            scale = weights[name].float().abs().amax(side, keepdim=True).clamp(min=1e-12) / 127
            weights |= {name: (weights[name] / scale).round().to(torch.int8), name + _SCALE: scale}
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(config)
    vars(config).pop("auto_map", None)  # It names code, which only a checkpoint has.
    config.to_json_file(Path(folder) / "config.json")
    save_file(weights, Path(folder) / _WEIGHTS_NAME, metadata={"format": "pt"})


def push_drafter(
    save: Callable[[str], None], config: TiDARConfig, repo_id: str, private: bool | None, token: str | None
) -> str:
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        hide_local_paths(Path(folder) / "config.json")
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if any(api.file_exists(repo_id, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
            raise FileExistsError(f"{repo_id} holds a whole model, whose config.json the drafter's would replace.")
        create_and_tag_model_card(repo_id, ["tidar"], token=token).save(card := Path(folder) / "README.md")
        fill_card(card, config, repo_id, drafter_alone=True)
        return api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Upload drafter").commit_url


def _bundled() -> dict[Path, dict[str, Any]]:
    """Returns the folder of each drafter that comes with the package, with the config of its backbone."""
    paths = sorted(Path(__file__).parents[1].glob("bundled/*/config.json"))
    return {path.parent: json.loads(path.read_bytes())["text_config"] for path in paths}


def bundled_backbones() -> list[str]:
    """Returns the Hub ids of the models for which a drafter comes with the package."""
    return [made_for["_name_or_path"] for made_for in _bundled().values()]


def _bundled_for(backbone: dict[str, Any]) -> Path:
    for folder, made_for in _bundled().items():
        if all(made_for[name] == backbone.get(name) for name in _SIZES):
            return folder
    names = ", ".join(bundled_backbones())
    raise ValueError(f"Each bundled drafter was made for another backbone: {names}. `tidar train-drafter` makes one.")


def is_drafter_alone(place: str | os.PathLike[str], **hub: Any) -> bool:
    """Whether a folder or a repository holds what `write_drafter` wrote, and no whole model."""
    has_drafter = find_file(place, _WEIGHTS_NAME, **hub)
    return bool(has_drafter) and not any(
        find_file(place, name, **hub) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    )


def find_drafter(
    source: str | os.PathLike[str], backbone: Callable[[], dict[str, Any]], **hub: Any
) -> tuple[str, TiDARConfig]:
    """Returns the folder or Hub id of a drafter, and its config.

    `backbone` returns the config by which "bundled" picks one. `hub` goes to each download.
    """
    place = str(_bundled_for(backbone()) if source == "bundled" else source)
    with naming_refusals(source):
        settings, _ = TiDARConfig.get_config_dict(place, **hub)
    if settings.get("model_type") != TiDARConfig.model_type:
        raise ValueError(f"{str(source)!r} holds no drafter: it has no TiDAR config.json.")
    config = TiDARConfig.from_dict(settings)
    if not config.freeze_backbone:
        raise ValueError(f"{str(source)!r} was trained together with its backbone. Load it with from_pretrained.")
    return place, config


def read_drafter(source: str | os.PathLike[str], backbone: Callable[[], dict[str, Any]], **hub: Any) -> SavedDrafter:
    """Reads what `write_drafter` wrote, or the drafter inside a whole checkpoint. It takes what `find_drafter` does."""
    place, config = find_drafter(source, backbone, **hub)
    with naming_refusals(source):
        weights = _read_weights(place, hub)
    if name := first_not_finite(weights):
        raise ValueError(f"The drafter {str(source)!r} is damaged: {name} holds values that are not finite.")
    return SavedDrafter(str(source), config, weights)


def _without_scales(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Multiplies 8-bit weights by their scales, into one piece of memory. Many small ones would stay in the heap."""
    weights = {name: weight for name, weight in stored.items() if not name.endswith(_SCALE)}
    sizes = {name: weight.numel() for name, weight in weights.items() if name + _SCALE in stored}
    memory = torch.empty(sum(sizes.values()), dtype=torch.float32, device="cpu")
    for name, part in zip(sizes, memory.split(list(sizes.values())) if sizes else (), strict=True):
        weights[name] = torch.mul(weights[name], stored[name + _SCALE], out=part.view(weights[name].shape))
    return weights


def _read_weights(place: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    if path := find_file(place, _WEIGHTS_NAME, **hub):
        return _without_scales(load_file(path))
    shards = {SAFE_WEIGHTS_NAME}
    if index := find_file(place, SAFE_WEIGHTS_INDEX_NAME, **hub):
        weight_map = json.loads(Path(index).read_bytes())["weight_map"]
        shards = {shard for name, shard in weight_map.items() if name.startswith("drafter.")}
    weights: dict[str, Tensor] = {}
    for shard in shards:
        with safe_open(cached_file(place, shard, **hub), "pt") as file:
            names = [name for name in list(file.keys()) if name.startswith("drafter.")]
            weights |= {name.removeprefix("drafter."): file.get_tensor(name) for name in names}
    return weights
