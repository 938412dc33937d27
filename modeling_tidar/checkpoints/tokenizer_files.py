"""Loads the tokenizer that belongs to a model."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from . import nemotron
from .damage import naming_damage
from .downloads import find_file, hub_options_in, loading, revision_and_subfolder
from .gguf.file import GgufFile
from .gguf.names import find_gguf
from .saving import SOURCE_FILE
from .wrappers import base_of_adapter

_CONFIG = "tokenizer_config.json"
# Where an older model that reads images keeps the chat template that holds. Only its processor looks there.
_PROCESSOR_TEMPLATE = "chat_template.json"
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "spiece.model"


def tokenizer_of(name: str, hub: dict[str, Any], **options: Any) -> PreTrainedTokenizerBase:
    """Loads the tokenizer of any name. `hub` has the options of a download, and `options` go to `AutoTokenizer`."""
    if path := find_gguf(name, hub):
        return GgufFile(path).tokenizer()
    return read_tokenizer(name, hub, **options)


def read_tokenizer(name: str, hub: dict[str, Any], **options: Any) -> PreTrainedTokenizerBase:
    """Takes a folder or a Hub id. An adapter or a checkpoint that has none gets that of the model it was made from."""
    base = base_of_adapter(name, **hub)
    if base and not find_file(name, _CONFIG, **hub):
        return read_tokenizer(base[0], hub_options_in(hub) | base[1], **options)
    with loading(name, (_CONFIG, "tokenizer.json", "chat_template.jinja"), hub), naming_damage(name, hub):
        config_dict = PreTrainedConfig.get_config_dict(name, **hub)[0]
        if config_dict.get("model_type") == "tidar" and not find_file(name, _CONFIG, *_VOCABULARIES, **hub):
            return _tokenizer_of_backbone(name, config_dict, hub)
        # Transformers would offer to run the remote code of this config.
        config = nemotron.stock_config(config_dict) if nemotron.is_nemotron(config_dict) else None
        tokenizer = _load(name, hub, options | {"config": config})
        reads_images = config_dict.get("vision_config") or config_dict.get("vision_language_config")
        if reads_images and (path := find_file(name, _PROCESSOR_TEMPLATE, **hub)):
            tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
        return tokenizer


def _load(name: str, hub: dict[str, Any], options: dict[str, Any]) -> PreTrainedTokenizerBase:
    """Without a vocabulary, Transformers asks for a package to be installed, or makes a tokenizer without tokens."""
    missing = FileNotFoundError(f"{name} holds no tokenizer: it lacks tokenizer.json. Save the model's own there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options, **hub)
    except (ImportError, OSError, TypeError, ValueError) as error:
        if isinstance(error, json.JSONDecodeError) or find_file(name, *_VOCABULARIES, **hub):
            raise
        raise missing from error
    if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), "▁"}:
        raise missing
    return tokenizer


def _tokenizer_of_backbone(name: str, config_dict: dict[str, Any], hub: dict[str, Any]) -> PreTrainedTokenizerBase:
    local_sources = Path(name, hub.get("subfolder") or "", SOURCE_FILE)
    if local_sources.is_file():
        config_dict = config_dict | json.loads(local_sources.read_bytes())
    source = config_dict.get("backbone_source") or {"name": config_dict.get("text_config", {}).get("_name_or_path")}
    advice = f"Save one there, with tokenizer.save_pretrained({name!r})."
    if not source.get("name"):
        raise FileNotFoundError(f"{name} holds no tokenizer, and does not say where its backbone is. {advice}")
    # A mirror or a cache may lack the commit.
    for location in (revision_and_subfolder(source), revision_and_subfolder(source | {"revision": None})):
        try:
            # Nobody has agreed to run code from a place that a file names.
            return tokenizer_of(source["name"], hub_options_in(hub) | location, trust_remote_code=False)
        except (PermissionError, ConnectionError):
            raise
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
    raise FileNotFoundError(
        f"{name} holds no tokenizer, and that of its backbone {source['name']!r} cannot be loaded ({reason}). {advice}"
    )
