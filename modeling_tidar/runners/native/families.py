"""The families that the native runner takes, and the sublayers that each one's layers are made of.

`sublayers.py` reads all sizes, weights and switches from the modules. The probe then checks the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Sublayer(NamedTuple):
    """Names are those of a layer's modules. A layer that lacks one goes without that sublayer, or that norm.

    Attributes:
        kind: The method of `Sublayers` that describes it.
        module: What holds its weights. "" is the layer itself.
        before: The norm of its input.
        after: The norm of its output.
        beside: If it follows the sublayer with this `module`, both read the same residual stream. It then shares that
            one's `before`, unless it has its own.
        joint: The norm of the sum of such sublayers.
    """

    kind: str
    module: str
    before: str = ""
    after: str = ""
    beside: str | None = None
    joint: str = ""


_FIRST, _SECOND, _THIRD = "input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
_ATTENTION, _MLP = Sublayer("attention", "self_attn", _FIRST), Sublayer("mlp", "mlp", _SECOND)
_EXPERTS = (
    _MLP,
    Sublayer("experts", "mlp", _SECOND),
    Sublayer("mlp", "mlp.shared_expert", beside="mlp"),
    Sublayer("mlp", "mlp.shared_experts", beside="mlp"),
)
_GRANITE = (
    _ATTENTION,
    Sublayer("mamba2", "mamba", _FIRST),
    Sublayer("experts", "block_sparse_moe", _SECOND),
    Sublayer("mlp", "shared_mlp", _SECOND, beside="block_sparse_moe"),
)
_GEMMA = (
    Sublayer("attention", "self_attn", _FIRST, _SECOND),
    Sublayer("mlp", "mlp", "pre_feedforward_layernorm", f"{_THIRD}_1", joint=_THIRD),
    Sublayer("experts", "", "pre_feedforward_layernorm_2", f"{_THIRD}_2", beside="mlp", joint=_THIRD),
    Sublayer("layer_input", "", after="post_per_layer_input_norm"),
)
_GLM4 = (
    Sublayer("attention", "self_attn", _FIRST, "post_self_attn_layernorm"),
    Sublayer("mlp", "mlp", _SECOND, "post_mlp_layernorm"),
)
_LFM2 = (
    Sublayer("attention", "self_attn", "operator_norm"),
    Sublayer("conv", "conv", "operator_norm"),
    Sublayer("mlp", "feed_forward", "ffn_norm"),
    Sublayer("experts", "feed_forward", "ffn_norm"),
)
_BAMBA = _ATTENTION, Sublayer("mamba2", "mamba", _FIRST), Sublayer("mlp", "feed_forward", "pre_ff_layernorm")
_GPT2 = Sublayer("attention", "attn", "ln_1"), Sublayer("mlp", "mlp", "ln_2")
_NEOX = Sublayer("attention", "attention", _FIRST), Sublayer("mlp", "mlp", _SECOND, beside="attention")
_PARALLEL = _ATTENTION, Sublayer("mlp", "mlp", _SECOND, beside="self_attn")
_NORMS_AFTER = Sublayer("attention", "self_attn", after=_SECOND), Sublayer("mlp", "mlp", after=_THIRD)
_QWEN3_5 = _ATTENTION, Sublayer("delta_net", "linear_attn", _FIRST), *_EXPERTS


class Family(NamedTuple):
    """The defaults are Llama's.

    Attributes:
        sublayers: Those that a layer may have, in order.
        layers: The name of the decoder's list of layers.
        norm: The name of its last norm.
        norm_offset: What the norms add to their weights.
        rotates: Whether a module of attention has rotary positions, if the model has any.
        turns_neighbours: Whether those pair neighbours, and not the two halves of a head.
        has_sigmoid_router: Whether an expert's score is a sigmoid, and not its share in a softmax.
    """

    sublayers: tuple[Sublayer, ...] = (_ATTENTION, _MLP)
    layers: str = "layers"
    norm: str = "norm"
    norm_offset: float = 0.0
    rotates: Callable[[Any], bool] = lambda _: True
    turns_neighbours: bool = False
    has_sigmoid_router: bool = False


_TABLE = {
    "llama mistral ministral ministral3 qwen2 qwen3 phi3 granite olmo starcoder2 seed_oss arcee": Family(),
    "smollm3": Family(rotates=lambda attention: attention.use_rope),
    "mixtral qwen2_moe qwen3_moe olmoe gpt_oss": Family((_ATTENTION, *_EXPERTS)),
    "granitemoe granitemoeshared granitemoehybrid": Family(_GRANITE),
    "qwen3_5_text qwen3_5_moe_text": Family(_QWEN3_5, norm_offset=1),
    "lfm2 lfm2_moe": Family(_LFM2, norm="embedding_norm", has_sigmoid_router=True),
    "bamba": Family(_BAMBA, norm="final_layernorm"),
    "gemma": Family(norm_offset=1),
    "gemma2 gemma3_text": Family(_GEMMA, norm_offset=1),
    "gemma4_text gemma4_unified_text": Family(_GEMMA),
    "olmo2 olmo3": Family(_NORMS_AFTER),
    "gpt2": Family(_GPT2, layers="h", norm="ln_f"),
    "gpt_neox": Family(_NEOX, norm="final_layer_norm"),
    "phi": Family(_PARALLEL, norm="final_layernorm"),
    "stablelm": Family(_PARALLEL),
    "cohere": Family(_PARALLEL, turns_neighbours=True),
    "cohere2": Family(_PARALLEL, rotates=lambda attention: bool(attention.sliding_window), turns_neighbours=True),
    "exaone4": Family(_NORMS_AFTER, rotates=lambda attention: attention.is_sliding or not attention.sliding_window),
    "glm helium ernie4_5": Family(turns_neighbours=True),
    "glm4": Family(_GLM4, turns_neighbours=True),
    "glm4_moe": Family((_ATTENTION, *_EXPERTS), has_sigmoid_router=True),
}
# By the `model_type` of a config.
FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}
