"""Writes tiny stock models as GGUF files, as llama.cpp's converter would. The quick tests go without that."""

import gguf
import torch
from scripted import CHATML, END, byte_tokenizer
from tiny import stock_model

Type = gguf.GGMLQuantizationType
TOKENIZER, PROMPT = byte_tokenizer(CHATML), torch.arange(40, 52)[None]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 12,
    "long_factor": [4.0] * 12,
    "partial_rotary_factor": 0.75,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40, "rope_theta": 1e4}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 40}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
GEMMA4 = {"num_hidden_layers": 4, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"global_head_dim": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4 |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": len(TOKENIZER)}
GEMMA4_KEYS = {"attention.sliding_window_pattern": [True, False] * 2, "attention.shared_kv_layers": 2}
GEMMA4_KEYS |= {"attention.key_length": 64, "attention.key_length_swa": 32, "attention.head_count_kv": 1}
GEMMA4_KEYS |= {"feed_forward_length": [96, 96, 192, 192], "embedding_length_per_layer_input": 32}
# Each model type's architecture in GGUF, its settings, and the keys that do not follow from `KEYS`.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}, {}),
    "mixtral": ("llama", EXPERTS, {}),
    "ministral3": (
        "mistral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}},
        YARN_KEYS | {"attention.temperature_scale": 0.5, "rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {}),
    "granitemoe": ("granitemoe", EXPERTS | {"logits_scaling": 2.0, "residual_multiplier": 0.5}, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3_moe": ("qwen3moe", EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}, {}),
    "gemma3_text": ("gemma3", {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 32}, {}),
    "gemma4_text": ("gemma4", GEMMA4, GEMMA4_KEYS),
    "gpt_oss": (
        "gpt-oss",
        EXPERTS | {"attention": "eager", "sliding_window": 6, "rope_parameters": YARN | {"truncate": False}},
        YARN_KEYS | {"expert_feed_forward_length": 96},
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40},
        {"rope.dimension_count": 24, "rope.scaling.original_context_length": 40},
    ),
    "nemotron": ("nemotron", {}, {"attention.layer_norm_epsilon": 1e-5, "rope.dimension_count": 16}),
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}


def tensors_of(stock, architecture):
    """Yields the weights as the converter names and arranges them."""
    config, kind = stock.config, next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, weight in stock.state_dict().items():
        layer = f"blk.{name.split('.')[min(2, name.count('.'))]}"
        suffix = "bias" if name.endswith("bias") else "weight"
        if ("q_proj" in name or "k_proj" in name) and architecture in ("llama", "mistral3", "smollm3", "granitemoe"):
            weight = weight.reshape(-1, 2, 16, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        if architecture == "gpt-oss" and weight.ndim == 3:
            weight = weight.mT
        if "experts.gate_up_proj" in name:
            halves = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
            yield from zip((f"{layer}.ffn_{part}_exps.{suffix}" for part in ("gate", "up")), halves, strict=True)
        elif "experts.down_proj" in name:
            yield f"{layer}.ffn_down_exps.{suffix}", weight
        elif name.endswith((".gate.weight", "router.weight")):
            yield f"{layer}.ffn_gate_inp.weight", weight
        elif name.endswith(("sinks", "layer_scalar")):
            yield f"{names.get_name(name)}.weight", weight
        elif not (name == "lm_head.weight" and config.tie_word_embeddings):
            adds_one = architecture in ("gemma3", "nemotron") and name.endswith("norm.weight")
            yield names.get_name(name, (".weight", ".bias")), weight + 1 if adds_one else weight
    if config.model_type == "llama":
        yield "rope_freqs.weight", 5e5 ** -(torch.arange(16) / 16) / stock.model.rotary_emb.inv_freq
    if config.model_type == "gemma4_text":
        yield "rope_freqs.weight", torch.tensor([1] * 8 + [1e30] * 24)
    if config.model_type == "phi3":
        for length in ("short", "long"):
            yield f"rope_factors_{length}.weight", torch.tensor(LONGROPE[f"{length}_factor"])


def in_float32(_, values):
    return values, Type.F32


def rounded(kind):
    return lambda _, values: (gguf.quantize(values, kind), kind)


def write(path, family="llama", stored=in_float32, tensors_in_a_part=0, **settings):
    """Returns the stock model. `stored` takes a matrix's name and values, and returns its content and its type."""
    architecture, usual, keys = FAMILIES[family]
    stock = stock_model(family, vocab_size=len(TOKENIZER), initializer_range=0.1, **usual | settings)
    for weight in stock.state_dict().values():
        weight += torch.randn_like(weight) * 0.1 * (weight.ndim == 1)
    config = stock.config.to_dict()
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys = {key: config[name] for key, name in KEYS.items() if config.get(name)} | keys
    keys["rope.freq_base"] = float(rope["rope_theta"])
    write_tensors(path, architecture, keys, dict(tensors_of(stock, architecture)), stored, tensors_in_a_part)
    return stock


def write_tensors(path, architecture, keys, tensors, stored=in_float32, tensors_in_a_part=0):
    """A key that starts with a slash does not get the architecture's name in front."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_part)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
    for key, value in keys.items():
        adders.get(type(value), writer.add_array)(key[1:] if key[0] == "/" else f"{architecture}.{key}", value)
    tokens = TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens[:-1], "ab"])
    writer.add_token_merges(["a b"])
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token else gguf.TokenType.NORMAL for token in tokens])
    writer.add_chat_template(CHATML)
    writer.add_eos_token_id(tokens.index(END))
    writer.add_pad_token_id(0)
    for name, weight in tensors.items():
        is_small = weight.ndim == 1 or "gate_inp" in name or name.endswith("bias") or weight.shape[-1] < 32
        data, kind = (in_float32 if is_small else stored)(name, weight.contiguous().numpy())
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def first_logits(model, **options):
    output = model.generate(PROMPT, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **options)
    return output.logits[0]


def gap(found, expected):
    return (found - expected).norm() / expected.norm()
