"""Finds out what a model's name stands for: a folder or a Hub repository, an adapter of one, or a GGUF file."""

import contextlib
import copy
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub.errors import HFValidationError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, extract_commit_hash

from ..checks import check_has_config, check_layers
from ..configuration_tidar import TiDARConfig
from . import nemotron
from .downloads import (
    HUB_OPTIONS,
    Name,
    download_options,
    find_file,
    hub_options_in,
    naming_refusals,
    revision_and_subfolder,
)
from .gguf.file import GgufFile
from .gguf.names import find_gguf
from .tokenizer_files import read_tokenizer
from .wrappers import base_of_adapter


@dataclass(frozen=True)
class ModelFiles:
    """A model's name, resolved.

    Attributes:
        name: The folder, Hub id or file, as it was given.
        config_dict: The model's config. An adapter has that of its base model.
        hub: The options for a download of one of its files, with its `revision` and `subfolder`.
        origin: Its `name`, `revision` and `subfolder` as a config records them: an absolute path, or a commit.
        base: The base model of a PEFT adapter.
        gguf: The file, if the name stands for one in GGUF.
    """

    name: str
    config_dict: dict[str, Any] = field(default_factory=dict, repr=False)
    hub: dict[str, Any] = field(default_factory=dict, repr=False)  # It may hold a token.
    origin: dict[str, str] | None = None
    base: "ModelFiles | None" = None
    gguf: GgufFile | None = None

    @property
    def is_tidar(self) -> bool:
        """Whether it is a checkpoint or a drafter of ours, and no stock model."""
        model_type = self.config_dict.get("model_type")
        return model_type == TiDARConfig.model_type or (model_type is None and "text_config" in self.config_dict)

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        """The config with the defaults that its file leaves out. No code from the model's files is run."""
        if self.gguf:
            return self.gguf.config
        if nemotron.is_nemotron(self.config_dict):
            return nemotron.stock_config(self.config_dict)
        return AutoConfig.for_model(**copy.deepcopy(self.config_dict))

    @property
    def repository(self) -> dict[str, str] | None:
        """Where its other files are, such as a tokenizer or an MTP head. A GGUF file has none."""
        return None if self.gguf else self.origin

    def load_tokenizer(self, **options: Any) -> PreTrainedTokenizerBase:
        """`options` go to `AutoTokenizer`, but for those of a download, which it has already."""
        if self.gguf:
            return self.gguf.tokenizer()
        return read_tokenizer(self.name, self.hub, **{key: options[key] for key in options.keys() - HUB_OPTIONS})


def resolve(name: Name, options: Mapping[str, Any]) -> ModelFiles:
    """`options` are those of `from_pretrained`. It downloads configs alone, or else the GGUF file that holds one."""
    return resolve_gguf(name, options) or resolve_repository(name, options)


def resolve_gguf(name: Name, options: Mapping[str, Any]) -> ModelFiles | None:
    """Returns None for a name that means no GGUF file. Telling that may take a listing from the Hub."""
    path = find_gguf(name, options)
    if path is None:
        return None
    if options.get("gguf_file") or os.path.exists(name):
        origin = {"name": os.path.abspath(path)}
    else:
        origin = _origin(name, options, path)
    file = GgufFile(path)
    return ModelFiles(str(name), file.config.to_dict(), download_options(options), origin, gguf=file)


def resolve_repository(name: Name, options: Mapping[str, Any]) -> ModelFiles:
    """Takes a folder or a Hub id in the format of Transformers. A `config` among the `options` replaces its own."""
    hub = download_options(options)
    adapted = base_of_adapter(name, **hub)
    config = options.get("config")
    base = None
    if isinstance(config, PreTrainedConfig):
        config_dict = config.to_dict()
    elif adapted and not config:
        base_name, base_revision = adapted
        base = resolve_repository(base_name, hub_options_in(hub) | base_revision)
        config_dict = base.config_dict
    else:
        config_dict = read_config_dict(config or name, **hub)
    return ModelFiles(str(name), config_dict, hub, _origin(name, hub, _cached_config(name, hub)), base)


def read_config_dict(name: Name, **hub: Any) -> dict[str, Any]:
    """Refuses a folder without a config, and a config with too many layers, before anything is built."""
    check_has_config(name, hub.get("subfolder"))
    with naming_refusals(name):
        config_dict, _ = PreTrainedConfig.get_config_dict(name, **hub)
    check_layers(config_dict)
    return config_dict


def _cached_config(name: Name, hub: dict[str, Any]) -> str | None:
    with contextlib.suppress(HFValidationError):  # It names nothing, and loading it is going to say so.
        cached: dict[str, Any] = hub | {"local_files_only": True, "force_download": False}
        return find_file(name, CONFIG_NAME, ADAPTER_CONFIG_NAME, **cached)
    return None


def _origin(name: Name, options: Mapping[str, Any], downloaded: str | None) -> dict[str, str]:
    """The path of a file that was `downloaded` from a repository tells its commit."""
    if os.path.isdir(name):
        return {"name": os.path.abspath(name)} | revision_and_subfolder({"subfolder": options.get("subfolder")})
    commit = revision_and_subfolder({"revision": extract_commit_hash(downloaded, None)})
    return {"name": str(name)} | revision_and_subfolder(options) | commit
