"""Weights from GGUF's blocks, against the `gguf` package's values: in memory, in products and in checkpoints."""

import json

import gguf
import numpy as np
import pytest
import torch
from carried import standalone
from safetensors.torch import load_file, save_file
from tiny import noise, stock_model
from torch import nn

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints import widening
from modeling_tidar.runners.native import library
from modeling_tidar.runners.native.matrices import Matrices
from modeling_tidar.runners.native.weights.packed import PackedWeight

cpp = library.cpp
# Where a block of each type has its float16 factors, and some that give values of about the size of weights.
FACTORS = {
    "Q4_0": (0, [1e-2]),
    "Q4_1": (0, [1e-2, -8e-2]),
    "Q5_0": (0, [5e-3]),
    "Q5_1": (0, [5e-3, -8e-2]),
    "Q8_0": (0, [6e-4]),
    "Q3_K": (108, [1e-3]),
    "Q4_K": (0, [3e-4, 2e-3]),
    "Q5_K": (0, [1.5e-4, 2e-3]),
    "Q6_K": (208, [3e-5]),
    "IQ4_NL": (0, [7e-4]),
    "IQ4_XS": (0, [4e-5]),
}


def random_blocks(kind, rows, columns):
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator = np.random.default_rng(rows + columns)
    blocks = generator.integers(0, 256, (rows, columns // count, size), np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = 119 + blocks[..., 0] % 3
    else:
        place, factors = FACTORS[kind]
        varied = factors * generator.uniform(0.5, 1.5, (*blocks.shape[:2], len(factors)))
        blocks[..., place : place + 2 * len(factors)] = varied.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def values_of(kind, blocks):
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


def packed(kind, blocks, instructions=None):
    matrix = cpp.Arena().from_gguf(instructions or library.instruction_set(), kind, blocks, 2)
    return PackedWeight.of([matrix], torch.float32)


def product(weight, inputs):
    return torch.from_numpy(cpp.Workspace().project(cpp.Projection([cpp.Linear(*weight.matrices)]), inputs, None, 1))


@pytest.mark.parametrize("kind", cpp.gguf_types())
def test_each_type_keeps_its_values_and_about_its_size(kind):
    blocks = random_blocks(kind, 64, 512)
    expected, inputs = values_of(kind, blocks), torch.randn(7, 512, generator=torch.Generator().manual_seed(0))
    # A scale that is the product of two numbers is rounded to float16.
    tolerance = 1e-3 * expected.abs().max() if kind.endswith(("_K", "_XS")) else 0
    for instructions in cpp.instruction_sets():
        weight = packed(kind, blocks, instructions)
        assert weight.matrices[0].memory().nbytes < 1.2 * blocks.nbytes
        assert (weight.widened() - expected).abs().max() <= tolerance
        assert widening.widened(weight.format, *weight.arrays(), 512, None).equal(weight.widened())
        assert standalone.dequantize(weight.format, *weight.arrays()).equal(weight.widened())
        assert (product(weight, inputs) - inputs @ expected.T).norm() < 0.01 * (inputs @ expected.T).norm()


def test_mxfp4_keeps_scales_that_float16_lacks():
    blocks = random_blocks("MXFP4", 252, 32)
    blocks[:, 0] = np.arange(252)
    weight, expected = packed("MXFP4", blocks), values_of("MXFP4", blocks)
    assert weight.widened().equal(expected)
    assert widening.widened("mxfp4", *weight.arrays(), 32, None).equal(expected)
    found = product(weight, torch.eye(32)).T
    assert ((found - expected).abs().amax(1) <= 1e-5 * expected.abs().amax(1))[20:].all()


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "MXFP4"])
def test_columns_are_reordered_in_whole_groups_alone(kind):
    weight = packed(kind, random_blocks(kind, 37, 512))
    order = torch.arange(512).view(2, 2, 128).transpose(0, 1).flatten()
    assert weight.with_columns(order).widened().equal(weight.widened()[:, order])
    for wrong in (order.roll(16), order.flip(0), order[:256], order % 256, order + 32):
        with pytest.raises(ValueError, match="in whole groups of 32"):
            weight.with_columns(wrong)


def packed_model(family, kinds, draft_vocabulary=None, **settings):
    """Returns a model whose matrices have the types `kinds` in turn."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    original = stock_model(family, "eager", **sizes | settings)
    model = TiDARForCausalLM.from_backbone(original, draft_vocabulary=draft_vocabulary)
    stock = model.backbone
    names = [name for name, weight in stock.named_parameters() if weight.ndim > 1]
    for index, name in enumerate(name for name in names if "router" not in name and "bias" not in name):
        kind, shape = kinds[index % len(kinds)], stock.get_parameter(name).shape
        if len(shape) == 2:
            weight = packed(kind, random_blocks(kind, *shape))
        else:  # gpt-oss's experts
            experts = np.split(random_blocks(kind, shape[0] * shape[2], shape[1]), shape[0])
            matrices = [packed(kind, blocks).matrices[0] for blocks in experts]
            weight = PackedWeight.of(matrices, torch.float32, is_transposed=True, is_stacked=True)
        module, _, attribute = name.rpartition(".")
        setattr(stock.get_submodule(module), attribute, nn.Parameter(weight, requires_grad=False))
    return model


def logits_of(model, prompt, **options):
    output = model.generate(prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **options)
    return torch.cat(output.logits)


def reopened(folder, monkeypatch):
    """Returns a checkpoint's weights as the native runner has them, and as torch alone reads them."""
    native = TiDARForCausalLM.from_pretrained(folder).to_backbone().state_dict()
    monkeypatch.setattr(library, "cpp", None)
    with pytest.warns(UserWarning, match="are widened"):
        return native, TiDARForCausalLM.from_pretrained(folder).backbone.state_dict()


def test_a_model_with_all_types_gives_the_same_bits_in_any_layout_and_after_saving(tmp_path, monkeypatch):
    model, prompt = packed_model("llama", cpp.gguf_types()), noise(1, 9)
    found = logits_of(model, prompt, runner="native", drafting="off")
    assert logits_of(model, prompt, drafting="tree", prefill_chunk_size=4).equal(found)
    model.save_pretrained(tmp_path)
    assert logits_of(TiDARForCausalLM.from_pretrained(tmp_path), prompt, runner="native").equal(found)
    expected = model.to_backbone().state_dict()
    for weights in reopened(tmp_path, monkeypatch):
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_format_4_opens_with_the_same_values(tmp_path, monkeypatch):
    """It has Q6_K's levels in whole bytes, and Q5_K's as `affine8`."""
    packed_model("llama", ["Q6_K", "Q8_0"]).save_pretrained(tmp_path)
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("split6", "affine8"))]:
        name, _, kind = key.rpartition(".")
        numbers = tensors[f"{name}.numbers"].float()
        tensors[key] = torch.randint(64 if kind == "split6" else 32, (len(numbers), 256), dtype=torch.uint8)
        if kind == "split6":
            values = (tensors[key] - 32.0) * numbers.repeat_interleave(16, 1)
        else:
            scales, offsets = (numbers[:, first::2].repeat_interleave(32, 1) for first in range(2))
            values = tensors[key] * scales + offsets
        expected[name.removeprefix("backbone.")] = values
    assert len(expected) == 16
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 4}))
    for weights in reopened(tmp_path, monkeypatch):
        torch.testing.assert_close({name: weights[name] for name in expected}, expected, atol=0, rtol=0)


def test_the_runner_reads_packed_weights_where_they_lie(monkeypatch):
    """gpt-oss has gates and what they multiply in turn, and this drafter reads a part of the output layer."""
    model = packed_model("gpt_oss", ["MXFP4", "Q5_0"], draft_vocabulary=20, num_local_experts=2, num_experts_per_tok=2)
    prompt = noise(1, 9)
    read, in_place = set(), Matrices.in_place

    def noting(self, weight, exact=False):
        matrix = in_place(self, weight, exact)
        if isinstance(weight, PackedWeight):
            read.add(matrix.memory().ctypes.data)
        return matrix

    monkeypatch.setattr(Matrices, "in_place", noting)
    found = logits_of(model, prompt, runner="native", drafting="tree")[0]
    weights = [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]
    assert len(weights) == 14
    assert read == {matrix.memory().ctypes.data for weight in weights for matrix in weight.matrices}
    expected = model.to_backbone()(prompt).logits[0, -1]
    assert (found - expected).norm() < 0.05 * expected.norm()
