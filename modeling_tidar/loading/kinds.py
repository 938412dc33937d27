"""Tells what kind of model `from_pretrained` was given."""

import contextlib
from typing import Any, Literal

from huggingface_hub.errors import HfHubHTTPError

from ..checkpoints.conversion import settings_of
from ..checkpoints.damage import check_no_tidar_code, check_no_tidar_weights
from ..checkpoints.downloads import hub_options_in, place_in
from ..checkpoints.drafter_files import is_drafter_alone
from ..checkpoints.gguf.names import locate_gguf
from ..configuration_tidar import TiDARConfig


def kind_of(source: Any, options: dict[str, Any]) -> Literal["checkpoint", "drafter", "stock"]:
    """An adapter is of the kind of its base model. What cannot be read counts as a checkpoint, whose loading says why.

    Raises `ValueError` for a checkpoint whose config would pass for that of a stock model.
    """
    if source is None:
        return "checkpoint"
    if locate_gguf(source, options):
        return "stock"
    hub = hub_options_in(options) | place_in(options)
    with contextlib.suppress(HfHubHTTPError, ValueError):
        if is_drafter_alone(source, **hub):
            return "drafter"
    try:
        settings = settings_of(source, options)
    except (PermissionError, ConnectionError):
        raise
    except (OSError, ValueError):
        return "checkpoint"
    model_type = settings.get("model_type")
    if model_type == TiDARConfig.model_type or (model_type is None and "text_config" in settings):
        return "checkpoint"
    check_no_tidar_weights(source, settings, hub)
    check_no_tidar_code(source, hub)
    if model_type is None:
        raise ValueError(f"The config.json of {str(source)!r} has no model_type, so it describes no model.")
    return "stock"
