"""From the argument `drafter=` to `config.draft_model`, and from that to a draft model."""

import contextlib
import os
from typing import Any

from transformers import PreTrainedConfig

from ..checkpoints.conversion import check_saved_config, source_of
from ..checkpoints.gguf.names import locate_gguf
from ..configuration_tidar import TiDARConfig
from ..draft_models.base import DraftModel
from ..draft_models.causal_lm import AUTO, SELF, CausalDraft
from ..draft_models.dflash import DFlash, check_dflash
from ..draft_models.dflash_format import is_published
from ..draft_models.mtp import Mtp, find_mtp, may_have_mtp
from ..draft_models.second_pass import SecondPass
from ..model.parts import ModelParts

KEYWORDS = "auto", "bundled", "self", "mtp"
SECOND_PASS = {"name": "self", "kind": "second_pass"}
Source = dict[str, str]


def draft_model_in(drafter: str | os.PathLike[str], target: Any, **hub: Any) -> Source | None:
    """Returns `config.draft_model` for a `drafter` other than "auto" and "mtp". None stands for trained masks.

    `target` returns the model's config. A published drafter that does not fit it raises `ValueError`.
    """
    if drafter in ("self", "bundled"):
        return dict(SELF) if drafter == "self" else None
    if locate_gguf(drafter, hub):
        raise ValueError(f"The drafter {str(drafter)!r} is in GGUF, from which no drafter is read. Name its original.")
    settings = check_saved_config(drafter, **hub)
    if not is_published(settings):
        return None if settings.get("model_type") in (None, TiDARConfig.model_type) else source_of(drafter, hub)
    source = (source_of(drafter, hub) or {}) | {"kind": "dflash"}
    check_dflash(source, target().get_text_config(), **hub)
    return source


def mtp_in(source: Source | None, config: PreTrainedConfig, **hub: Any) -> Source:
    """Returns `config.draft_model` for the head in the files of a model, or raises `ValueError` if there is none."""
    if source is None:
        raise ValueError('drafter="mtp" reads the head from the files of the model. Give its folder or Hub id.')
    config = config.get_text_config()
    if not (may_have_mtp(config.to_dict()) and find_mtp(source, config.num_hidden_layers, **hub)[1]):
        raise ValueError(f"{source['name']!r} has no MTP head. A fine-tuned or quantized copy often lacks it.")
    return source | {"kind": "mtp"}


def automatic(source: Source | None, model: ModelParts, **hub: Any) -> tuple[DraftModel, Source]:
    """Loads what "auto" means for a model from `source` that has no bundled drafter, and returns its source too."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        head = mtp_in(source, model.backbone.config, **hub)
        return load_draft_model(head, model, **hub), head
    return load_draft_model(AUTO, model), dict(AUTO)


def load_draft_model(source: Source, model: ModelParts, **hub: Any) -> DraftModel:
    """Loads what `config.draft_model` names."""
    if source == SECOND_PASS:
        return SecondPass()
    kind: Any = {"dflash": DFlash, "mtp": Mtp}.get(source.get("kind", ""), CausalDraft)
    return kind.load(source, model, **hub)
