"""Finds a GGUF file, checks it, and reads its config and its tokenizer."""

import functools
import importlib
import json
import math
import mmap
import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from huggingface_hub import snapshot_download
from packaging.version import Version
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast

from ..internals import gguf_header
from .downloads import find_file, hub_options_in, naming_refusals, place_in

# Our name for each architecture that Transformers reads slowly, in part or not at all.
FAMILIES = {name: name for name in ("llama", "smollm3", "granite", "granitemoe", "qwen2", "qwen3")}
FAMILIES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Many files name only one of the tokens that end an answer. llama.cpp knows the others by their text.
_ENDS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"


def transformers_gguf() -> Any:
    """Returns Transformers' package for GGUF."""
    if Version(transformers.__version__).release < (5, 27):
        raise ImportError("GGUF files need Transformers 5.27 or newer.")
    return importlib.import_module("transformers.integrations.gguf")


def is_gguf(name: object) -> bool:
    """Whether a model's name is that of a file, or is `repository:quantization`."""
    if not isinstance(name, str | os.PathLike) or os.path.isdir(name):
        return False
    text = os.fspath(name)
    return text.lower().endswith(".gguf") or os.path.isfile(text) or bool(re.fullmatch(r"[\w.-]+/[\w.-]+:[\w-]+", text))


def find_gguf(name: Any, options: dict[str, Any]) -> str | None:
    """Returns the local GGUF file that a name means, with or without the `gguf_file` in `options`, if it means one."""
    hub = hub_options_in(options) | place_in(options)
    if file := options.get("gguf_file"):
        if not (path := file if os.path.isfile(file) else find_file(name, file, **hub)):
            raise FileNotFoundError(f"{str(name)!r} has no file {file}.")
        return str(path)
    if not is_gguf(name) or os.path.isfile(name):
        return str(name) if is_gguf(name) else None
    if str(name).lower().endswith(".gguf"):
        raise FileNotFoundError(f"No such file: {name}")
    repository, _, kind = str(name).partition(":")
    pattern = "*[-._]" + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in kind) + ".gguf"
    hub.pop("subfolder", None)
    with naming_refusals(repository):
        folder = snapshot_download(repository, allow_patterns=pattern, ignore_patterns="*mmproj*", **hub)
    if len(found := [path for path in Path(folder).rglob(pattern) if "mmproj" not in path.name]) != 1:
        names = ", ".join(sorted(path.name for path in found)) or "none"
        raise FileNotFoundError(f"{repository!r} must have one GGUF file in {kind}, and has {names}.")
    return str(found[0])


class Tensor(NamedTuple):
    """A tensor in a file. `stored_shape` has the bytes of a row last, and `kind` is a type such as "Q4_K"."""

    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    kind: str
    offset: int


def _tensor(path: str, shape: tuple[int, ...], number: int, offset: int) -> Tensor:
    import gguf  # Few programs need it.

    try:
        kind = gguf.GGMLQuantizationType(number)
        return Tensor(shape, gguf.quant_shape_to_byte_shape(shape, kind), kind.name, offset)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is damaged, or newer than the installed package `gguf`: {error}") from error


@functools.lru_cache(maxsize=1)
def _header(path: str, *state: int) -> Any:
    """A command asks several times, and walking a vocabulary takes a while."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return gguf_header(content, path)


class GgufFile:
    """Raises `ValueError` for a file that is cut short, damaged or of another kind.

    Attributes:
        tensors: Each, by its name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError(f"{path} is no GGUF file. For another model, give its folder.")
        transformers_gguf()
        try:
            self.metadata, table, end = _header(self.path, (state := os.stat(path)).st_size, state.st_ctime_ns)
        except (struct.error, UnicodeDecodeError, OverflowError) as error:
            raise ValueError(f"{path} is cut short or damaged: its header cannot be read.") from error
        start, self.architecture = (
            end + -end % self.metadata.get("general.alignment", 32),
            self.metadata["general.architecture"],
        )
        self.tensors = {name: _tensor(self.path, shape, kind, start + offset) for name, shape, kind, offset in table}
        needed = max((own.offset + math.prod(own.stored_shape) for own in self.tensors.values()), default=0)
        if self.metadata.get("split.count", 1) > 1:
            raise ValueError(f"{path} is one part of a model. Join the parts with `llama-gguf-split --merge`.")
        if "token_embd.weight" not in self.tensors:
            raise ValueError(f"{path} holds no language model. Its architecture is {self.architecture!r}.")
        if (size := os.path.getsize(path)) < needed:
            raise ValueError(f"{path} is cut short: it has {size:,} of its {needed:,} bytes. Download it again.")

    @property
    def is_known(self) -> bool:
        """Whether its tensors can be read one by one. Otherwise only Transformers can load it."""
        return self.architecture in FAMILIES or self.architecture in transformers_gguf().GGUF_CONFIG_ARCHS

    @property
    def kinds(self) -> set[str]:
        return {tensor.kind for tensor in self.tensors.values()}

    def _own(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        if not self.is_known:
            return AutoConfig.from_pretrained(os.path.dirname(self.path) or ".", gguf_file=os.path.basename(self.path))
        if self.architecture not in FAMILIES:
            metadata = self.metadata | {"tokenizer.ggml.tokens": self.tensors["token_embd.weight"].shape[0]}
            return AutoConfig.for_model(**transformers_gguf().get_gguf_config(metadata, tuple(self.tensors)))
        settings = {name: value for key, name in _KEYS.items() if (value := self._own(key))}
        for name in {"num_hidden_layers", "hidden_size", "num_attention_heads"} - settings.keys():
            raise ValueError(f"{self.path} does not state its {name}.")
        family, heads = FAMILIES[self.architecture], settings["num_attention_heads"]
        settings = {"num_key_value_heads": heads, "rope_theta": 1e4, "rope_scaling": self._rope_scaling()} | settings
        settings |= {"vocab_size": self.tensors["token_embd.weight"].shape[0]}
        settings |= {"tie_word_embeddings": "output.weight" not in self.tensors}
        settings |= {"attention_bias": True} if "blk.0.attn_output.bias" in self.tensors else {}
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
            settings[f"{name}_token_id"] = self.metadata.get(f"tokenizer.ggml.{key}_token_id")
        if family == "llama" and "num_local_experts" in settings:
            family = "mixtral"
        elif family == "qwen3_moe":
            settings |= {"num_experts": settings.pop("num_local_experts", None), "norm_topk_prob": True}
        elif family == "smollm3" and (rotates := self._own("attention.rope_pattern")):
            settings["no_rope_layers"] = list(map(int, rotates))
        elif family == "gemma3_text":  # llama.cpp knows the 27B model, which has another scale, by its depth.
            is_largest = settings["num_hidden_layers"] == 62
            settings["query_pre_attn_scalar"] = settings["hidden_size"] // heads if is_largest else settings["head_dim"]
        return AutoConfig.for_model(family, **settings)

    def _rope_scaling(self) -> dict[str, Any] | None:
        if "rope_freqs.weight" in self.tensors:  # Llama 3 has its scaling as a factor for each frequency.
            factor = float(self.bytes_of("rope_freqs.weight").view("float32").max())
            bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
            return {"rope_type": "llama3", "factor": factor} | bands
        if (kind := self._own("rope.scaling.type", "none")) == "none":
            return None
        if kind not in ("linear", "yarn"):
            raise ValueError(f"{self.path} has the RoPE scaling {kind!r}, which TiDAR does not read.")
        length = {"original_max_position_embeddings": self._own("rope.scaling.original_context_length")}
        return {"rope_type": kind, "factor": self._own("rope.scaling.factor")} | (length if kind == "yarn" else {})

    def bytes_of(self, name: str) -> Any:
        """Maps a tensor into memory, with the bytes of each row along the last dimension."""
        return np.memmap(self.path, np.uint8, "c", self.tensors[name].offset, self.tensors[name].stored_shape)

    def generation_config(self) -> GenerationConfig:
        config = GenerationConfig.from_model_config(self.config)
        ends = {self.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")} - {None}
        ends |= {index for index, text in enumerate(self.metadata.get("tokenizer.ggml.tokens", ())) if text in _ENDS}
        config.eos_token_id = sorted(ends) or None
        return config

    def tokenizer(self) -> PreTrainedTokenizerFast:
        architecture, vocabulary, settings = (package := transformers_gguf()).get_gguf_tokenizer(self.path)
        backend, more = package.convert_gguf_tokenizer(architecture, vocabulary)
        if backend.get_vocab_size() > (count := len(vocabulary["tokens"])):  # Transformers has added GPT-2's end token.
            saved = json.loads(backend.to_str())
            saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < count]
            backend = backend.from_str(json.dumps(saved))
        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | more)
