"""For each architecture, a function from a file's keys to the settings of the stock model's config.

Where a file does not state a setting, it gets the value that the family's released models have. Settings that a tensor
holds, such as the size of the vocabulary, are added by `GgufFile`.
"""

from typing import Any

from ...checks import MAX_LAYERS
from .keys import Keys
from .rope import rope_parameters

Settings = dict[str, Any]
_SIGMOID = 2  # Of llama.cpp's functions that score experts.
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _sizes(keys: Keys, model_type: str) -> Settings:
    """Reads what every architecture has."""
    # The embeddings tell the size of the vocabulary, and pooling is for a text's embedding.
    keys.ignore("vocab_size", "pooling_type")
    keys.expect("attention.causal", True)
    keys.expect("expert_group_count", 0, 1)
    keys.expect("expert_group_used_count", 0, 1)
    if keys.number("expert_count", 0) == 0:
        keys.expect("expert_used_count", 0)
    if keys.size("block_count") > MAX_LAYERS:
        keys.refuse("block_count", f"it can be at most {MAX_LAYERS}")
    return {
        "model_type": model_type,
        "num_hidden_layers": keys.size("block_count"),
        "max_position_embeddings": keys.size("context_length"),
        "hidden_size": keys.size("embedding_length"),
        "num_attention_heads": keys.size("attention.head_count"),
    }


def _head_dim(keys: Keys, is_free: bool = True) -> int:
    """Unless it `is_free`, the stock model divides its width among its heads."""
    divided = keys.size("embedding_length") // keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", divided) if is_free else divided
    keys.expect("attention.key_length", head_dim)
    keys.expect("attention.value_length", head_dim)
    return head_dim


def _kv_heads(keys: Keys) -> list[int]:
    """Returns the count for each layer. It is 0 in a layer without attention."""
    return keys.per_layer("attention.head_count_kv", keys.size("block_count"), keys.size("attention.head_count"))


def _decoder(keys: Keys, model_type: str, may_be_partial: bool = False) -> Settings:
    """Reads a model that is built like Llama, but for its norms and its feed-forward layers."""
    settings, head_dim = _sizes(keys, model_type), _head_dim(keys)
    return settings | {
        "head_dim": head_dim,
        "num_key_value_heads": keys.only("attention.head_count_kv", [count for count in _kv_heads(keys) if count]),
        "rope_parameters": rope_parameters(keys, head_dim, may_be_partial),
    }


def _like_llama(keys: Keys, model_type: str, may_be_partial: bool = False) -> Settings:
    return _decoder(keys, model_type, may_be_partial) | {
        "intermediate_size": keys.size("feed_forward_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
    }


def _biases(keys: Keys) -> Settings:
    return {"attention_bias": keys.has_tensor("attn_output.bias"), "mlp_bias": keys.has_tensor("ffn_down.bias")}


def _experts(keys: Keys, count_name: str = "num_local_experts") -> Settings:
    return {count_name: keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def _windows(keys: Keys, period: int, usual_window: int | None = None) -> Settings:
    """Unless the file says otherwise, the last layer in each `period` sees the whole text."""
    name, layers = "attention.sliding_window_pattern", keys.size("block_count")
    if isinstance(keys.get(name, None), list):
        slides = keys.per_layer(name, layers)
    else:
        period = keys.size(name, period)
        slides = [(index + 1) % period != 0 for index in range(layers)]
    window = keys.size("attention.sliding_window", usual_window)
    types = [_SLIDING if window and is_sliding else _FULL for is_sliding in slides]
    return {"layer_types": types} | ({"sliding_window": window} if window else {})


def llama(keys: Keys) -> Settings:
    """Mistral and Mixtral have this architecture too."""
    keys.expect("tensor_data_layout", "Meta AI original pth")
    if keys.number("expert_count", 0):
        return _like_llama(keys, "mixtral") | _experts(keys)
    return _like_llama(keys, "llama") | _biases(keys)


def smollm3(keys: Keys) -> Settings:
    settings = _like_llama(keys, "smollm3") | _biases(keys)
    if "attention.rope_pattern" in keys:
        rotates = keys.per_layer("attention.rope_pattern", settings["num_hidden_layers"])
        settings["no_rope_layers"] = list(map(int, rotates))
    return settings


def mistral3(keys: Keys) -> Settings:
    beta = keys.number("attention.temperature_scale", 0)
    settings = _like_llama(keys, "ministral3" if beta else "mistral")
    settings["sliding_window"] = None
    if beta:
        period = keys.size("rope.scaling.original_context_length")
        settings["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return settings


def phi3(keys: Keys) -> Settings:
    settings = _like_llama(keys, "phi3", may_be_partial=True)
    length = keys.size("rope.scaling.original_context_length", settings["max_position_embeddings"])
    window = keys.number("attention.sliding_window", 0) or None
    return settings | {"original_max_position_embeddings": length, "sliding_window": window}


def _granite(keys: Keys, model_type: str) -> Settings:
    settings = _like_llama(keys, model_type) | {"attention_bias": keys.has_tensor("attn_output.bias")}
    return settings | {
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or settings["head_dim"] ** -0.5,
    }


def granite(keys: Keys) -> Settings:
    """The converter gives this architecture, or `granitemoe`, also to a Granite 4 that has no recurrent layer."""
    if "ssm.inner_size" in keys:
        return granitehybrid(keys)
    keys.expect("rope.scaling.finetuned", True)
    if not keys.number("expert_count", 0):
        return _granite(keys, "granite") | _biases(keys)
    if shared := keys.number("expert_shared_feed_forward_length", 0):
        return _granite(keys, "granitemoeshared") | _experts(keys) | {"shared_intermediate_size": shared}
    return _granite(keys, "granitemoe") | _experts(keys)


def granitehybrid(keys: Keys) -> Settings:
    inner, heads = keys.size("ssm.inner_size"), keys.size("ssm.time_step_rank")
    width = keys.size("embedding_length")
    if inner % width:
        keys.refuse("ssm.inner_size", "it must be a multiple of the model's width")
    settings = _granite(keys, "granitemoehybrid") | {
        "layer_types": ["attention" if count else "mamba" for count in _kv_heads(keys)],
        # In this architecture that key says whether attention has positions at all.
        "position_embedding_type": "rope" if keys.number("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "mamba_expand": inner // width,
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
    }
    if keys.number("expert_count", 0):
        return settings | _experts(keys)
    return settings | {"num_local_experts": 0, "num_experts_per_tok": 0}


def qwen2(keys: Keys) -> Settings:
    return _like_llama(keys, "qwen2")


def qwen3(keys: Keys) -> Settings:
    return _like_llama(keys, "qwen3") | {"attention_bias": keys.has_tensor("attn_output.bias")}


def _qwen_experts(keys: Keys, has_shared: bool) -> Settings:
    settings = _experts(keys, "num_experts")
    # Early files state neither width, and llama.cpp then derives them from that of a dense layer.
    dense = keys.number("feed_forward_length", 0)
    settings["moe_intermediate_size"] = keys.size("expert_feed_forward_length", dense // keys.size("expert_used_count"))
    if has_shared:
        settings["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length", dense)
    else:
        keys.expect("expert_shared_feed_forward_length", 0)
    return settings


def qwen2moe(keys: Keys) -> Settings:
    return _like_llama(keys, "qwen2_moe") | _qwen_experts(keys, has_shared=True) | {"norm_topk_prob": False}


def qwen3moe(keys: Keys) -> Settings:
    return _like_llama(keys, "qwen3_moe") | _qwen_experts(keys, has_shared=False) | {"norm_topk_prob": True}


def _qwen35(keys: Keys, model_type: str) -> Settings:
    settings = _decoder(keys, model_type, may_be_partial=True)
    # The layers of an MTP head come last, and a file counts them too.
    layers = settings["num_hidden_layers"] - keys.number("nextn_predict_layers", 0)
    period = keys.size("full_attention_interval", 4)
    by_period = [(index + 1) % period != 0 for index in range(layers)]
    recurs = keys.per_layer("attention.recurrent_layers", layers, by_period)
    sections = [count for count in keys.per_layer("rope.dimension_sections", 4) if count]
    settings["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    value_heads = keys.size("ssm.time_step_rank")
    return settings | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if is_recurrent else _FULL for is_recurrent in recurs],
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def qwen35(keys: Keys) -> Settings:
    return _qwen35(keys, "qwen3_5_text") | {"intermediate_size": keys.size("feed_forward_length")}


def qwen35moe(keys: Keys) -> Settings:
    return _qwen35(keys, "qwen3_5_moe_text") | _qwen_experts(keys, has_shared=True)


def _gemma(keys: Keys, model_type: str, layers_of_27b: int) -> Settings:
    settings = _like_llama(keys, model_type)
    # No key has the scale of the queries. Only the 27B model has another, and llama.cpp too knows it by its depth.
    is_27b = settings["num_hidden_layers"] == layers_of_27b
    divided = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {"query_pre_attn_scalar": divided if is_27b else settings["head_dim"]}


def gemma2(keys: Keys) -> Settings:
    settings = _gemma(keys, "gemma2", layers_of_27b=46) | _windows(keys, period=2, usual_window=4096)
    keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }


def _rope_by_layer_type(keys: Keys, full: Settings) -> Settings:
    """In Gemma 3 and 4, sliding layers have their own base, and no scaling."""
    return {_FULL: full, _SLIDING: {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}}


def gemma3(keys: Keys) -> Settings:
    settings = _gemma(keys, "gemma3_text", layers_of_27b=62) | _windows(keys, period=6)
    return settings | {
        "rope_parameters": _rope_by_layer_type(keys, settings["rope_parameters"]),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def gemma4(keys: Keys) -> Settings:
    # Both types compute the same. The converter writes this key only for the second, which the 12B model has.
    is_unified = "tokenizer.ggml.suppress_tokens" in keys.metadata
    settings = _sizes(keys, "gemma4_unified_text" if is_unified else "gemma4_text") | _windows(keys, period=6)
    settings["sliding_window"] = keys.size("attention.sliding_window")
    settings |= _gemma4_attention(keys, settings["layer_types"]) | _gemma4_feed_forward(keys)
    settings["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
    settings["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0) or None
    if is_unified:
        keys.expect("embedding_length_per_layer_input", 0)
        keys.expect("expert_count", 0)
        return settings
    settings["hidden_size_per_layer_input"] = keys.number("embedding_length_per_layer_input")
    if keys.number("expert_count", 0):
        settings["enable_moe_block"] = True
        settings["num_experts"] = keys.size("expert_count")
        settings["top_k_experts"] = keys.size("expert_used_count")
        settings["moe_intermediate_size"] = keys.size("expert_feed_forward_length")
    else:
        keys.ignore("expert_feed_forward_length")
    return settings


def _gemma4_attention(keys: Keys, layer_types: list[str]) -> Settings:
    if _SLIDING not in layer_types or layer_types[-1] != _FULL:
        keys.refuse("attention.sliding_window_pattern", "Transformers needs sliding layers, and a full one at the end")
    kv_heads = {}
    for kind in (_SLIDING, _FULL):
        counts = [count for count, layer_type in zip(_kv_heads(keys), layer_types, strict=True) if layer_type == kind]
        kv_heads[kind] = keys.only("attention.head_count_kv", counts)
    head_dim, sliding_head_dim = _head_dim(keys), keys.size("attention.key_length_swa")
    keys.expect("attention.value_length_swa", sliding_head_dim)
    keys.expect("rope.dimension_count_swa", sliding_head_dim)
    first_full = f"blk.{layer_types.index(_FULL)}"
    has_values = any(keys.has_tensor(f"{first_full}.{name}.weight") for name in ("attn_v", "attn_qkv"))
    return {
        "head_dim": sliding_head_dim,
        "global_head_dim": head_dim,
        "num_key_value_heads": kv_heads[_SLIDING],
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.number("attention.shared_kv_layers", 0),
        "rope_parameters": _rope_by_layer_type(keys, rope_parameters(keys, head_dim)),
    }


def _gemma4_feed_forward(keys: Keys) -> Settings:
    layers, shared = keys.size("block_count"), keys.number("attention.shared_kv_layers", 0)
    widths = keys.per_layer("feed_forward_length", layers)
    is_doubled = widths[-1] != widths[0]
    if widths != [widths[0]] * (layers - shared) + [widths[0] * (2 if is_doubled else 1)] * shared:
        keys.refuse("feed_forward_length", "only the layers that share their keys and values can be twice as wide")
    return {"intermediate_size": widths[0], "use_double_wide_mlp": is_doubled}


def gpt_oss(keys: Keys) -> Settings:
    settings = _like_llama(keys, "gpt_oss") | _experts(keys) | _windows(keys, period=2)
    keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"].setdefault("truncate", False)  # The files of its first months lack that key.
    return settings | {"intermediate_size": keys.size("expert_feed_forward_length")}


def _lfm2(keys: Keys, model_type: str) -> Settings:
    keys.expect("attention.sliding_window", 0)
    return _decoder(keys, model_type) | {
        "intermediate_size": keys.size("feed_forward_length"),
        "layer_types": [_FULL if count else "conv" for count in _kv_heads(keys)],
        "norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": keys.has_tensor("shortconv.in_proj.bias"),
    }


def lfm2(keys: Keys) -> Settings:
    return _lfm2(keys, "lfm2") | {"block_auto_adjust_ff_dim": False}  # The file has the adjusted width.


def lfm2moe(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", _SIGMOID)
    settings = _lfm2(keys, "lfm2_moe") | _experts(keys, "num_experts")
    return settings | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "num_dense_layers": keys.number("leading_dense_block_count", 0),
        "use_expert_bias": keys.has_tensor("exp_probs_b.bias"),
    }


def gpt2(keys: Keys) -> Settings:
    keys.expect("attention.head_count_kv", keys.size("attention.head_count"))
    return _sizes(keys, "gpt2") | {
        "n_inner": keys.size("feed_forward_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def stablelm(keys: Keys) -> Settings:
    keys.ignore("use_parallel_residual")  # The converter guesses it, so llama.cpp goes by the tensors.
    return _decoder(keys, "stablelm", may_be_partial=True) | {
        "intermediate_size": keys.size("feed_forward_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": not keys.has_tensor("ffn_norm.weight"),
        "use_qkv_bias": keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_qkv.bias"),
    }


def starcoder2(keys: Keys) -> Settings:
    return _decoder(keys, "starcoder2") | {
        "intermediate_size": keys.size("feed_forward_length"),
        "norm_epsilon": keys.number("attention.layer_norm_epsilon"),
        "use_bias": keys.has_tensor("attn_output.bias"),
        "sliding_window": 4096,  # The converter leaves it out.
    }


def falcon(keys: Keys) -> Settings:
    keys.expect("tensor_data_layout", "jploski")
    has_two_norms = keys.has_tensor("attn_norm_2.weight")
    if not has_two_norms:  # Falcon 2 has several such heads and one norm. Its file lacks the base of its positions.
        keys.expect("attention.head_count_kv", 1)
    return _sizes(keys, "falcon") | {
        "new_decoder_architecture": has_two_norms,
        "num_kv_heads": keys.size("attention.head_count_kv"),
        "ffn_hidden_size": keys.size("feed_forward_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
        "rope_parameters": rope_parameters(keys, _head_dim(keys, is_free=False)),
    }


def nemotron(keys: Keys) -> Settings:
    epsilon = keys.number("attention.layer_norm_epsilon")
    keys.expect("attention.layer_norm_rms_epsilon", epsilon)
    settings = _decoder(keys, "nemotron", may_be_partial=True) | _biases(keys)
    return settings | {"intermediate_size": keys.size("feed_forward_length"), "norm_eps": epsilon}


def minimax_m2(keys: Keys) -> Settings:
    keys.expect("expert_gating_func", _SIGMOID)
    settings = _like_llama(keys, "minimax_m2", may_be_partial=True) | _experts(keys)
    return settings | {"intermediate_size": keys.size("expert_feed_forward_length")}
