"""Gets the `Tower` of a vision-language model that is being converted."""

from typing import Any

from transformers import PreTrainedModel

from ..checkpoints.resolving import ModelFiles
from ..checkpoints.tower_files import processor_sources, stock_tower_weights
from ..checkpoints.wrappers import tensors_of_adapter
from ..runners.native.weights.deferred import values_of
from ..vision.families import Family, family_of
from ..vision.tower import Tower, tower_settings
from ..vision.weights import TowerWeights, stored_name
from .loaded_model import LoadedModel


def tower_of(backbone: ModelFiles | LoadedModel, whole: PreTrainedModel, options: dict[str, Any]) -> Tower | None:
    """`whole` is what was read or copied of the `backbone`, with these `options` and with any adapter merged."""
    family = family_of(backbone.config_dict)
    if family is None:
        return None
    if isinstance(backbone, LoadedModel):
        weights = _held_by(whole, family)
        name = str(whole.name_or_path)
        sources = [backbone.origin or {"name": name}] if name else []
    else:
        weights = _in_files(backbone, family, options) or _held_by(whole, family)
        sources = processor_sources(backbone)
    config = whole.config if "text_config" in whole.config.sub_configs else backbone.config
    config_dict = config.to_dict()
    return Tower(tower_settings(config_dict), weights, sources) if weights and family_of(config_dict) else None


def _in_files(files: ModelFiles, family: Family, options: dict[str, Any]) -> TowerWeights | None:
    """Returns None if an adapter changes the tower."""
    if files.base is None:
        return stock_tower_weights(files, family, options)
    is_adapted = any(stored_name(name, family) for name in tensors_of_adapter(files.name, **files.hub))
    return None if is_adapted else _in_files(files.base, family, options)


def _held_by(whole: PreTrainedModel, family: Family) -> TowerWeights:
    """Weights that are offloaded to disk are left out."""
    tensors = {stored_name(key, family): tensor for key, tensor in whole.state_dict().items()}
    return TowerWeights.in_memory(
        {name: values_of(tensor).cpu() for name, tensor in tensors.items() if name and not tensor.is_meta}
    )
