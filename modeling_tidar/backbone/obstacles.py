"""What a stock model's config and modules tell of whether it can be a backbone, and on which runners."""

import contextlib
from collections.abc import Iterator

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, Cache, PreTrainedConfig

from .adapter import Backbone
from .attention_masks import ATTENTION_IN, layer_kinds
from .mixers import mixers_of

UNKNOWN_LAYERS = "its {} layers cannot follow a tree-shaped attention mask"


def other_layer_types(config: PreTrainedConfig) -> list[str]:
    """Returns the kinds of layer in a config that we make no attention mask for, such as indexed attention."""
    return sorted(layer_kinds(config) - ATTENTION_IN.keys())


def obstacle_in(backbone: Backbone) -> str | None:
    """Returns why a model cannot be a backbone, if that shows without a forward."""
    if type(backbone.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "AutoModelForCausalLM does not know its config, so a checkpoint would not load"
    if kinds := other_layer_types(backbone.config):
        return UNKNOWN_LAYERS.format(kinds[0])
    if not backbone.is_recurrent:
        return None
    if not hasattr(Cache, "get_recurrent_states_to_keep") or not hasattr(Cache, "get_conv_state"):
        return "its recurrent or convolutional layers need Transformers 5.27 or newer, which can roll them back"
    mixers = mixers_of(backbone.decoder)
    if not mixers:
        return "its recurrent layers keep their state in a way of their own"
    if any(hasattr(backbone.decoder.get_submodule(mixers[0]), name) for name in ("dt_proj", "dt_proj_weight")):
        return "Transformers' scan for the first Mamba cannot read several tokens from a given state"
    return None


def why_only_plain(backbone: Backbone) -> str | None:
    """Returns why only the plain runner can run a backbone, if that is so."""
    if backbone.is_recurrent:
        return "it has recurrent or convolutional layers"
    if backbone.reads_ids:
        return "its layers read the ids of tokens"
    if backbone.temperature_tuned_layers:
        return "it scales queries by their positions"
    return None


def local_window(config: PreTrainedConfig) -> int:
    """Returns how many slots a layer with local attention, as in GPT-Neo, looks back. 0 without such layers."""
    return getattr(config, "window_size", None) or 0


@contextlib.contextmanager
def short_sliding_window(config: PreTrainedConfig) -> Iterator[None]:
    """Shortens the sliding window, if there is one, so that a few tokens show how the backbone applies it."""
    window = vars(config).get("sliding_window")
    try:
        if window:
            config.sliding_window = 2
        yield
    finally:
        if window:
            config.sliding_window = window
