"""GGUF files, against the `gguf` package's values and the stock model that each was written from."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from scripted import CHATML, END, byte_tokenizer
from tiny import stock_model
from transformers import AutoModel, AutoModelForCausalLM

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints import gguf_file
from modeling_tidar.cli import main
from modeling_tidar.runners.native import library

Type = gguf.GGMLQuantizationType
TOKENIZER, PROMPT = byte_tokenizer(CHATML), torch.arange(40, 52)[None]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
# Each model type's architecture in GGUF, and its settings.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "mixtral": ("llama", EXPERTS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granitemoe": ("granitemoe", EXPERTS | {"logits_scaling": 2.0, "residual_multiplier": 0.5}),
    "qwen2": ("qwen2", {}),
    "qwen3_moe": ("qwen3moe", EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
    "gemma3_text": ("gemma3", {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 32}),
}
KEYS = {"block_count": "num_hidden_layers", "context_length": "max_position_embeddings"}
KEYS |= {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
}
KEYS |= {"head_count_kv": "num_key_value_heads", "key_length": "head_dim", "layer_norm_rms_eps": "rms_norm_eps"}
KEYS |= {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "logit_scale": "logits_scaling",
}
KEYS |= {"expert_feed_forward_length": "moe_intermediate_size", "residual_scale": "residual_multiplier"}
KEYS |= {"attention_scale": "attention_multiplier", "sliding_window": "sliding_window"}


@pytest.fixture(autouse=True)
def _has_reader():
    try:
        gguf_file.transformers_gguf()
    except ImportError as error:
        pytest.skip(str(error))


def tensors_of(stock, architecture):
    """Yields the weights as llama.cpp's converter names and arranges them."""
    config, kind = stock.config, next(own for own, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, weight in stock.named_parameters():
        layer, weight = f"blk.{name.split('.')[min(2, name.count('.'))]}", weight.detach()
        if ("q_proj" in name or "k_proj" in name) and architecture in ("llama", "smollm3", "granitemoe"):
            weight = weight.reshape(-1, 2, 16, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        if name.endswith("gate_up_proj"):
            yield from zip(
                (f"{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")), weight.chunk(2, 1), strict=True
            )
        elif name.endswith(("experts.down_proj", "gate.weight", "router.weight")):
            yield f"{layer}.ffn_{'down_exps' if weight.ndim == 3 else 'gate_inp'}.weight", weight
        else:
            yield names.get_name(name, (".weight", ".bias")), weight + (architecture == "gemma3" and "norm" in name)
    if config.model_type == "llama":
        yield "rope_freqs.weight", 5e5 ** -(torch.arange(16) / 16) / stock.model.rotary_emb.inv_freq


def write(path, family="llama", stored=lambda name, values: (values, Type.F32), **settings):
    architecture, own = FAMILIES[family]
    stock = stock_model(family, vocab_size=len(TOKENIZER), initializer_range=0.1, **own | settings)
    for weight in stock.parameters():
        weight.data += torch.randn_like(weight) * 0.1 * (weight.ndim == 1)
    writer, config = gguf.GGUFWriter(path, architecture), stock.config
    for key, name in KEYS.items():
        if value := getattr(config, name, None):
            getattr(writer, f"add_{key}")(value)
    writer.add_rope_freq_base(config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"])
    finish(writer, tensors_of(stock, architecture), stored)
    return stock


def finish(writer, tensors, stored):
    tokens = TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER)))
    writer.add_tokenizer_model("gpt2"), writer.add_token_list([*tokens[:-1], "ab"]), writer.add_token_merges(["a b"])
    writer.add_token_types([1 + 2 * token.startswith("<|") for token in tokens]), writer.add_chat_template(CHATML)
    writer.add_eos_token_id(tokens.index(END)), writer.add_pad_token_id(0)
    for name, weight in tensors:
        is_small = weight.ndim == 1 or "gate_inp" in name or weight.shape[-1] < 32
        data, kind = (weight.numpy(), Type.F32) if is_small else stored(name, weight.contiguous().numpy())
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def rounded(kind):
    return lambda _, values: (gguf.quantize(values, kind), kind)


def first_logits(model, **options):
    output = model.generate(PROMPT, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **options)
    return output.logits[0]


def gap(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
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
    keys |= {"ssm.inner_size": 64, "rope.dimension_sections": [2, 1, 1, 0], "rope.dimension_count": 8}
    if architecture == "qwen35moe":
        keys |= {"expert_count": 3, "expert_used_count": 3}
        keys |= {"expert_feed_forward_length": 96, "expert_shared_feed_forward_length": 96}
        dense = {name: both.pop(name) for name in ("ffn_gate", "ffn_up", "ffn_down")}
        both |= {f"{name}_exps": (3, *shape) for name, shape in dense.items()}
        both |= {f"{name}_shexp": shape for name, shape in dense.items()}
        both |= {"ffn_gate_inp": (3, 64), "ffn_gate_inp_shexp": (64,)}
    delta = {"attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_alpha": (4, 64), "ssm_beta": (4, 64)}
    delta |= {"ssm_conv1d": (128, 4), "ssm_norm": (16,), "ssm_out": (64, 64)}
    both |= {"post_attention_norm": (64,)}
    shapes = layer(0, **delta, **both) | layer(1, **attention | {"attn_q": (128, 64)}, **both)
    return keys, shapes | {"output_norm.weight": (64,), "blk.0.ssm_a": (4,), "blk.0.ssm_dt.bias": (4,)}


def write_random(path, architecture, keys, shapes):
    writer = gguf.GGUFWriter(path, architecture)
    common = {"block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 96}
    common |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 1e4}
    for key, value in (common | keys).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    torch.manual_seed(0)
    shapes = shapes | {"token_embd.weight": (len(TOKENIZER), 64)}
    means = {name: ("norm" in name) - name.endswith("ssm_a") for name in shapes}
    tensors = [(name, torch.randn(shape) / 10 + means[name]) for name, shape in shapes.items()]
    finish(writer, tensors, rounded(Type.Q8_0))
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "lfm2"])
def test_a_hybrid_is_the_model_that_transformers_reads(architecture, tmp_path):
    stock = write_random(path := tmp_path / "a.gguf", architecture, *hybrid(architecture))
    model = TiDARForCausalLM.from_backbone(path)
    torch.testing.assert_close(model.to_backbone().state_dict(), stock.state_dict(), atol=3e-3, rtol=0)
    assert gap(first_logits(model, runner="native"), first_logits(stock)) < 0.05


def test_another_architecture_is_left_to_transformers(tmp_path):
    shapes = {"attn_qkv": (192, 64), "attn_output": (64, 64), "ffn_up": (192, 64), "ffn_down": (64, 96)}
    shapes = layer(0, **shapes, attn_norm=(64,), ffn_norm=(64,))
    shapes |= {"output_norm.weight": (64,), "output.weight": (len(TOKENIZER), 64)}
    keys = {"block_count": 1, "attention.head_count_kv": 2, "vocab_size": len(TOKENIZER)}
    stock = write_random(path := tmp_path / "a.gguf", "phi3", keys, shapes)
    with pytest.warns(UserWarning, match="phi3 model in GGUF are widened"):
        model = TiDARForCausalLM.from_backbone(path, dtype=torch.float32)
    torch.testing.assert_close(first_logits(model), first_logits(stock), atol=1e-4, rtol=0)


def test_other_types_and_floats_among_blocks_get_8_bits(tmp_path):
    def stored(name, values):
        return rounded(Type.F16 if "attn_v" in name else Type.Q5_1)(name, values)

    write(path := tmp_path / "a.gguf", "qwen2", stored)
    with pytest.warns(UserWarning, match="Q5_1 tensors .* to 8 bits"):
        model = TiDARForCausalLM.from_backbone(path)
    expected = first_logits(AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name))
    assert gap(first_logits(model, runner="native"), expected) < 0.05


def test_the_commands_take_a_file_or_a_repositorys(tmp_path, monkeypatch, capsys):
    write(path := tmp_path / "tiny-q8_0.gguf", stored=rounded(Type.Q8_0))
    shutil.copy(path, tmp_path / "mmproj-tiny-Q8_0.gguf")
    monkeypatch.setattr(gguf_file, "snapshot_download", lambda *_, **__: tmp_path)
    model, answers = TiDARForCausalLM.from_backbone(path), []
    for name in (str(path), "someone/tiny:Q8_0"):
        assert main(["generate", "xy", "--model", name, "--max-new-tokens", "5"]) == 0
        answers.append(capsys.readouterr().out)
    ids = TOKENIZER.apply_chat_template(
        [{"role": "user", "content": "xy"}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(ids["input_ids"], max_new_tokens=5)[0, ids["input_ids"].shape[1] :]
    assert answers == [TOKENIZER.decode(written, skip_special_tokens=True).strip() + "\n"] * 2
    assert main(["bench", "--model", str(path), "--limit", "1", "--max-new-tokens", "2"]) == 0
    assert "Leaving out stock generate" in capsys.readouterr().err
    assert model.generation_config.eos_token_id == sorted(TOKENIZER.convert_tokens_to_ids([END, "<|im_end|>"]))
    for flags, reason in ((["someone/tiny:Q2_K"], "has none"), ([str(path), "--weights", "int4"], "original weights")):
        assert main(["generate", "a", "--model", *flags]) == 1 and reason in capsys.readouterr().err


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


def test_a_drafter_is_trained_for_a_repositorys_file_and_finds_it_again(tmp_path, monkeypatch, capsys):
    write(path := tmp_path / "tiny-q8_0.gguf", stored=rounded(Type.Q8_0))
    monkeypatch.setattr(gguf_file, "snapshot_download", lambda *_, **__: tmp_path)
    assert len(gguf_file.GgufFile(path).tokenizer()) == len(TOKENIZER)
    flags = ["--kind", "head", "--minutes", "0.02", "--output", str(tmp_path / "one")]
    assert main(["train-drafter", "someone/tiny:Q8_0", *flags]) == 0, capsys.readouterr().err
    model = TiDARForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, device_map="cpu", torch_dtype=torch.float32)
    model.save_drafter(tmp_path / "two")
    for name in ("one", "two"):
        assert first_logits(TiDARForCausalLM.from_pretrained(tmp_path / name)).equal(first_logits(model))
