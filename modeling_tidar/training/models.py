"""Builds the model and the tokenizer of a recipe's `model` section."""

import contextlib
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..backbone.heads import key_heads_of
from ..backbone.training_masks import MOST_DENSE_SLOTS
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.tokenizer_files import tokenizer_of
from ..configuration_tidar import TiDARConfig
from ..internals import attention_of
from ..loading.plan import plan_conversion
from ..modeling_tidar import TiDARForCausalLM


def model_and_tokenizer(settings: dict[str, Any]) -> tuple[TiDARForCausalLM, PreTrainedTokenizerBase]:
    settings = dict(settings)
    backbone = settings.pop("backbone", None)
    tokenizer_name = settings.pop("tokenizer", None)
    options: dict[str, Any] = {"dtype": "float32"} | settings
    plan = plan_conversion(backbone, **options) if backbone else None
    if tokenizer_name:
        tokenizer = tokenizer_of(tokenizer_name, revision_and_subfolder(settings))
    elif plan:
        tokenizer = plan.backbone.load_tokenizer()
    else:
        raise ValueError("The recipe needs model.backbone or, to train from scratch, model.tokenizer.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = TiDARForCausalLM.from_plan(plan) if plan else _from_scratch(settings, tokenizer)
    if len(tokenizer) > model.config.vocab_size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, the model only {model.config.vocab_size}.")
    return model, tokenizer


def _from_scratch(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> TiDARForCausalLM:
    defaults = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    if "d_output" not in settings:
        defaults["vocab_size"] = len(tokenizer)
    return AutoModelForCausalLM.from_config(TiDARConfig(**defaults | settings))


def use_flex(model: TiDARForCausalLM, length: int) -> bool:
    """Switches to flex attention if rows of `length` tokens are long, and the backbone is within its limits."""
    config = model.backbone.config
    width = min(head_dim for _, head_dim in key_heads_of(config))
    has_dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    if 2 * length > MOST_DENSE_SLOTS and width >= 16 and not has_dropout:
        with contextlib.suppress(ValueError):  # Its family has none.
            model.backbone.set_attn_implementation("flex_attention")
    return attention_of(config) == "flex_attention"
