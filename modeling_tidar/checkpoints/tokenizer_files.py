"""Loads the tokenizer that belongs to a model."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from . import nemotron
from .damage import naming_damage
from .downloads import find_file, hub_options_in, loading, place_in
from .gguf.file import GgufFile
from .gguf.names import find_gguf
from .saving import SOURCE_FILE
from .wrappers import base_of_adapter

_CONFIG = "tokenizer_config.json"
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "spiece.model"


def tokenizer_of(name: str, place: dict[str, Any], **options: Any) -> PreTrainedTokenizerBase:
    """Loads a model's tokenizer. An adapter or a checkpoint that has none gets that of the model it was made from.

    `place` has the options of a download, and `options` go to `AutoTokenizer`.
    """
    if path := find_gguf(name, place):
        return GgufFile(path).tokenizer()
    base = base_of_adapter(name, **place)
    if base and not find_file(name, _CONFIG, **place):
        return tokenizer_of(base[0], hub_options_in(place) | base[1], **options)
    with loading(name, (_CONFIG, "tokenizer.json", "chat_template.jinja"), place), naming_damage(name, place):
        settings = PreTrainedConfig.get_config_dict(name, **place)[0]
        if settings.get("model_type") == "tidar" and not find_file(name, _CONFIG, *_VOCABULARIES, **place):
            return _tokenizer_of_backbone(name, settings, place)
        # Transformers would offer to run the remote code of this config.
        config = nemotron.stock_config(settings) if nemotron.is_nemotron(settings) else None
        return _load(name, place, options | {"config": config})


def _load(name: str, place: dict[str, Any], options: dict[str, Any]) -> PreTrainedTokenizerBase:
    """Without a vocabulary, Transformers asks for a package to be installed, or makes a tokenizer without tokens."""
    missing = FileNotFoundError(f"{name} holds no tokenizer: it lacks tokenizer.json. Save the model's own there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options, **place)
    except (ImportError, OSError, TypeError, ValueError) as error:
        if isinstance(error, json.JSONDecodeError) or find_file(name, *_VOCABULARIES, **place):
            raise
        raise missing from error
    if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), "▁"}:
        raise missing
    return tokenizer


def _tokenizer_of_backbone(name: str, settings: dict[str, Any], place: dict[str, Any]) -> PreTrainedTokenizerBase:
    local_sources = Path(name, place.get("subfolder") or "", SOURCE_FILE)
    if local_sources.is_file():
        settings = settings | json.loads(local_sources.read_bytes())
    source = settings.get("backbone_source") or {"name": settings.get("text_config", {}).get("_name_or_path")}
    advice = f"Save one there, with tokenizer.save_pretrained({name!r})."
    if not source.get("name"):
        raise FileNotFoundError(f"{name} holds no tokenizer, and does not say where its backbone is. {advice}")
    # A mirror or a cache may lack the commit.
    for backbone_place in (place_in(source), place_in(source | {"revision": None})):
        try:
            # Nobody has agreed to run code from a place that a file names.
            return tokenizer_of(source["name"], hub_options_in(place) | backbone_place, trust_remote_code=False)
        except (PermissionError, ConnectionError):
            raise
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
    raise FileNotFoundError(
        f"{name} holds no tokenizer, and that of its backbone {source['name']!r} cannot be loaded ({reason}). {advice}"
    )
