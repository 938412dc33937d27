"""Loads a drafter without being told its backbone, as `from_pretrained` loads a LoRA adapter."""

import os
from collections.abc import Callable
from typing import Any

from huggingface_hub.errors import HfHubHTTPError

from ..configuration_tidar import SETTING_NAMES, TiDARConfig
from ..internals import attention_of
from .conversion import HUB_ARGUMENTS, check_saved_config
from .downloads import naming_refusals, place_in
from .drafter_files import is_drafter_alone

# What the Auto classes add to a call. `trust_remote_code` stops here: it was not given for a model that a file names.
_FROM_AUTO = ("_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path", "trust_remote_code", "proxies")


def _split(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments that hold for any download, and those that say where the drafter is."""
    return {name: kwargs[name] for name in HUB_ARGUMENTS if kwargs.get(name) is not None}, place_in(kwargs)


def names_a_drafter(source: object, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments of `from_pretrained` name a drafter alone. If they name nothing, that call will say so."""
    hub, place = _split(kwargs)
    try:
        return isinstance(source, str | os.PathLike) and is_drafter_alone(source, **hub, **place)
    except (HfHubHTTPError, ValueError):
        return False


def find_backbone(source: str | os.PathLike[str], config: TiDARConfig, **hub: Any) -> tuple[str, dict[str, str]]:
    """Returns the name of a drafter's backbone, and its `revision` and `subfolder` if it has any."""
    saved: Any = config.backbone_source or {"name": config.text_config.name_or_path}
    advice = f"Name it: from_backbone(BACKBONE, drafter={str(source)!r}), or --model BACKBONE --drafter {source}."
    if not (isinstance(saved, dict) and saved.get("name") and all(isinstance(own, str) for own in saved.values())):
        raise ValueError(f"The drafter {str(source)!r} does not say where its backbone is. {advice}")
    # A mirror or a cache may lack the commit. The fingerprint tells whether the newest one has the same weights.
    for place in (place_in(saved), place_in(saved | {"revision": None})):
        try:
            if check_saved_config(saved["name"], **hub, **place).get("model_type") not in (None, config.model_type):
                return saved["name"], place
            reason = "it is no stock model"
        except PermissionError:
            raise
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
    raise FileNotFoundError(
        f"Cannot find {saved['name']!r}, the backbone of the drafter {str(source)!r}: {reason}. {advice}"
    )


def load_alone(from_backbone: Callable[..., Any], source: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    """Returns what `from_pretrained` would. Its `revision` and `subfolder` are the drafter's."""
    if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise ValueError(
            f"Load the drafter {str(source)!r} first, and then the adapter with PeftModel.from_pretrained."
        )
    hub, place = _split(kwargs)
    with naming_refusals(source):
        config = kwargs.get("config") or TiDARConfig.from_pretrained(source, **hub, **place)
    name, backbone_place = find_backbone(source, config, **hub)
    left_out = (*_FROM_AUTO, *HUB_ARGUMENTS, "config", "revision", "subfolder", "output_loading_info")
    given = {name: getattr(config, name) for name in SETTING_NAMES}
    given |= {"attn_implementation": attention_of(config)} if attention_of(config) else {}
    given |= {key: value for key, value in kwargs.items() if key not in left_out}
    given |= {f"drafter_{key}": value for key, value in place.items()}
    model = from_backbone(name, drafter=source, trust_remote_code=False, **given, **backbone_place, **hub)
    nothing: dict[str, set[str]] = {f"{kind}_keys": set() for kind in ("missing", "unexpected", "mismatched")}
    return (model, nothing | {"error_msgs": []}) if kwargs.get("output_loading_info") else model
