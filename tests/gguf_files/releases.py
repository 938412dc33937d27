"""A tiny model of each family that is read from GGUF, with the settings of that family's released checkpoints.

Only sizes and windows are smaller. The width is 256, since llama.cpp's K types need that.
"""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tiny_tokenizers import VOCABULARY_SIZE, save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM


class Release(NamedTuple):
    """`vocabulary` is a key of `tiny_tokenizers.STYLES`."""

    architecture: str
    model_type: str
    vocabulary: str
    settings: dict


def rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def yarn(theta, factor, length, **more):
    scaling = rope(theta, "yarn", factor=factor, original_max_position_embeddings=length, **more)
    return scaling | {"max_position_embeddings": int(factor * length)}


def longrope(pairs, **more):
    factors = {
        "short_factor": [1 + pair / 64 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }
    return rope(1e4, "longrope", **factors, **more) | {"original_max_position_embeddings": 4096}


SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 131072}
TIED, UNTIED, EPS = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}, {"rms_norm_eps": 1e-5}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GRANITE = TIED | EPS | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0}
GRANITE |= {"residual_multiplier": 0.22, "logits_scaling": 6.0}
GRANITE4 = GRANITE | {"shared_intermediate_size": 256, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
MAMBA = {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
QWEN35 = rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)
QWEN35 |= {"head_dim": 256, "num_hidden_layers": 4, "linear_num_key_heads": 2, "mtp_num_hidden_layers": 1}
QWEN35_YARN = {"rope_parameters": QWEN35["rope_parameters"] | yarn(1e7, 4.0, 262144)["rope_parameters"]}
GEMMA = {"head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 8}
GEMMA3_ROPE = {"full_attention": rope(1e6, "linear", factor=8.0), "sliding_attention": rope(1e4)}
GEMMA3 = GEMMA | {"rope_parameters": {kind: value["rope_parameters"] for kind, value in GEMMA3_ROPE.items()}}
GEMMA_27B = {"query_pre_attn_scalar": 64, "intermediate_size": 32}
GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 8, "final_logit_softcapping": 30.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
GEMMA4_SMALL = GEMMA4 | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY_SIZE}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_DENSE = GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
FALCON = {"max_position_embeddings": 2048}

RELEASES = {
    "Llama 2": Release("llama", "llama", "llama-spm", EPS | {"num_key_value_heads": 4}),
    "Llama 3.1": Release("llama", "llama", "llama-bpe", EPS | rope(5e5, "llama3", factor=8.0, **LLAMA3)),
    "Llama 3.2": Release("llama", "llama", "llama-bpe", TIED | rope(5e5, "llama3", factor=32.0, **LLAMA3)),
    "SmolLM2": Release("llama", "llama", "smollm", TIED | EPS | rope(1e5)),
    "DeepSeek Coder": Release("llama", "llama", "deepseek-coder", rope(1e5, "linear", factor=4.0)),
    "Mistral Nemo": Release("llama", "mistral", "tekken", rope(1e6) | {"head_dim": 128, "sliding_window": None}),
    "Mixtral": Release("llama", "mixtral", "llama-spm", EXPERTS),
    "SmolLM3": Release("smollm3", "smollm3", "smaug-bpe", rope(5e6) | {"num_hidden_layers": 4}),
    "Ministral 3": Release("mistral3", "ministral3", "tekken", {"max_position_embeddings": 262144}),
    "Mistral Small 3.1": Release(
        "mistral3", "mistral", "tekken", rope(1e9) | {"head_dim": 128, "sliding_window": None}
    ),
    "Phi-3 4k": Release("phi3", "phi3", "phi3-spm", {"sliding_window": 15, "max_position_embeddings": 4096}),
    "Phi-3.5": Release("phi3", "phi3", "phi3-spm", longrope(32) | {"sliding_window": 262144}),
    "Phi-4": Release("phi3", "phi3", "dbrx", rope(2.5e5) | {"max_position_embeddings": 16384}),
    "Phi-4-mini": Release("phi3", "phi3", "phi4-mini", TIED | longrope(24, partial_rotary_factor=0.75)),
    "Granite 3": Release("granite", "granite", "refact", GRANITE | rope(1e7)),
    "Granite 3 MoE": Release("granitemoe", "granitemoe", "refact", GRANITE | EXPERTS | rope(1.5e6)),
    "Granite MoE, shared": Release(
        "granitemoe", "granitemoeshared", "refact", GRANITE | EXPERTS | {"shared_intermediate_size": 256}
    ),
    "Granite 4 Micro": Release(
        "granite",
        "granitemoehybrid",
        "dbrx",
        GRANITE4 | NO_EXPERTS | rope(1e7) | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "Granite 4 H Micro": Release("granitehybrid", "granitemoehybrid", "dbrx", GRANITE4 | NO_EXPERTS | MAMBA),
    "Granite 4 H Tiny": Release("granitehybrid", "granitemoehybrid", "dbrx", GRANITE4 | EXPERTS | MAMBA),
    "Qwen2.5": Release("qwen2", "qwen2", "qwen2", TIED | rope(1e6)),
    "Qwen2.5, YaRN": Release("qwen2", "qwen2", "qwen2", yarn(1e6, 4.0, 32768, attention_factor=1.0, beta_fast=16.0)),
    "R1 distill of Qwen2.5": Release("qwen2", "qwen2", "deepseek-r1-qwen", {}),
    "Qwen1.5 MoE": Release("qwen2moe", "qwen2_moe", "qwen2", QWEN_EXPERTS | {"shared_expert_intermediate_size": 512}),
    "Qwen3": Release("qwen3", "qwen3", "qwen2", rope(1e6) | {"head_dim": 128}),
    "R1 distill of Qwen3": Release(
        "qwen3", "qwen3", "deepseek-r1-qwen", yarn(1e6, 4.0, 32768, attn_factor=0.8782488562869419)
    ),
    "Qwen3 MoE": Release("qwen3moe", "qwen3_moe", "qwen2", QWEN_EXPERTS | {"head_dim": 128, "norm_topk_prob": True}),
    "Qwen3.5 2B": Release("qwen35", "qwen3_5_text", "qwen35", QWEN35 | TIED | {"linear_num_value_heads": 2}),
    "Qwen3.5 27B": Release("qwen35", "qwen3_5_text", "qwen35", QWEN35 | QWEN35_YARN | {"linear_num_value_heads": 6}),
    "Qwen3.5 MoE": Release(
        "qwen35moe", "qwen3_5_moe_text", "qwen35", QWEN35 | QWEN_EXPERTS | {"linear_num_value_heads": 4}
    ),
    "Gemma 2": Release("gemma2", "gemma2", "gemma-spm", GEMMA),
    "Gemma 2 27B": Release("gemma2", "gemma2", "gemma-spm", GEMMA | GEMMA_27B | {"num_hidden_layers": 46}),
    "Gemma 3": Release("gemma3", "gemma3_text", "gemma-spm", GEMMA3 | {"num_hidden_layers": 6}),
    "Gemma 3 27B": Release("gemma3", "gemma3_text", "gemma-spm", GEMMA3 | GEMMA_27B | {"num_hidden_layers": 62}),
    "Gemma 4 E2B": Release("gemma4", "gemma4_text", "gemma4", GEMMA4_SMALL | {"use_double_wide_mlp": True}),
    "Gemma 4 E4B": Release("gemma4", "gemma4_text", "gemma4", GEMMA4_SMALL),
    "Gemma 4 12B": Release("gemma4", "gemma4_unified_text", "gemma4", GEMMA4_LARGE),
    "Gemma 4 26B": Release("gemma4", "gemma4_text", "gemma4", GEMMA4_DENSE | GEMMA4_EXPERTS),
    "Gemma 4 31B": Release("gemma4", "gemma4_text", "gemma4", GEMMA4_DENSE),
    "gpt-oss": Release(
        "gpt-oss", "gpt_oss", "harmony", EXPERTS | {"hidden_size": 288, "intermediate_size": 288, "sliding_window": 8}
    ),
    "LFM2": Release("lfm2", "lfm2", "lfm2", LFM2 | {"intermediate_size": 768}),
    "LFM2 MoE": Release("lfm2moe", "lfm2_moe", "lfm2", LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}),
    "GPT-2": Release("gpt2", "gpt2", "gpt-2", {"max_position_embeddings": 1024, "n_ctx": 1024}),
    "StableLM 2": Release("stablelm", "stablelm", "stablelm2", {"use_qkv_bias": True}),
    "StarCoder2": Release("starcoder2", "starcoder2", "starcoder", rope(999999.4420358813) | {"sliding_window": 4096}),
    "Falcon 7B": Release("falcon", "falcon", "falcon", FALCON | {"num_kv_heads": 1}),
    "Falcon 40B": Release("falcon", "falcon", "falcon", FALCON | {"num_kv_heads": 2, "new_decoder_architecture": True}),
    "Minitron": Release("nemotron", "nemotron", "llama-spm", {"head_dim": 128}),
    "MiniMax-M2": Release(
        "minimax-m2", "minimax_m2", "minimax-m2", EXPERTS | {"rotary_dim": 64, "scoring_func": "sigmoid"}
    ),
}


def widths(hidden, intermediate, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": kv_heads} | more


# The widths of one released model for each architecture that runs natively. They decide which types a file gets.
REAL_WIDTHS = {
    "SmolLM2": widths(960, 2560, 15, 5),
    "SmolLM3": widths(2048, 11008, 16, 4, num_hidden_layers=1),
    "Ministral 3": widths(3072, 9216, 32, 8, num_hidden_layers=1),
    "Phi-4-mini": widths(3072, 8192, 24, 8, num_hidden_layers=1, **longrope(48, partial_rotary_factor=0.75)),
    "Granite 3": widths(2048, 8192, 32, 8, num_hidden_layers=1),
    "Granite 3 MoE": widths(1024, 512, 16, 8),
    "Granite 4 H Tiny": widths(1536, 512, 12, 4, shared_intermediate_size=1024, mamba_n_heads=48),
    "Qwen2.5": widths(896, 4864, 14, 2),
    "Qwen1.5 MoE": widths(2048, 5632, 16, 16, moe_intermediate_size=1408, shared_expert_intermediate_size=5632),
    "Qwen3": widths(1024, 3072, 16, 8),
    "Qwen3 MoE": widths(2048, 6144, 32, 4, moe_intermediate_size=768),
    "Qwen3.5 2B": widths(2048, 6144, 8, 2, linear_num_key_heads=16, linear_num_value_heads=16),
    "Qwen3.5 MoE": widths(
        2048, 512, 16, 2, linear_num_key_heads=16, linear_num_value_heads=32, moe_intermediate_size=512
    ),
    "Gemma 2": widths(2304, 9216, 8, 4, num_hidden_layers=1, head_dim=256, query_pre_attn_scalar=256),
    "Gemma 3": widths(1152, 6912, 4, 1, num_hidden_layers=2, head_dim=256, query_pre_attn_scalar=256),
    "Gemma 4 E2B": widths(1536, 6144, 8, 1, head_dim=256, global_head_dim=512),
    "gpt-oss": widths(2880, 2880, 64, 8, num_hidden_layers=1),
    "LFM2": widths(1024, 6656, 16, 8),
    "LFM2 MoE": widths(2048, 7168, 32, 8, moe_intermediate_size=1792),
    "GPT-2": {"hidden_size": 768, "num_attention_heads": 12},
    "StableLM 2": widths(2048, 5632, 32, 32, num_hidden_layers=1),
    "StarCoder2": widths(3072, 12288, 24, 2, num_hidden_layers=1),
}
# The released checkpoints of these are multimodal, and the converter goes by that class.
CLASSES = {"Gemma 4 12B": "Gemma4UnifiedForConditionalGeneration", "Mistral Small 3.1": "Ministral3ForCausalLM"}
MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_model(release, **sizes):
    """Returns a stock model in float32 whose weights fit bfloat16, and in which no norm is 1 and no bias is 0."""
    settings = SIZES | {"vocab_size": VOCABULARY_SIZE, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if release.model_type in ("gpt2", "falcon"):
        del settings["intermediate_size"], settings["num_key_value_heads"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(release.model_type, **json.loads(json.dumps(settings | release.settings | sizes)))
    stock = AutoModelForCausalLM.from_config(config).eval()
    for name, weight in stock.state_dict().items():
        if weight.ndim == 1 or name.endswith("bias"):
            weight += torch.randn_like(weight) * 0.1
        elif not weight.any():  # Some routers start as zeros.
            weight.normal_(std=0.02)
        if release.architecture == "gemma4" and "k_norm" in name:
            weight /= 8  # It does not scale its scores, so with gains of 1 attention would magnify any rounding.
        weight.copy_(weight.bfloat16())
    return stock


def _experts_in_mxfp4(stock, tensors):
    """Gives gpt-oss random experts in MXFP4, as its checkpoints hold them."""
    for name, weight in stock.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
            values = MXFP4_VALUES[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()]
            weight.copy_((values * 2 ** (scales[..., None] - 127.0)).flatten(-2).mT)
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}


def _unused_tensors(config, tensors):
    """Returns what released checkpoints hold beside the weights that Transformers loads."""
    last, more = f"model.layers.{config.num_hidden_layers - 1}.", {}
    if hasattr(config, "mtp_num_hidden_layers"):
        more = {name.replace(last, "mtp.layers.0."): tensors[name] for name in tensors if name.startswith(last)}
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            more[f"mtp.{name}.weight"] = tensors["model.norm.weight"]
        more["mtp.fc.weight"] = torch.randn(config.hidden_size, 2 * config.hidden_size)
    shared = getattr(config, "num_kv_shared_layers", 0)
    for index in range(config.num_hidden_layers - shared, config.num_hidden_layers):
        alike = config.layer_types.index(config.layer_types[index])
        for name in ("k_proj", "v_proj", "k_norm"):
            more[f"model.layers.{index}.self_attn.{name}.weight"] = tensors[
                f"model.layers.{alike}.self_attn.{name}.weight"
            ]
    return {name: tensor.clone() for name, tensor in more.items()}


def save_release(name, folder, **sizes):
    """Saves a checkpoint as the family's makers do, and returns its stock model."""
    release = RELEASES[name]
    stock = random_model(release, **sizes)
    stock.save_pretrained(folder)
    save_tokenizer(release.vocabulary, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    saved = json.loads((folder / "config.json").read_text())
    tensors |= _unused_tensors(stock.config, tensors)
    if release.model_type == "gpt_oss":
        _experts_in_mxfp4(stock, tensors)
        saved["quantization_config"] = {"quant_method": "mxfp4"}
    if release.model_type == "granitemoehybrid":  # Transformers saves them under newer names than the converter's.
        saved["layer_types"] = (release.settings | sizes)["layer_types"]
    if release.model_type == "minimax_m2":  # Transformers does not save it.
        saved["rotary_dim"] = release.settings["rotary_dim"]
    if release.model_type == "gemma4_unified_text":
        (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [20, 21]}))
    saved["architectures"] = [CLASSES.get(name, saved["architectures"][0])]
    (folder / "config.json").write_text(json.dumps(saved))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return stock
