"""The architectures that are read. Each has been compared with its stock model, through llama.cpp's converter."""

from collections.abc import Callable
from typing import NamedTuple

from . import settings
from .header import Header
from .keys import Keys
from .settings import Settings
from .vocabulary import check_vocabulary


class Architecture(NamedTuple):
    """How a file's keys are read, and what the converter has done to its weights.

    Attributes:
        settings: Gives the settings of the stock model's config.
        interleaves_heads: Whether the two halves of each query and key head come in turn, row by row.
        adds_one_to_norms: Whether a norm's weights hold the 1 that the stock model adds as it runs.
        norm_after_attention: The file's name for `post_attention_layernorm`.
    """

    settings: Callable[[Keys], Settings]
    interleaves_heads: bool = False
    adds_one_to_norms: bool = False
    norm_after_attention: str = "ffn_norm"


_POST = "post_attention_norm"
ARCHITECTURES = {
    "falcon": Architecture(settings.falcon),
    "gemma2": Architecture(settings.gemma2, adds_one_to_norms=True, norm_after_attention=_POST),
    "gemma3": Architecture(settings.gemma3, adds_one_to_norms=True, norm_after_attention=_POST),
    "gemma4": Architecture(settings.gemma4, norm_after_attention=_POST),
    "gpt-oss": Architecture(settings.gpt_oss, norm_after_attention=_POST),
    "gpt2": Architecture(settings.gpt2),
    "granite": Architecture(settings.granite, interleaves_heads=True),
    "granitehybrid": Architecture(settings.granitehybrid, interleaves_heads=True),
    "granitemoe": Architecture(settings.granite, interleaves_heads=True),
    "lfm2": Architecture(settings.lfm2),
    "lfm2moe": Architecture(settings.lfm2moe),
    "llama": Architecture(settings.llama, interleaves_heads=True),
    "minimax-m2": Architecture(settings.minimax_m2),
    "mistral3": Architecture(settings.mistral3, interleaves_heads=True),
    "nemotron": Architecture(settings.nemotron, adds_one_to_norms=True),
    "phi3": Architecture(settings.phi3),
    "qwen2": Architecture(settings.qwen2),
    "qwen2moe": Architecture(settings.qwen2moe),
    "qwen3": Architecture(settings.qwen3),
    "qwen35": Architecture(settings.qwen35, adds_one_to_norms=True, norm_after_attention=_POST),
    "qwen35moe": Architecture(settings.qwen35moe, adds_one_to_norms=True, norm_after_attention=_POST),
    "qwen3moe": Architecture(settings.qwen3moe),
    "smollm3": Architecture(settings.smollm3, interleaves_heads=True),
    "stablelm": Architecture(settings.stablelm),
    "starcoder2": Architecture(settings.starcoder2),
}


def architecture_of(path: str, header: Header) -> Architecture:
    """Raises `ValueError` for a file that holds no language model, or one that is not read."""
    name = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"{path} holds no language model. Its type is {kind!r}.")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ValueError(
            f"{path} has the architecture {name!r}, which TiDAR does not read from GGUF. Load the model's original "
            f"checkpoint instead. It reads {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def settings_in(path: str, header: Header) -> Settings:
    """Raises `ValueError` for an architecture, a key or a tokenizer that cannot be honoured."""
    keys = Keys(path, header)
    found = architecture_of(path, header).settings(keys)
    keys.check_all_read()
    try:
        check_vocabulary(header.metadata)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return found
