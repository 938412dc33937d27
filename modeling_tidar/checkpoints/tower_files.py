"""Finds the tower of a vision-language model in its files, and saves it with its processor beside a checkpoint."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import AutoProcessor, ProcessorMixin
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, is_torchvision_available

from ..vision.families import FAMILIES, Family
from ..vision.tower import Tower
from ..vision.weights import TowerWeights
from .damage import naming_damage
from .downloads import find_file, hub_options_in, revision_and_subfolder
from .resolving import ModelFiles
from .saving import TOWER_FILE
from .tensor_files import download_weights

_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
_PROCESSOR_FILES = (*_PROCESSOR_CONFIGS, "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
FILES_FOR_IMAGES = (TOWER_FILE, *_PROCESSOR_FILES, "chat_template.json")  # Beside those of a model and its tokenizer.


def stock_tower_weights(files: ModelFiles, family: Family, options: dict[str, Any]) -> TowerWeights | None:
    """Takes a stock model that has been loaded with these `options`. Returns None unless it is in safetensors."""
    if options.get("use_safetensors") is False:
        return None
    names = [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    if variant := options.get("variant"):
        names = [f".{variant}.".join(name.rsplit(".", 1)) for name in names]
    cached = revision_and_subfolder(files.origin or {}) | {"local_files_only": True, "force_download": False}
    paths = download_weights(files.name, names, files.hub | cached)
    return TowerWeights.in_files(paths, family) if paths else None


def read_tower(files: ModelFiles, settings: dict[str, Any]) -> Tower | None:
    """Returns the tower of a checkpoint whose config has these `settings` for one. Warns if it cannot."""
    family = FAMILIES.get(settings.get("model_type", ""))
    if family is None:
        raise ValueError(f"{files.name!r} has the tower of an unknown kind of model. Upgrade modeling-tidar.")
    path = find_file(files.name, TOWER_FILE, **files.hub)
    if path is None:
        warnings.warn(f"{files.name!r} lacks its {TOWER_FILE}, so this model reads only text.", stacklevel=6)
        return None
    with naming_damage(files.name, files.hub):
        return Tower(settings, TowerWeights.in_files([path], family), processor_sources(files))


def processor_sources(files: ModelFiles) -> list[dict[str, str]]:
    """Returns where a model's processor may be. An adapter that has none takes that of its base model."""
    cache = {"cache_dir": str(files.hub["cache_dir"])} if files.hub.get("cache_dir") else {}
    own = [files.origin | cache] if files.origin else []
    return own + (processor_sources(files.base) if files.base else [])


def load_processor(sources: list[dict[str, str]]) -> ProcessorMixin:
    """Loads that of the first source that has one. Raises `ValueError` with the reason if it cannot."""
    for source in sources:
        hub = hub_options_in(source) | revision_and_subfolder(source)
        try:
            if find_file(source["name"], *_PROCESSOR_CONFIGS, **hub):
                processor = AutoProcessor.from_pretrained(source["name"], trust_remote_code=False, **hub)
                if isinstance(processor, ProcessorMixin):
                    return processor
        except (ImportError, OSError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())
            advice = "" if is_torchvision_available() else " Many need torchvision, which the extra `images` installs."
            raise ValueError(f"The model's processor cannot be loaded: {reason}{advice}") from error
    raise ValueError("The model has no processor for its images. Save one in its folder, by its save_pretrained.")


def write_tower(tower: Tower, staging: Path, folder: Path) -> None:
    """Puts into `staging` the tower, and its processor as `write_processor` does."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tower.weights.read_all().items()}
    save_file(tensors, staging / TOWER_FILE, metadata={"format": "pt"})
    write_processor(tower, staging, folder)


def write_processor(tower: Tower, staging: Path, folder: Path) -> None:
    """Puts into `staging` those parts of a tower's processor that the `folder` of the save does not have."""
    groups = _PROCESSOR_FILES, _TOKENIZER_FILES, _TEMPLATE_FILES
    wanted = [name for group in groups if not any((folder / name).exists() for name in group) for name in group]
    found = _processor_files(tower, wanted) if wanted else {}
    for name, path in found.items():
        shutil.copyfile(path, staging / name)
    if not any(name in found or (folder / name).exists() for name in _PROCESSOR_CONFIGS):
        advice = f"Save it there too, with processor.save_pretrained({str(folder)!r})."
        warnings.warn(f"The processor of this model was not found, so it was not saved. {advice}", stacklevel=4)
    # A trainer deletes its older checkpoints, and the model may have come from one.
    tower.last_saved_in = str(folder.absolute())


def _processor_files(tower: Tower, names: list[str]) -> dict[str, str]:
    """Returns the paths of those of these files that the first source with a processor has."""
    last_save = [{"name": tower.last_saved_in}] if tower.last_saved_in else []
    for source in (*tower.processor_sources, *last_save):
        hub = hub_options_in(source) | revision_and_subfolder(source)
        try:
            if find_file(source["name"], *_PROCESSOR_CONFIGS, **hub):
                return {name: path for name in names if (path := find_file(source["name"], name, **hub))}
        except (OSError, ValueError):  # The folder is gone, or the Hub is out of reach. That must not stop a save.
            continue
    return {}
