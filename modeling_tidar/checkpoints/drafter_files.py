"""Saves and reads a drafter without its backbone's weights, and finds that backbone."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from ..backbone.adapter import Backbone
from ..backbone.fingerprint import has_other_weights
from ..configuration_tidar import SETTING_NAMES, TiDARConfig
from ..model.drafter import Drafter, MaskLoRAs, first_not_finite, renamed
from .damage import naming_damage
from .downloads import WHOLE_MODEL, Name, find_file, has_file, naming_refusals, revision_and_subfolder
from .publishing import DRAFTER_WEIGHTS
from .resolving import ModelFiles, resolve
from .saving import replacing

DRAFTER_SUBFOLDER = "drafter"  # Where a stock model keeps its drafter, for vLLM.
_SCALE = ".scale"
_SHAPE = ("block_size", "drafter_rank", "previous_token_head", "head_width")  # They decide a drafter's weights.
_SIZES = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads")
# These have the modules of another type, and a GGUF file does not tell them from it.
_SAME_IN_GGUF = {"mistral": "llama", "ministral": "llama", "gemma4_unified_text": "gemma4_text"}


@dataclass(frozen=True)
class DrafterFiles:
    """A drafter whose weights have not been read: what `write_drafter` wrote, or the one in a whole checkpoint.

    Attributes:
        name: As the user gave it, such as "bundled".
        repository: Its folder or Hub id.
        hub: The options for a download of one of its files.
    """

    name: str
    repository: str
    config: TiDARConfig = field(repr=False)
    hub: dict[str, Any] = field(repr=False)

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the drafter's settings, overridden by those `given`."""
        saved = {name: getattr(self.config, name) for name in SETTING_NAMES if name not in ("d_input", "training_mask")}
        for name in _SHAPE:
            if given.get(name, saved[name]) != saved[name]:
                raise ValueError(f"The drafter {self.name!r} has {name}={saved[name]}, got {given[name]!r}.")
        return saved | given

    def read(self) -> "SavedDrafter":
        repository, hub = self.repository, self.hub
        names = [DRAFTER_WEIGHTS] if is_drafter_alone(repository, **hub) else WHOLE_MODEL
        path = find_file(repository, *names, **hub)
        if path is None:
            raise FileNotFoundError(f"{self.name!r} has neither {DRAFTER_WEIGHTS} nor the weights of a whole model.")
        with naming_refusals(self.name), naming_damage(repository, hub):
            if path.endswith(DRAFTER_WEIGHTS):
                weights = _dequantized(load_file(path))
            else:
                weights = _in_checkpoint(repository, path, hub)
        if damaged := first_not_finite(weights):
            raise ValueError(f"The drafter {self.name!r} is damaged: {damaged} holds values that are not finite.")
        return SavedDrafter(self, weights)


@dataclass(frozen=True)
class SavedDrafter:
    """A drafter that has been read. Its `weights` have the names that they were saved under."""

    files: DrafterFiles
    weights: dict[str, Tensor]

    @property
    def config(self) -> TiDARConfig:
        return self.files.config

    def is_made_for(self, backbone: PreTrainedModel) -> bool:
        """Whether a backbone of the right sizes has the weights that it was trained over."""
        return not has_other_weights(backbone, self.config.backbone_fingerprint or [])

    def check_made_for(self, backbone: PreTrainedModel, is_strict: bool) -> None:
        """Raises `ValueError` for a backbone of other sizes and, if `is_strict`, for one with other weights."""
        check_sizes(self.files.name, self.config, backbone.config)
        if is_strict and not self.is_made_for(backbone):
            raise ValueError(
                f"{_misfit(self.files.name, backbone.config)}: one with the same sizes and other weights. For a "
                "fine-tuned or quantized copy of that, pass strict_drafter=False, or --no-strict-drafter to the "
                "command."
            )

    def named_weights(self) -> dict[str, Tensor]:
        """Returns the weights under their names in the present format, for a reader that has no backbone."""
        if not any(re.match(r"updates\.\d+\.", name) for name in self.weights):
            return self.weights
        with torch.device("meta"):
            loras = MaskLoRAs(Backbone(AutoModelForCausalLM.from_config(self.config.text_config)), rank=1)
        return renamed(self.weights, loras)


def _misfit(source: str, backbone: PreTrainedConfig) -> str:
    return f"The drafter {source!r} was made for another backbone than {backbone.name_or_path or 'this'}"


def check_sizes(source: str, drafter: TiDARConfig, backbone: PreTrainedConfig) -> None:
    for name in _SIZES:
        made_for, found = getattr(drafter.text_config, name), getattr(backbone, name)
        if _SAME_IN_GGUF.get(made_for, made_for) != _SAME_IN_GGUF.get(found, found):
            raise ValueError(f"{_misfit(source, backbone)}: one with {name}={made_for!r}, not {found!r}.")


def write_drafter(config: TiDARConfig, drafter: Drafter, folder: Path, int8: bool) -> None:
    if not config.freeze_backbone or config.d_input:
        raise ValueError("Only a drafter with freeze_backbone=True and no d_input works alone. Use save_pretrained.")
    if any(folder.glob("model*.safetensors*")):
        raise FileExistsError(f"{folder} holds a whole model, whose config.json the drafter's would replace.")
    weights = {name: weight.cpu().contiguous() for name, weight in drafter.state_dict().items()}
    if int8:
        for name in [name for name in weights if not name.startswith("mask_embeddings")]:
            # Each scale serves the longer side of its matrix, which keeps the scales few.
            side = int(weights[name].shape[1] > weights[name].shape[0])
            scale = weights[name].float().abs().amax(side, keepdim=True).clamp(min=1e-12) / 127
            weights |= {name: (weights[name] / scale).round().to(torch.int8), name + _SCALE: scale}
    config = copy.deepcopy(config)
    vars(config).pop("auto_map", None)  # It names code, which only a checkpoint has.
    config.vision_language_config = None  # The backbone's files have the tower.
    with replacing(folder, rf"config\.json|{DRAFTER_WEIGHTS}") as staging:
        config.to_json_file(staging / "config.json")
        save_file(weights, staging / DRAFTER_WEIGHTS, metadata={"format": "pt"})


def _bundled() -> dict[Path, dict[str, Any]]:
    """Returns the folder of each drafter that comes with the package, with the config of its backbone."""
    paths = sorted(Path(__file__).parents[1].glob("bundled/*/config.json"))
    return {path.parent: json.loads(path.read_bytes())["text_config"] for path in paths}


def bundled_for(backbone: dict[str, Any]) -> Path | None:
    """Returns the folder of the bundled drafter whose backbone has the sizes in this config, if there is one."""
    for folder, made_for in _bundled().items():
        if all(made_for[name] == backbone.get(name) for name in _SIZES):
            return folder
    return None


def is_drafter_alone(name: Name, **hub: Any) -> bool:
    """Whether a folder or a repository holds what `write_drafter` wrote, and no whole model."""
    try:
        return has_file(name, DRAFTER_WEIGHTS, **hub) and not has_file(name, *WHOLE_MODEL, **hub)
    except ConnectionError:
        cached: dict[str, Any] = hub | {"local_files_only": True}
        if hub.get("force_download") or not has_file(name, DRAFTER_WEIGHTS, *WHOLE_MODEL, **cached):
            raise
        return is_drafter_alone(name, **cached)


def find_drafter(name: Name, backbone: dict[str, Any] | None = None, **hub: Any) -> DrafterFiles:
    """Takes a folder, a Hub id or "bundled", which picks one by the config of the `backbone`."""
    repository = bundled_for(backbone or {}) if name == "bundled" else name
    if repository is None:
        names = ", ".join(made_for["_name_or_path"] for made_for in _bundled().values())
        raise ValueError(
            f"Each bundled drafter was made for another backbone: {names}. `tidar train-drafter` makes one."
        )
    with naming_refusals(name):
        config_dict, _ = TiDARConfig.get_config_dict(str(repository), **hub)
    if config_dict.get("model_type") != TiDARConfig.model_type:
        raise ValueError(f"{str(name)!r} holds no drafter: it has no TiDAR config.json.")
    config = TiDARConfig.from_dict(config_dict)
    if not config.freeze_backbone:
        raise ValueError(f"{str(name)!r} was trained together with its backbone. Load it with from_pretrained.")
    return DrafterFiles(str(name), str(repository), config, hub)


def find_backbone(drafter: str, config: TiDARConfig, **hub: Any) -> ModelFiles:
    """Returns the backbone that the `config` of a `drafter` names."""
    saved: Any = config.backbone_source or {"name": config.text_config.name_or_path}
    advice = f"Name it: from_backbone(BACKBONE, drafter={drafter!r}), or --model BACKBONE --drafter {drafter}."
    if not (isinstance(saved, dict) and saved.get("name") and all(isinstance(value, str) for value in saved.values())):
        raise ValueError(f"The drafter {drafter!r} does not say where its backbone is. {advice}")
    # A mirror or a cache may lack the commit. The fingerprint tells whether the newest one has the same weights.
    for location in (saved, saved | {"revision": None}):
        try:
            files = resolve(saved["name"], hub | revision_and_subfolder(location))
            if files.config_dict.get("model_type") not in (None, config.model_type):
                return files
            reason = "it is no stock model"
        except (PermissionError, ConnectionError):
            raise
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
    raise FileNotFoundError(
        f"Cannot find {saved['name']!r}, the backbone of the drafter {drafter!r}: {reason}. {advice}"
    )


def _dequantized(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Multiplies 8-bit weights by their scales, into one piece of memory. Many small ones would stay in the heap."""
    weights = {name: weight for name, weight in stored.items() if not name.endswith(_SCALE)}
    sizes = {name: weight.numel() for name, weight in weights.items() if name + _SCALE in stored}
    memory = torch.empty(sum(sizes.values()), dtype=torch.float32, device="cpu")
    for name, part in zip(sizes, memory.split(list(sizes.values())) if sizes else (), strict=True):
        weights[name] = torch.mul(weights[name], stored[name + _SCALE], out=part.view(weights[name].shape))
    return weights


def _in_checkpoint(repository: str, path: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    """Reads the drafter's tensors from a checkpoint. `path` is its one file of weights, or the index of its shards."""
    shards: set[Any] = {path}
    if path.endswith(".json"):
        weight_map = json.loads(Path(path).read_bytes())["weight_map"]
        needed = {shard for name, shard in weight_map.items() if name.startswith("drafter.")}
        shards = {cached_file(repository, shard, **hub) for shard in needed}
    files = [safe_open(shard, "pt") for shard in shards]
    names = [(file, name) for file in files for name in list(file.keys()) if name.startswith("drafter.")]
    return {name.removeprefix("drafter."): file.get_tensor(name) for file, name in names}
