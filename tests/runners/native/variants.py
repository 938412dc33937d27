"""A tiny model of each family that the native runner takes, with the switches that its released models have."""

import copy

import pytest
import torch
from tiny import ROLLS_BACK, VOCAB, stock_model
from transformers import CONFIG_MAPPING

from modeling_tidar import TiDARForCausalLM

BOTH_KINDS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8, "partial_rotary_factor": 0.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GRANITE = {"residual_multiplier": 0.4, "attention_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 0.5}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 72}
CONV = {"layer_types": ["conv", "full_attention"]}
GEMMA4 = {"num_hidden_layers": 4, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"global_head_dim": 16, "final_logit_softcapping": 3.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
# By a family's name, with a word after it where there are several.
VARIANTS = {
    "llama biases": HEADS | {"attention_bias": True, "mlp_bias": True, "head_dim": 40},
    "llama odd widths": {"hidden_size": 38, "intermediate_size": 37, "head_dim": 10},
    "llama yarn": {"rope_parameters": YARN},
    "llama dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 44},
    "mistral": {},
    "ministral": BOTH_KINDS,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "rope_theta": 1e4}},
    "qwen2": {"use_sliding_window": True, **BOTH_KINDS},
    "qwen3": {"num_key_value_heads": 2},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi": HEADS | {"qk_layernorm": True},
    "phi3": {"sliding_window": 7, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 80},
    "granite": GRANITE,
    "gemma": {},
    "gemma2 eager": {"attention": "eager", "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **BOTH_KINDS},
    "gemma2 sdpa": {"attention": None, "attn_logit_softcapping": 0.5, **BOTH_KINDS},
    "gemma3_text": {"query_pre_attn_scalar": 20},
    "gemma4_text small": GEMMA4
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB},
    "gemma4_text experts": GEMMA4
    | KEYS_AS_VALUES
    | {"hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text 12B": GEMMA4 | KEYS_AS_VALUES | {"num_global_key_value_heads": 1},
    "gemma4_unified_text shared": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "olmo": {},
    "olmo2": HEADS,
    "olmo3": HEADS | BOTH_KINDS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox parallel": {},
    "gpt_neox in turn": {"use_parallel_residual": False},
    "stablelm parallel": {"use_parallel_residual": True, "use_qkv_bias": True},
    "stablelm in turn": {},
    "starcoder2": {"sliding_window": 6},
    "cohere": HEADS | {"use_qk_norm": True},
    "cohere2": BOTH_KINDS,
    "exaone4": BOTH_KINDS,
    "glm": {},
    "glm4": {},
    "helium": {},
    "ernie4_5": {},
    "seed_oss": {},
    "arcee": {},
    "granitemoe": GRANITE | EXPERTS,
    "granitemoeshared": GRANITE | EXPERTS | {"shared_intermediate_size": 40},
    "mixtral": EXPERTS,
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "olmoe": HEADS | {"num_experts": 6, "num_experts_per_tok": 2},
    "gpt_oss": BOTH_KINDS | EXPERTS | HEADS | {"attention": "eager", "swiglu_limit": 1.0},
    "glm4_moe": {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "use_qk_norm": True}
    | {"routed_scaling_factor": 2.5},
}
HYBRIDS = {
    "lfm2": CONV | {"conv_bias": True},
    "lfm2_moe": CONV | QWEN_EXPERTS | {"num_dense_layers": 1},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "granitemoehybrid experts": GRANITE | MAMBA | EXPERTS | {"layer_types": ["mamba", "attention"]},
    "granitemoehybrid dense": MAMBA
    | {"layer_types": ["attention", "mamba"], "num_local_experts": 0, "position_embedding_type": "rope"},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
}
VARIANTS |= HYBRIDS


def variant(name, **settings):
    """Returns a model in which no norm is 1, and no bias or LoRA is 0."""
    family = name.split()[0]
    if family not in CONFIG_MAPPING or (name in HYBRIDS and not ROLLS_BACK):
        pytest.skip("needs a newer Transformers")
    torch.manual_seed(0)
    stock = stock_model(family, **copy.deepcopy(VARIANTS[name]) | settings)
    for layer in stock.model.layers if family == "gpt_oss" else ():
        layer.mlp.experts.limit = stock.config.swiglu_limit  # Transformers 5.17 does not read it.
    model = TiDARForCausalLM.from_backbone(stock, block_size=3, drafter_rank=5)
    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(("_bias", "layer_scalar"))]
    with torch.no_grad():
        for weight in (*model.parameters(), *buffers):
            weight += torch.randn_like(weight) * 0.1
    return model
