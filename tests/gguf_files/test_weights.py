"""The weights of GGUF files, against the `gguf` package's values and the stock model that each was written from."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoModel, AutoModelForCausalLM
from written import FAMILIES, PROMPT, TOKENIZER, Type, first_logits, gap, rounded, write, write_tensors

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.weights.packed import PackedWeight

needs_new_reader = pytest.mark.skipif(
    Version(transformers.__version__).release < (5, 27), reason="the reference is the reader of a newer Transformers"
)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "nemotron"])
def test_a_file_is_the_model_that_it_was_written_from(family, tmp_path):
    stock = write(tmp_path / "a.gguf", family)
    found = first_logits(TiDARForCausalLM.from_backbone(tmp_path / "a.gguf"), runner="native")
    torch.testing.assert_close(found, first_logits(stock), atol=1e-4, rtol=0)
    stock = write(tmp_path / "b.gguf", family, rounded(Type.Q8_0))
    model = TiDARForCausalLM.from_backbone(tmp_path, gguf_file="b.gguf")
    assert gap(first_logits(model, runner="native"), first_logits(stock)) < 0.06


def random_blocks(kind, shape):
    """Returns random levels and scales. The float16 factors make values of about the size of weights."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.randint(0, 256, (*shape[:-1], shape[-1] // count, size), np.uint8)
    place, factors = {"Q4_K": (0, [4e-4, 3e-3]), "Q5_K": (0, [2e-4, 3e-3]), "Q6_K": (208, [5e-5])}[kind.name]
    blocks[..., place : place + 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("instructions", library.cpp.instruction_sets())
def test_each_type_keeps_its_values_also_among_others_and_after_saving(instructions, tmp_path, monkeypatch, request):
    torch.set_flush_denormal(True)  # As in training. Q6_K's factors are subnormal in float16.
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    monkeypatch.setenv(library.VARIABLE, instructions)
    kinds = {"attn_q": Type.Q4_K, "attn_k": Type.Q5_K, "ffn_gate": Type.Q4_0, "ffn_up": Type.Q8_0}
    np.random.seed(0)

    def stored(name, values):
        kind = kinds.get(name.split(".")[-2], Type.Q6_K)
        return random_blocks(kind, values.shape) if "K" in kind.name else gguf.quantize(values, kind), kind

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "tie_word_embeddings": True}
    write(path := tmp_path / "a.gguf", "qwen2", stored, **sizes)
    model, stock = (
        TiDARForCausalLM.from_backbone(path),
        AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name),
    )
    torch.testing.assert_close(model.to_backbone().state_dict(), stock.state_dict(), atol=2e-4, rtol=1e-3)
    assert gap(found := first_logits(model, runner="native"), first_logits(stock)) < 0.05
    drafted, plain = (model.generate(PROMPT, max_new_tokens=12, drafting=layout) for layout in ("tree", "off"))
    assert drafted.equal(plain)

    model.save_pretrained(tmp_path / "saved")
    assert first_logits(AutoModel.from_pretrained(tmp_path / "saved"), runner="native").equal(found)
    monkeypatch.setattr(library, "cpp", None)
    monkeypatch.setattr(library, "why_missing", "it was not built")
    for place in (path, tmp_path / "saved"):
        with pytest.warns(UserWarning, match="are widened"):
            widened = TiDARForCausalLM.from_pretrained(place)
        torch.testing.assert_close(widened.backbone.state_dict(), stock.state_dict(), atol=2e-4, rtol=1e-3)


def layer(index, **shapes):
    return {f"blk.{index}.{name}.weight": shape for name, shape in shapes.items()}


def hybrid(architecture):
    """Returns the metadata and the tensors' shapes of a recurrent layer and one with attention."""
    attention = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
    attention |= {"attn_q_norm": (32,), "attn_k_norm": (32,)}
    both = {"attn_norm": (64,), "ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    if architecture == "lfm2":
        convolution = {"shortconv.in_proj": (192, 64), "shortconv.out_proj": (64, 64), "shortconv.conv": (64, 3)}
        both |= {"ffn_norm": (64,)}
        shapes = layer(0, **convolution, **both) | layer(1, **attention, **both) | {"token_embd_norm.weight": (64,)}
        return {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}, shapes
    keys = {"attention.head_count_kv": 1, "attention.key_length": 32, "full_attention_interval": 2}
    keys |= {"ssm.time_step_rank": 4, "ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
    keys |= {"ssm.inner_size": 128, "rope.dimension_sections": [2, 1, 1, 0], "rope.dimension_count": 8}
    if architecture == "qwen35moe":
        keys |= {"expert_count": 3, "expert_used_count": 3}
        keys |= {"expert_feed_forward_length": 96, "expert_shared_feed_forward_length": 96}
        dense = {name: both.pop(name) for name in ("ffn_gate", "ffn_up", "ffn_down")}
        both |= {f"{name}_exps": (3, *shape) for name, shape in dense.items()}
        both |= {f"{name}_shexp": shape for name, shape in dense.items()}
        both |= {"ffn_gate_inp": (3, 64), "ffn_gate_inp_shexp": (64,)}
    delta = {"attn_qkv": (192, 64), "attn_gate": (128, 64), "ssm_alpha": (4, 64), "ssm_beta": (4, 64)}
    delta |= {"ssm_conv1d": (192, 4), "ssm_norm": (32,), "ssm_out": (64, 128)}
    both |= {"post_attention_norm": (64,)}
    shapes = layer(0, **delta, **both) | layer(1, **attention | {"attn_q": (128, 64)}, **both)
    return keys, shapes | {"output_norm.weight": (64,), "blk.0.ssm_a": (4,), "blk.0.ssm_dt.bias": (4,)}


def write_hybrid(path, architecture, kind=Type.Q8_0, fused=None):
    """`fused` names tensors that take the place of two others."""
    keys, shapes = hybrid(architecture)
    keys |= {"block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 96}
    keys |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 1e4}
    torch.manual_seed(0)
    tensors = {"token_embd.weight": torch.randn(len(TOKENIZER), 64) / 10}
    for name, shape in shapes.items():
        noise = torch.randn(shape) / 10
        tensors[name] = noise - 1 if name.endswith("ssm_a") else (noise + ("norm" in name)).bfloat16().float()
    for name, parts in (fused or {}).items():
        tensors[f"blk.0.{name}.weight"] = torch.cat([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    write_tensors(path, architecture, keys, tensors, rounded(kind))
    return path


@needs_new_reader
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "lfm2"])
def test_a_hybrid_is_the_model_that_transformers_reads(architecture, tmp_path):
    path = write_hybrid(tmp_path / "a.gguf", architecture)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    model = TiDARForCausalLM.from_backbone(path, dtype=torch.float32)
    torch.testing.assert_close(model.to_backbone().state_dict(), stock.state_dict(), atol=3e-3, rtol=0)
    assert gap(first_logits(model, runner="native"), first_logits(stock)) < 0.05


@needs_new_reader
def test_qwen35_is_the_same_in_both_layouts_and_has_no_matrix_in_float32(tmp_path):
    fused = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    apart = TiDARForCausalLM.from_backbone(write_hybrid(tmp_path / "a.gguf", "qwen35"))
    joined = TiDARForCausalLM.from_backbone(write_hybrid(tmp_path / "b.gguf", "qwen35", fused=fused))
    assert first_logits(joined, runner="native").equal(first_logits(apart, runner="native"))
    assert all(isinstance(weight, PackedWeight) for weight in joined.backbone.parameters() if weight.ndim == 2)
    in_16_bits = TiDARForCausalLM.from_backbone(write_hybrid(tmp_path / "c.gguf", "qwen35", Type.BF16))
    assert apart.dtype == in_16_bits.dtype == torch.bfloat16


def test_a_family_without_a_native_runner_is_widened(tmp_path):
    stock = write(path := tmp_path / "a.gguf", "nemotron", rounded(Type.Q8_0))
    with pytest.warns(UserWarning, match="widened to floats.*does not know nemotron"):
        model = TiDARForCausalLM.from_backbone(path, device_map={"": "cpu"})
    assert not model.config.freeze_backbone and gap(first_logits(model), first_logits(stock)) < 0.03


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        ("qwen2", Type.F16, torch.float16),
        ("qwen2", Type.Q8_0, torch.bfloat16),
        ("gemma3_text", Type.F16, torch.bfloat16),
    ],
)
def test_float16_is_only_for_a_model_that_was_made_in_it(family, kind, dtype, tmp_path):
    write(tmp_path / "a.gguf", family, lambda name, values: rounded(Type.F16 if "embd" in name else kind)(name, values))
    assert TiDARForCausalLM.from_backbone(tmp_path / "a.gguf").dtype == dtype


def test_gpt_oss_keeps_the_values_of_its_mxfp4_experts(tmp_path):
    def stored(name, values):
        return rounded(Type.MXFP4 if "exps" in name else Type.Q5_0)(name, values)

    stock = write(path := tmp_path / "a.gguf", "gpt_oss", stored)
    model = TiDARForCausalLM.from_backbone(path)
    found, original = (one.model.layers[1].mlp.experts.gate_up_proj for one in (model.backbone, stock))
    blocks = gguf.quantize(original.detach().mT.contiguous().numpy(), Type.MXFP4)
    assert found.widened().equal(torch.from_numpy(gguf.dequantize(blocks, Type.MXFP4)).mT)
    assert sum(part.nbytes for part in found.arrays()) <= 1.25 * blocks.nbytes


def test_other_types_floats_among_blocks_and_experts_of_two_types_get_8_bits(tmp_path):
    kinds = {"attn_v": Type.F16, "ffn_gate_exps": Type.Q4_0, "attn_output": Type.TQ2_0}

    def stored(name, values):
        return rounded(kinds.get(name.split(".")[-2], Type.Q8_0))(name, values)

    write(path := tmp_path / "a.gguf", "mixtral", stored, hidden_size=256, num_attention_heads=8)
    with pytest.warns(UserWarning, match="Q4_0, Q8_0, TQ2_0 tensors .* to 8 bits"):
        model = TiDARForCausalLM.from_backbone(path)
    values = {
        one.name: torch.tensor(gguf.dequantize(one.data, one.tensor_type)) for one in gguf.GGUFReader(path).tensors
    }
    layer = model.backbone.model.layers[0]
    gate_up = torch.cat([values[f"blk.0.ffn_{part}_exps.weight"] for part in ("gate", "up")], 1)
    assert gap(layer.mlp.experts.gate_up_proj.widened(), gate_up) < 0.01
    assert gap(layer.self_attn.v_proj.weight.widened(), values["blk.0.attn_v.weight"]) < 0.01
    assert gap(layer.self_attn.o_proj.weight.widened(), values["blk.0.attn_output.weight"]) < 0.01
