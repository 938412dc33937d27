"""The settings of a TiDAR model."""

import copy
import dataclasses
import math
import os
import warnings
from typing import Any, NamedTuple, Self

from transformers import AutoConfig, GPT2Config, PreTrainedConfig

from .checks import MAX_LAYERS, check_choice, check_has_config, check_layers, check_number
from .internals import attention_of

FORMAT_VERSION = 5
MAX_RANK = 4096


class _Size(NamedTuple):
    """A size of the small model, which GPT-2's config names."""

    default: float | None
    largest: int
    other_names: tuple[str, ...]


_SIZES = {
    "vocab_size": _Size(50257, 2**21, ("d_output",)),
    "n_embd": _Size(256, 2**15, ("hidden_size", "d_model")),
    "n_layer": _Size(2, MAX_LAYERS, ("num_hidden_layers", "n_layers")),
    "n_head": _Size(4, 2**15, ("num_attention_heads", "n_heads")),
    "n_positions": _Size(4096, 2**24, ("max_position_embeddings", "max_len")),
    "n_inner": _Size(None, 2**18, ("intermediate_size",)),
    "dropout": _Size(0.0, 1, ()),
}
# GPT-2's name for each name that a size can be given under.
SIZE_NAMES = {name: gpt2_name for gpt2_name, size in _SIZES.items() for name in (gpt2_name, *size.other_names)}
# The largest value of each count that may also be None.
_OPTIONAL_COUNTS = {
    "d_input": 2**20,
    "head_width": 2**16,
    "draft_vocabulary": math.inf,
    "num_anchors": math.inf,
    "loss_chunk_size": math.inf,
    "loss_vocabulary": math.inf,
}
# The defaults beside a frozen backbone, where the drafter has to learn alone.
_FROZEN_RANK = 32
_FROZEN_DISTILLATION = 0.6
_BACKBONE_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
_COMMON_SETTINGS = ("attn_implementation", "name_or_path", "output_attentions", "torch_dtype", "use_cache")


def _take_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the sizes of the small model out of `settings`. Returns all of its sizes, under GPT-2's names."""
    given: dict[str, Any] = {}
    for name in [name for name in settings if name in SIZE_NAMES]:
        value = settings.pop(name)
        gpt2_name = SIZE_NAMES[name]
        is_count = name != "dropout"
        check_number(name, value, 1 if is_count else 0, _SIZES[gpt2_name].largest, whole=is_count)
        if given.setdefault(gpt2_name, value) != value:
            raise ValueError(f"{name}={value} contradicts {given[gpt2_name]}, given under its other name.")
    return {name: size.default for name, size in _SIZES.items()} | given


def _small_backbone(settings: dict[str, Any], full_context: bool) -> PreTrainedConfig:
    """Builds the GPT-2-style backbone from the flat sizes in `settings`, and takes those out of it."""
    gpt2_settings = _take_sizes(settings)
    known = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {*_BACKBONE_SETTINGS, *_COMMON_SETTINGS}
    if unknown := settings.keys() - known:
        name = min(unknown)
        raise ValueError(
            f"The small model has no setting {name}={settings[name]!r}. Its sizes are {', '.join(SIZE_NAMES)}. "
            "For another architecture, pass text_config."
        )
    width = gpt2_settings["n_embd"]
    heads = gpt2_settings["n_head"]
    if width % heads:
        raise ValueError(f"The hidden size, {width}, is not a multiple of the {heads} heads.")
    if full_context:
        gpt2_settings["n_positions"] *= 2  # Its masks stand after the row.
    dropout = float(gpt2_settings.pop("dropout"))
    gpt2_settings.update(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
    gpt2_settings.update(bos_token_id=None, eos_token_id=None)
    gpt2_settings.update({name: settings[name] for name in _BACKBONE_SETTINGS if name in settings})
    return GPT2Config(**gpt2_settings)


def _stock_config(text_config: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Returns `text_config` as a config. Raises `ValueError` unless it is that of a stock model of text alone."""
    if isinstance(text_config, dict):
        check_layers(text_config)
        text_config = AutoConfig.for_model(**text_config)
    if not isinstance(text_config, PreTrainedConfig) or text_config.model_type == TiDARConfig.model_type:
        raise ValueError(f"text_config must be the config of a stock causal LM, got {type(text_config).__name__}.")
    if "text_config" in text_config.sub_configs:
        raise ValueError(f"{text_config.model_type} reads more than text. from_backbone takes its language model.")
    return text_config


def _of_backbone(name: str) -> Any:
    """Returns a property that reads and writes a setting of `text_config`."""
    return property(
        lambda config: getattr(config.text_config, name), lambda config, value: setattr(config.text_config, name, value)
    )


class TiDARConfig(PreTrainedConfig):
    """The settings of `TiDARForCausalLM`. With no arguments, a small GPT-2-style model.

    Args:
        text_config: The config of the backbone, a stock causal LM. Without it, the flat sizes `vocab_size` (or
            `d_output`), `hidden_size` (`d_model`), `num_hidden_layers` (`n_layers`), `num_attention_heads`
            (`n_heads`), `max_position_embeddings` (`max_len`), `intermediate_size` and `dropout` set the small one.
        block_size: Masks in a block, from 1 to 256. A block guesses `block_size - 1` tokens.
        alpha: The loss is `(alpha * ar_loss + diffusion_loss) / (1 + alpha)`.
        training_mask: `"prefix"`, or `"full_context"`, under which a model cannot learn to draft.
        d_input: The width of `inputs_embeds`, when they are features that need a linear projection.
        freeze_backbone: Train the drafter alone.
        drafter_rank: The rank of the LoRA that applies to masks only, up to 4,096. 32 with a frozen backbone,
            otherwise 0.
        previous_token_head: Correct each mask given the tokens guessed before it. On with a frozen backbone.
        head_reach: How many tokens that head guesses past a block's last mask, or without a block, up to 8. Above 0
            it also reads the AR side's last hidden state, so with `block_size=1` it guesses alone.
        head_width: The width of that head's hidden layer. By default, twice the model's.
        draft_vocabulary: The drafter guesses only ids below this, which are the common tokens, and so needs less time.
        distillation: The share of a mask's target that is the AR distribution, the rest being its label. 0.6 with a
            frozen backbone, otherwise 0.
        num_anchors: Hang this many blocks on random labels of each training row, in place of the fixed grid.
        slot_weights: How much each mask of a block counts in the diffusion loss.
        loss_chunk_size: Compute the loss this many labels at a time, and return no logits in training.
        loss_vocabulary: In training, score masks against only this many likely tokens of a chunk, and its labels.
        backbone_fingerprint: A sample of a frozen backbone's weights. Converting and saving set it.
        backbone_source: The `name`, `revision` and `subfolder` of a frozen backbone. Converting sets it.
        draft_model: The same of a smaller model that guesses, or the name "self" or "auto". `drafter=` sets it.
        uses_small_model: Whether `drafter="auto"` has chosen its small model. That then guesses if it is in the cache.
        untrained_sample: A sample of the drafter's first weights, by which to tell that it has never been trained.
        vision_language_config: The config of the model that the backbone came from, less its `text_config`, if that
            reads images. Converting sets it.
        format_version: The version of the saved files. Loading converts older ones, so it is always the present one.
    """

    model_type = "tidar"
    sub_configs = {"text_config": AutoConfig}
    keys_to_ignore_at_inference = ["cache", "past_key_values", "ar_loss", "diffusion_loss"]

    vocab_size = _of_backbone("vocab_size")
    hidden_size = _of_backbone("hidden_size")
    num_hidden_layers = _of_backbone("num_hidden_layers")
    num_attention_heads = _of_backbone("num_attention_heads")
    max_position_embeddings = _of_backbone("max_position_embeddings")

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        *,
        block_size: int = 8,
        alpha: float = 1.0,
        training_mask: str = "prefix",
        d_input: int | None = None,
        freeze_backbone: bool = False,
        drafter_rank: int | None = None,
        previous_token_head: bool | None = None,
        head_reach: int = 0,
        head_width: int | None = None,
        draft_vocabulary: int | None = None,
        distillation: float | None = None,
        num_anchors: int | None = None,
        slot_weights: list[float] | None = None,
        loss_chunk_size: int | None = None,
        loss_vocabulary: int | None = None,
        backbone_fingerprint: list[float] | None = None,
        backbone_source: dict[str, str] | None = None,
        draft_model: dict[str, str] | None = None,
        uses_small_model: bool = False,
        untrained_sample: list[float] | None = None,
        vision_language_config: dict[str, Any] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        check_number("format_version", format_version, 1, whole=True)
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"These files have format version {format_version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade modeling-tidar."
            )
        if text_config is None:
            text_config = _small_backbone(kwargs, training_mask == "full_context")
        if misplaced := kwargs.keys() & {*SIZE_NAMES, "num_key_value_heads", "head_dim"}:
            name = min(misplaced)
            raise ValueError(f"{name}={kwargs[name]!r} was given beside text_config. Set sizes in text_config.")
        text_config = _stock_config(text_config)
        if drafter_rank is None:
            drafter_rank = _FROZEN_RANK if freeze_backbone else 0
        if previous_token_head is None:
            previous_token_head = freeze_backbone
        if distillation is None:
            distillation = _FROZEN_DISTILLATION if freeze_backbone else 0.0

        # A copy, since setting the attention implementation would otherwise change the caller's live model.
        self.text_config = copy.deepcopy(text_config)
        self.block_size = block_size
        self.alpha = alpha
        self.training_mask = training_mask
        self.d_input = d_input
        self.freeze_backbone = freeze_backbone
        self.drafter_rank = drafter_rank
        self.previous_token_head = previous_token_head
        self.head_reach = head_reach
        self.head_width = head_width
        self.draft_vocabulary = draft_vocabulary
        self.distillation = distillation
        self.num_anchors = num_anchors
        self.slot_weights = slot_weights
        self.loss_chunk_size = loss_chunk_size
        self.loss_vocabulary = loss_vocabulary
        self.backbone_fingerprint = backbone_fingerprint
        self.backbone_source = backbone_source
        self.draft_model = draft_model
        self.uses_small_model = uses_small_model
        self.untrained_sample = untrained_sample
        self.vision_language_config = vision_language_config
        self.format_version = FORMAT_VERSION
        self.check_settings()
        if training_mask == "full_context":
            warnings.warn(
                'Under training_mask="full_context" each mask can read its own answer, so the model does not learn '
                "to draft. Use it only to compare with code that trains this way.",
                stacklevel=2,
            )
        for name in _BACKBONE_SETTINGS:
            kwargs.setdefault(name, getattr(text_config, name, None))
        kwargs["tie_word_embeddings"] = bool(kwargs["tie_word_embeddings"])
        self.text_config.tie_word_embeddings = kwargs["tie_word_embeddings"]
        kwargs.setdefault("attn_implementation", attention_of(text_config))
        super().__init__(**kwargs)

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """As for any config, but a folder without one is an error. It would otherwise give the default settings."""
        check_has_config(pretrained_model_name_or_path, kwargs.get("subfolder"))
        return super().get_config_dict(pretrained_model_name_or_path, **kwargs)

    @classmethod
    def adopted(cls, config: PreTrainedConfig) -> Self:
        """Returns a config as one of this class. Under `trust_remote_code` it has the class in a checkpoint's files."""
        if isinstance(config, cls):
            return config
        if getattr(config, "model_type", None) != cls.model_type:
            raise TypeError(f"The config must be a TiDARConfig, got {type(config).__name__}. Give it as text_config.")
        settings = config.to_dict()
        settings.update(text_config=config.get_text_config(), attn_implementation=attention_of(config))
        return cls(**settings)

    def check_settings(self) -> None:
        """Raises `ValueError` for a bad setting. The model asks again, since `from_pretrained` overrides later."""
        check_layers(vars(self.text_config))
        check_number("block_size", self.block_size, 1, 256, whole=True)
        check_number("alpha", self.alpha, 0)
        check_choice("training_mask", self.training_mask, ("prefix", "full_context"))
        check_number("drafter_rank", self.drafter_rank, 0, MAX_RANK, whole=True)
        check_number("distillation", self.distillation, 0, 1)
        for name in ("freeze_backbone", "previous_token_head"):
            check_choice(name, getattr(self, name), (True, False))
        for name, largest in _OPTIONAL_COUNTS.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, largest, whole=True)
        check_number("head_reach", self.head_reach, 0, 8, whole=True)
        if self.head_reach and not self.previous_token_head:
            raise ValueError(f"head_reach={self.head_reach} needs previous_token_head=True.")
        if self.num_anchors and self.training_mask == "full_context":
            raise ValueError(f'num_anchors={self.num_anchors} cannot go with training_mask="full_context".')
        weights = self.slot_weights
        if weights is not None:
            if not isinstance(weights, list | tuple) or len(weights) != self.block_size or not any(weights):
                raise ValueError(f"slot_weights must be {self.block_size} numbers, not all zero, got {weights!r}.")
            for weight in weights:
                check_number("Each of slot_weights", weight, 0)


_WRITTEN_BY_US = (
    "backbone_fingerprint",
    "backbone_source",
    "draft_model",
    "uses_small_model",
    "untrained_sample",
    "vision_language_config",
    "format_version",
)
SETTING_NAMES = tuple(name for name in TiDARConfig.__init__.__kwdefaults__ or () if name not in _WRITTEN_BY_US)
