"""A model in GGUF, with the config, the generation config and the tokenizer that Transformers would have for it."""

import copy
import functools
import os

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast

from .architectures import architecture_of, settings_in
from .parts import read_parts
from .rope import FREQUENCIES, LONG_FACTORS, SHORT_FACTORS, parameters_in_tensors
from .vocabulary import end_token_ids, suppressed_token_ids, tokenizer_of


class GgufFile:
    """Takes any part of a model. Raises `ValueError` for one that is damaged, or that cannot be read as it is meant.

    Attributes:
        metadata: The value of each key.
        tensors: Those of all parts, by their names.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        header = read_parts(self.path)
        self.metadata, self.tensors = header
        self.architecture = architecture_of(self.path, header)
        if "token_embd.weight" not in self.tensors:
            raise ValueError(f"{self.path} holds no language model: it has no embeddings.")
        self._settings = settings_in(self.path, header)
        if not any(name.startswith("blk.0.") for name in self.tensors):
            raise ValueError(f"{self.path} has no first layer. If it is an MTP head, name its model's file.")

    @property
    def is_quantized(self) -> bool:
        return not all(tensor.is_float for tensor in self.tensors.values())

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        settings = copy.deepcopy(self._settings)
        if settings["model_type"] not in CONFIG_MAPPING:
            raise ValueError(f"{self.path} holds a {settings['model_type']} model, which needs a newer Transformers.")
        settings["vocab_size"] = self.tensors["token_embd.weight"].shape[0]
        settings["tie_word_embeddings"] = "output.weight" not in self.tensors
        if table := self.tensors.get("per_layer_token_embd.weight"):
            settings["vocab_size_per_layer_input"] = table.shape[0]
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
            settings[f"{name}_token_id"] = self.metadata.get(f"tokenizer.ggml.{key}_token_id")
        if rope := settings.get("rope_parameters"):
            rope = rope.get("full_attention", rope)
            names = [name for name in (FREQUENCIES, LONG_FACTORS, SHORT_FACTORS) if name in self.tensors]
            try:
                rope |= parameters_in_tensors(rope, {name: self.tensors[name].mapped().float() for name in names})
            except ValueError as reason:
                raise ValueError(f"{self.path} {reason}.") from None
        try:
            return AutoConfig.for_model(**settings)
        except (ValueError, StrictDataclassError) as error:
            raise ValueError(f"Transformers refuses the settings in {self.path}: {error}") from error

    def generation_config(self) -> GenerationConfig:
        config = GenerationConfig.from_model_config(self.config)
        config.eos_token_id = end_token_ids(self.metadata) or None
        config.suppress_tokens = suppressed_token_ids(self.metadata) or None
        return config

    def tokenizer(self) -> PreTrainedTokenizerFast:
        return tokenizer_of(self.metadata)
