"""From the argument `drafter=` to what guesses for a backbone."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from ..checkpoints import nemotron
from ..checkpoints.drafter_files import DrafterFiles, bundled_for, find_drafter
from ..checkpoints.gguf.names import locate_gguf
from ..checkpoints.resolving import ModelFiles, resolve_repository
from ..configuration_tidar import TiDARConfig
from ..draft_models.dflash import check_dflash
from ..draft_models.dflash_format import is_published
from ..draft_models.mtp import find_mtp, may_have_mtp
from .loaded_model import LoadedModel

KEYWORDS = "auto", "bundled", "self", "mtp"
# A draft model as `config.draft_model` records it: its `name`, and any `kind`, `revision` and `subfolder`.
DraftModelRecord = dict[str, str]
SELF = {"name": "self"}  # The 4-bit copy.
OPTIONAL_COPY = {"name": "auto"}  # That copy, where it can serve and the small model of "auto" does not guess.
SECOND_PASS = {"name": "self", "kind": "second_pass"}


@dataclass(frozen=True)
class Guessers:
    """What guesses for a model, beside lookup and recycling.

    Attributes:
        drafter: The trained weights of its masks and its previous-token head. Without them, those are new.
        draft_model: Another network.
        wants_small_model: Whether the small model of "auto" is to guess too, if the backbone is large enough.
        fallback: What takes the place of all this if the weights, once they are loaded, show that it cannot serve.
            Without a fallback, that is an error.
    """

    drafter: DrafterFiles | None = None
    draft_model: DraftModelRecord | None = None
    wants_small_model: bool = False
    fallback: "Guessers | None" = None

    def without_small_model(self) -> "Guessers":
        return Guessers(self.drafter, self.draft_model, fallback=self.fallback and self.fallback.without_small_model())


def automatic(backbone: ModelFiles | LoadedModel, hub: dict[str, Any]) -> Guessers:
    """Returns what "auto" means: the small model, beside the bundled drafter or else the backbone's MTP head."""
    guessers = Guessers(draft_model=dict(OPTIONAL_COPY), wants_small_model=True)
    with contextlib.suppress(ValueError, FileNotFoundError):
        guessers = Guessers(draft_model=_mtp_head(backbone, hub), wants_small_model=True, fallback=guessers)
    if bundled_for(backbone.config_dict):
        guessers = Guessers(find_drafter("bundled", backbone.config_dict), wants_small_model=True, fallback=guessers)
    return guessers


def choose_guessers(
    drafter: str | os.PathLike[str] | DrafterFiles | None, backbone: ModelFiles | LoadedModel, hub: dict[str, Any]
) -> Guessers:
    """`hub` has the options of a download, with the `revision` and `subfolder` of a `drafter` that is a name."""
    brings_masks = isinstance(backbone, ModelFiles) and nemotron.is_nemotron(backbone.config_dict)
    if brings_masks and drafter in (None, "auto"):
        return Guessers(draft_model=dict(SECOND_PASS))
    if drafter is None:
        return Guessers()
    if drafter == "auto":
        return automatic(backbone, hub)
    chosen = drafter if isinstance(drafter, DrafterFiles) else _named(drafter, backbone, hub)
    if not isinstance(chosen, DrafterFiles):
        return Guessers(draft_model=chosen)
    return Guessers(chosen, dict(SECOND_PASS) if brings_masks else None)


def _named(
    drafter: str | os.PathLike[str], backbone: ModelFiles | LoadedModel, hub: dict[str, Any]
) -> DrafterFiles | DraftModelRecord:
    """Raises `ValueError` for a published drafter that does not fit the backbone."""
    if drafter == "bundled":
        return find_drafter(drafter, backbone.config_dict)
    if drafter == "self":
        return dict(SELF)
    if drafter == "mtp":
        return _mtp_head(backbone, hub)
    if locate_gguf(drafter, hub):
        raise ValueError(f"The drafter {str(drafter)!r} is in GGUF, from which no drafter is read. Name its original.")
    files = resolve_repository(drafter, hub)
    record = files.origin or {}
    if is_published(files.config_dict):
        record = record | {"kind": "dflash"}
        check_dflash(record, backbone.config.get_text_config(), **hub)
        return record
    if files.config_dict.get("model_type") in (None, TiDARConfig.model_type):
        return find_drafter(drafter, **hub)
    return record


def _mtp_head(backbone: ModelFiles | LoadedModel, hub: dict[str, Any]) -> DraftModelRecord:
    """Raises `ValueError` if the backbone's files have none. Only their headers are downloaded."""
    repository = backbone.repository
    if repository is None:
        raise ValueError('drafter="mtp" reads the head from the files of the model. Give its folder or Hub id.')
    config = backbone.config.get_text_config()
    if not (may_have_mtp(config.to_dict()) and find_mtp(repository, config.num_hidden_layers, **hub)[1]):
        raise ValueError(f"{repository['name']!r} has no MTP head. A fine-tuned or quantized copy often lacks it.")
    return repository | {"kind": "mtp"}
