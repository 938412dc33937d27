"""Builds the model and the tokenizer of a recipe's `model` section."""

import contextlib
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..backbone.heads import key_heads_of
from ..backbone.training_masks import MOST_DENSE_SLOTS
from ..checkpoints.downloads import place_in
from ..checkpoints.tokenizer_files import tokenizer_of
from ..checkpoints.wrappers import base_of_adapter
from ..checks import check_has_config
from ..configuration_tidar import TiDARConfig
from ..internals import attention_of
from ..modeling_tidar import TiDARForCausalLM


def load_tokenizer(settings: dict[str, Any]) -> PreTrainedTokenizerBase:
    if not (name := settings.get("tokenizer", settings.get("backbone"))):
        raise ValueError("The recipe needs model.backbone or, to train from scratch, model.tokenizer.")
    if "backbone" in settings and not base_of_adapter(settings["backbone"], **place_in(settings)):
        check_has_config(settings["backbone"], settings.get("subfolder"))
    tokenizer = tokenizer_of(name, place_in(settings))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def build_model(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> TiDARForCausalLM:
    settings = {name: value for name, value in settings.items() if name != "tokenizer"}
    if backbone := settings.pop("backbone", None):
        settings.setdefault("dtype", "float32")
        model = TiDARForCausalLM.from_backbone(backbone, **settings)
    else:
        defaults = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        defaults |= {} if "d_output" in settings else {"vocab_size": len(tokenizer)}
        model = AutoModelForCausalLM.from_config(TiDARConfig(**defaults | settings))
    if len(tokenizer) > model.config.vocab_size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, the model only {model.config.vocab_size}.")
    return model


def use_flex(model: TiDARForCausalLM, length: int) -> bool:
    """Switches to flex attention if rows of `length` tokens are long, and the backbone is within its limits."""
    config = model.backbone.config
    width = min(head_dim for _, head_dim in key_heads_of(config))
    has_dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    if 2 * length > MOST_DENSE_SLOTS and width >= 16 and not has_dropout:
        with contextlib.suppress(ValueError):  # Its family has none.
            model.backbone.set_attn_implementation("flex_attention")
    return attention_of(config) == "flex_attention"
