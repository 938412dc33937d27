"""Reads the config of a DFlash or DSpark drafter, in each of its makers' packagings.

A wrong convention would only lower the share of right guesses. So whatever is not known here is refused by name.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedConfig, Qwen3Config

_PUBLISHED = "(?i)dflash|dspark|eagle|orthrus|_assistant|speculator"
_ARCHITECTURES = "DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel", "Lfm2DSparkDraftModel"
_NESTED_KEYS = {"target_layer_ids", "num_target_layers", "mask_token_id", "block_size", "sample_from_anchor"}
_NESTED_KEYS |= {"input_embedding_scale", "output_multiplier", "final_logit_softcapping", "projector_type"}
_NESTED_KEYS |= {"markov_rank", "markov_head_type", "attention_mode"}
_NESTED_KEYS |= {"enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha"}
# These belong to other bodies. The top of a config may hold any key of its target's, so it has no list of known ones.
_OTHER_KEYS = "selector_rank", "attention_sink_bias", "log_snr_conditioning", "causal_head", "aux_hidden_norms"
_BODY_KEYS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
_BODY_KEYS += ["head_dim", "rms_norm_eps", "hidden_act", "attention_bias", "max_position_embeddings", "layer_types"]
_BODY_KEYS += ["sliding_window", "use_sliding_window", "max_window_layers"]
_MOST_SLOTS = 256


def is_published(settings: dict[str, Any]) -> bool:
    """Whether a config is that of a drafter, known or not, and not of a model that writes text by itself."""
    names = [*(settings.get("architectures") or ()), settings.get("model_type")]
    return bool(settings.keys() & {"dflash_config", "speculators_model_type"} or re.search(_PUBLISHED, str(names)))


def target_in(settings: dict[str, Any]) -> str | None:
    """Returns the model that a drafter's config names as its target, if it names one."""
    return ((settings.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")


@dataclass(frozen=True)
class DFlashFormat:
    """How a drafter computes.

    Attributes:
        body: The config of its layers.
        taps: The hidden states that it reads from its target, as in `ModelParts`.
        target_sizes: What it says of that target's config.
        block_size: The slots of a block: the root, and then masks.
        mask_token: The id whose embedding a mask has.
        is_shifted: Whether a slot guesses the token after its own position. Otherwise it guesses the one there.
        sees_ahead: For each layer, whether a slot sees the later ones of its block.
        turns_neighbours: Whether its rotary positions pair neighbours, and not the two halves of a head.
        embedding_scale: What its config has the embeddings of a block multiplied by. See `scale_for`.
        is_from_z_lab: Whether it has z-lab's packaging.
        markov: The rank and the kind of DSpark's head, which looks at the token before a guess. The rank may be 0.
    """

    body: Qwen3Config
    taps: tuple[int, ...]
    target_sizes: dict[str, int]
    block_size: int
    mask_token: int
    is_shifted: bool
    sees_ahead: tuple[bool, ...]
    turns_neighbours: bool
    embedding_scale: float
    is_from_z_lab: bool
    markov: tuple[int, str]

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """Raises `ValueError`, with the rest of a sentence about the drafter, for a config that is not known."""
        _check_variant(settings)
        nested, is_wrapped = settings.get("dflash_config") or {}, "speculators_model_type" in settings
        given, layers = settings | nested, settings.get("transformer_layer_config") or settings
        body = _body_of(layers, given)
        sizes = {"hidden_size": given.get("target_hidden_size") or body.hidden_size}
        sizes |= {"vocab_size": layers.get("vocab_size"), "num_hidden_layers": given.get("num_target_layers")}
        block_size, markov = given.get("block_size", 8 if is_wrapped else 16), _markov_in(given)
        if not (isinstance(block_size, int) and 2 <= block_size <= _MOST_SLOTS):
            raise ValueError(f"has block_size={block_size!r}, which is not from 2 to {_MOST_SLOTS}")
        if not isinstance(given.get("mask_token_id"), int):
            raise ValueError("has no mask_token_id")
        is_causal = given.get("is_causal", False if given.get("sliding_window_non_causal") else None)
        kinds = body.layer_types or ()
        return cls(
            body=body,
            taps=_taps_in(given, body.num_hidden_layers, is_wrapped),
            target_sizes={name: size for name, size in sizes.items() if size},
            block_size=block_size,
            mask_token=given["mask_token_id"],
            is_shifted=_is_shifted(given, block_size),
            sees_ahead=tuple(kind == "full_attention" if is_causal is None else not is_causal for kind in kinds),
            turns_neighbours=given.get("rope_is_neox_style") is False,
            embedding_scale=float(given.get("input_embedding_scale") or 1),
            is_from_z_lab=not (is_wrapped or _is_dspark(given)),
            markov=markov,
        )

    def scale_for(self, target: PreTrainedConfig) -> float:
        """Returns what the rows of a table of embeddings are multiplied by in a block.

        z-lab's drafters for Gemma 4 read them as that model does, as in z-lab's code for MLX and vLLM. Those for other
        models, and those of other makers, read the bare rows even where the target scales them.
        """
        is_scaled = self.is_from_z_lab and target.model_type.startswith("gemma4")
        return self.embedding_scale * (target.hidden_size**0.5 if is_scaled else 1)

    def check_target(self, target: PreTrainedConfig) -> None:
        """Raises `ValueError`, as `of` does, for a target with this config if it has other sizes."""
        for name, size in self.target_sizes.items():
            if size != getattr(target, name):
                raise ValueError(f"was made for a model with {name}={size}, not {getattr(target, name)}")
        if not all(0 <= tap <= target.num_hidden_layers for tap in self.taps):
            raise ValueError(f"reads the states after {self.taps} layers, of a model with {target.num_hidden_layers}")
        if not 0 <= self.mask_token < target.vocab_size:
            raise ValueError(f"has mask_token_id={self.mask_token}, which the model's vocabulary lacks")


def _check_variant(settings: dict[str, Any]) -> None:
    nested = settings.get("dflash_config") or {}
    choices: dict[str, tuple[Any, tuple[str, ...]]]
    if "speculators_model_type" in settings:
        choices = {"speculators_model_type": (settings["speculators_model_type"], ("dflash", "dspark"))}
        layers = settings.get("transformer_layer_config") or {}
        choices["transformer_layer_config.model_type"] = layers.get("model_type"), ("qwen3", "llama")
    else:
        choices = {"architecture": ((settings.get("architectures") or [settings.get("model_type")])[0], _ARCHITECTURES)}
    choices["projector_type"] = nested.get("projector_type") or "dspark", ("dspark",)
    choices["attention_mode"] = nested.get("attention_mode") or "gqa", ("gqa", "mha")
    choices["markov_head_type"] = _markov_in(settings | nested)[1], ("vanilla", "gated", "rnn")
    for name, (value, known) in choices.items():
        if value not in known:
            raise ValueError(f"has the {name} {value!r}. TiDAR knows {', '.join(known)}")
    for key in sorted({*nested.keys() - _NESTED_KEYS, *filter(settings.get, _OTHER_KEYS)}):
        raise ValueError(f"has the setting {key!r}, which TiDAR does not know")


def _markov_in(given: dict[str, Any]) -> tuple[int, str]:
    default = 256 if given.get("speculators_model_type") == "dspark" else 0
    return given.get("markov_rank", default) or 0, given.get("markov_head_type") or "vanilla"


def _body_of(layers: dict[str, Any], given: dict[str, Any]) -> Qwen3Config:
    settings = {name: layers[name] for name in _BODY_KEYS if layers.get(name) is not None}
    if layers.get("model_type") != "qwen3" and settings.get("sliding_window"):
        settings.setdefault("use_sliding_window", True)
    rope = {"rope_theta": layers.get("rope_theta") or 1e4} | (layers.get("rope_scaling") or {})
    rope |= layers.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("has rope_parameters for each kind of layer, which TiDAR does not know")
    # The body turns whole heads by one position, whatever a copy of its target's config says.
    rope = {name: value for name, value in rope.items() if name != "partial_rotary_factor" and "mrope" not in name}
    for kind in set(settings.get("layer_types", ())) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"has layers of the kind {kind!r}, which TiDAR does not know")
    body = Qwen3Config(**settings, rope_parameters=rope, vocab_size=1, tie_word_embeddings=False)
    scale, cap = given.get("output_multiplier"), given.get("final_logit_softcapping")
    body.update({"logit_scale": scale, "final_logit_softcapping": cap or None})  # As `OutputHead` reads them.
    return body


def _taps_in(given: dict[str, Any], layers: int, is_wrapped: bool) -> tuple[int, ...]:
    """speculators counts the layers before a state. The others name the layer that has made it."""
    if is_wrapped and (taps := given.get("aux_hidden_state_layer_ids")):
        return tuple(taps)
    if not (makers := given.get("target_layer_ids")):
        if is_wrapped or not (count := given.get("num_target_layers")):
            raise ValueError("does not say which of its target's layers it reads")
        makers = [round(1 + at * (count - 4) / (layers - 1)) for at in range(layers)] if layers > 1 else [count // 2]
    return tuple(layer + 1 for layer in makers)


def _is_shifted(given: dict[str, Any], block_size: int) -> bool:
    if given.get("sample_from_anchor") is not None:
        return bool(given["sample_from_anchor"])
    if "speculators_model_type" in given:  # Its early files tell only by their number of guesses.
        methods = (given.get("speculators_config") or {}).get("proposal_methods") or [{}]
        return methods[0].get("speculative_tokens") == block_size
    return _is_dspark(given)


def _is_dspark(given: dict[str, Any]) -> bool:
    return bool(given.get("projector_type")) or "DSpark" in given["architectures"][0]
