"""Each key of a file is applied, known to be harmless, or refused by name. So is each tensor and each architecture."""

import pytest
import torch
from written import TOKENIZER, YARN_KEYS, Type, rounded, write, write_tensors

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.gguf.file import GgufFile

USUAL = {"block_count": 2, "context_length": 160, "embedding_length": 64, "feed_forward_length": 96}
USUAL |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6}


def header_only(path, keys, architecture="llama", **tensors):
    """Writes a file that has none of its model's layers, so only its header can be the cause of another error."""
    tensors = {f"{name}.weight": values for name, values in tensors.items()}
    tensors |= {"token_embd.weight": torch.zeros(len(TOKENIZER), 64), "blk.0.attn_norm.weight": torch.ones(64)}
    write_tensors(path, architecture, USUAL | keys, tensors)
    return path


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (YARN_KEYS, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}),
        (YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.0}, {"attention_factor": 1.0}),
        (YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.8782488562869419}, {"attention_factor": None}),
        (YARN_KEYS | {"rope.scaling.yarn_beta_fast": 4.0}, {"beta_fast": 4.0}),
        (YARN_KEYS | {"rope.scaling.yarn_beta_slow": 2.0}, {"beta_slow": 2.0}),
        (YARN_KEYS | {"rope.scaling.yarn_truncate": False}, {"truncate": False}),
        ({"rope.scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope.scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {"rope_type": "default"}),
        ({"expert_count": 0, "attention.causal": True, "/someone.made_on": "Monday"}, {"rope_theta": 1e4}),
        ({"vision.block_count": 27, "/tokenizer.ggml.add_padding_token": False}, {"rope_theta": 1e4}),
    ],
)
def test_keys_are_applied(keys, expected, tmp_path):
    config = GgufFile(header_only(tmp_path / "a.gguf", keys)).config
    assert {name: config.rope_parameters.get(name) for name in expected} == expected
    assert config.rms_norm_eps == 1e-6


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.clamp_kqv": 8.0},
        {"attention.sliding_window": 16},
        {"attention.causal": False},
        {"attention.value_length": 16},
        {"attention.head_count": 0},
        {"attention.head_count_kv": [1, 2]},
        {"feed_forward_length": [96, 192]},
        {"embedding_length": "64"},
        {"block_count": 5000},
        {"rope.dimension_count": 16},
        {"rope.scaling.type": "dynamic"},
        {"rope.scaling.attn_factor": 2.0},
        {"rope.scaling.yarn_beta_fast": 4.0},
        YARN_KEYS | {"rope.scaling.yarn_ext_factor": 0.5},
        {"/prism.hadamard.version": 1},
        {"/tokenizer.ggml.something_new": 1},
    ],
    ids=lambda keys: [*keys][-1],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(keys, tmp_path):
    with pytest.raises(ValueError, match=[*keys][-1].lstrip("/")):
        TiDARForCausalLM.from_backbone(header_only(tmp_path / "a.gguf", keys))


@pytest.mark.parametrize("architecture", ["deepseek2", "bloom", "t5", "dflash"])
def test_another_architecture_is_refused_by_name(architecture, tmp_path):
    with pytest.raises(ValueError, match=f"architecture '{architecture}'.*It reads .*llama"):
        TiDARForCausalLM.from_backbone(header_only(tmp_path / "a.gguf", {}, architecture))


def test_early_files_get_llama_cpps_values_for_the_keys_that_they_lack(tmp_path):
    gemma = GgufFile(header_only(tmp_path / "a.gguf", {}, "gemma2")).config
    assert (gemma.sliding_window, gemma.layer_types) == (4096, ["sliding_attention", "full_attention"])
    qwen = GgufFile(header_only(tmp_path / "b.gguf", {"expert_count": 6, "expert_used_count": 4}, "qwen2moe")).config
    assert (qwen.moe_intermediate_size, qwen.shared_expert_intermediate_size) == (24, 96)


def test_frequencies_that_no_stock_model_has_are_refused(tmp_path):
    with pytest.raises(ValueError, match="scales its rotary frequencies"):
        TiDARForCausalLM.from_backbone(header_only(tmp_path / "a.gguf", {}, rope_freqs=torch.arange(1.0, 17)))


def test_a_tensor_that_is_unknown_or_misshapen_is_refused_by_name(tmp_path):
    write(path := tmp_path / "a.gguf")
    tensors = {name: tensor.mapped() for name, tensor in GgufFile(path).tensors.items()}
    keys = USUAL | {"attention.head_count_kv": 1, "rope.freq_base": 5e5}
    for name, values in (("blk.0.attn_q_norm.weight", torch.ones(32)), ("blk.1.ffn_up.weight", torch.ones(64, 96))):
        write_tensors(tmp_path / "b.gguf", "llama", keys, tensors | {name: values})
        with pytest.raises(ValueError, match=name):
            TiDARForCausalLM.from_backbone(tmp_path / "b.gguf")


def test_a_cut_or_foreign_file_gets_a_clear_error(tmp_path):
    write(path := tmp_path / "a.gguf", stored=rounded(Type.Q4_0))
    whole = path.read_bytes()
    cases = [(whole[:size], "cut short") for size in (6, 30, 500, 3000, len(whole) // 2, len(whole) - 40)]
    cases += [(b"", "no GGUF file"), (b"<html>", "no GGUF file"), (b"GGUF\1" + whole[5:], "v1")]
    cases += [
        (whole[:8] + b"\xff" * 16 + whole[24:], "damaged"),
        (whole.replace(b"token_embd", b"patch_embd"), "no language"),
    ]
    cases += [(whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_on"), "lacks the tensor blk.1.ffn_up")]
    for index, (content, reason) in enumerate(cases):
        (path := tmp_path / f"{index}.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=reason):
            TiDARForCausalLM.from_backbone(path)
    with pytest.raises(FileNotFoundError, match="No such file"):
        TiDARForCausalLM.from_backbone(tmp_path / "b.gguf")
