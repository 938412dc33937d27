"""However a backbone's weights were read, they are quantized to the same bits."""

import copy
from unittest.mock import Mock

import pytest
import torch
from gguf_files.written import write
from tiny import stock_model
from transformers import AutoConfig, AutoModelForImageTextToText

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.runners.native.weights import reading
from modeling_tidar.runners.native.weights.deferred import DeferredWeight
from modeling_tidar.runners.native.weights.packed import PackedWeight

PROMPT = torch.arange(1, 10)[None]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Transformers joins Mixtral's experts as it loads them. GPT-2 and gpt-oss have transposed weights.
SETTINGS = {"llama": {"tie_word_embeddings": True}, "gpt2": {}, "mixtral": EXPERTS, "gpt_oss": EXPERTS}


def quantized_tensors(model):
    """Returns the levels, the numbers and the column scales of each quantized weight."""
    parameters = model.backbone.named_parameters()
    assert not any(isinstance(weight, DeferredWeight) for weight in model.parameters())
    return {
        name: (*weight.arrays(), weight.column_scales)
        for name, weight in parameters
        if isinstance(weight, PackedWeight)
    }


def assert_same_bits(found, expected):
    assert len(quantized_tensors(expected)) >= 9
    torch.testing.assert_close(quantized_tensors(found), quantized_tensors(expected), rtol=0, atol=0)


def first_logits(model):
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(PROMPT, runner="native", drafting="off", **options).logits[0]


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("family", SETTINGS)
def test_each_way_of_reading_gives_the_same_bits(family, weights, tmp_path, monkeypatch):
    def load(backbone, **options):
        return TiDARForCausalLM.from_backbone(backbone, weights=weights, attn_implementation="eager", **options)

    stock = stock_model(family, "eager", initializer_range=0.07, **SETTINGS[family])
    for weight in stock.parameters():
        weight.data = weight.data.bfloat16().float()
    stock.save_pretrained(tmp_path / "stock")
    expected = load(stock)
    assert not any(scales.eq(1).all() for *_, scales in quantized_tensors(expected).values())
    assert first_logits(TiDARForCausalLM.from_backbone(stock).optimize_for_generation(weights)).equal(
        first_logits(expected)
    )

    assert_same_bits(load(tmp_path / "stock"), expected)
    assert_same_bits(load(tmp_path / "stock", dtype="float16"), expected)
    assert_same_bits(load(stock, dtype="float16"), expected)

    stock.save_pretrained(tmp_path / "shards", max_shard_size=40_000, variant="other")
    assert_same_bits(load(tmp_path / "shards", variant="other"), expected)

    stock.config.save_pretrained(tmp_path / "pickle")
    torch.save(stock.state_dict(), tmp_path / "pickle/pytorch_model.bin")
    assert_same_bits(load(tmp_path / "pickle"), expected)

    # Transformers casts each tensor to the dtype in the config.
    copy.deepcopy(stock).bfloat16().save_pretrained(tmp_path / "narrow")
    stock.config.save_pretrained(tmp_path / "narrow")
    assert_same_bits(load(tmp_path / "narrow"), expected)

    monkeypatch.setattr(reading, "sys", Mock(platform="win32"))
    for folder in ("stock", "pickle"):
        assert_same_bits(load(tmp_path / folder), expected)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_gguf_file_in_floats_does_too(family, tmp_path):
    stock = write(tmp_path / "floats.gguf", family)
    found = TiDARForCausalLM.from_backbone(tmp_path / "floats.gguf", weights="int4", dtype="bfloat16")
    assert_same_bits(found, TiDARForCausalLM.from_backbone(stock, weights="int4"))


@pytest.mark.filterwarnings("ignore:Using only the language model")
@pytest.mark.parametrize(("family", "text_family"), [("gemma3", "gemma3_text"), ("llava", "llama")])
def test_the_language_model_of_a_multimodal_one_does_too(family, text_family, tmp_path, monkeypatch):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 16, "patch_size": 4}
    text = stock_model(text_family).config.to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    monkeypatch.setattr(reading, "sys", Mock(platform="win32"))
    assert_same_bits(*(TiDARForCausalLM.from_backbone(backbone, weights="int4") for backbone in (tmp_path, whole)))


def test_a_deferred_weight_is_read_only_for_its_values():
    values = torch.randn(4, 6)
    read = Mock(side_effect=values.clone)
    weight = DeferredWeight.like(values.to("meta"), read)
    _, second = torch.stack([weight.T, weight.T * weight.T]).half().chunk(2)
    assert second.shape == (1, 6, 4) and second.dtype == torch.float16
    read.assert_not_called()
    assert second.read()[0].equal((values.T * values.T).half())
    assert (weight @ values.T).equal(values @ values.T) and weight.equal(weight)
    with pytest.raises(RuntimeError, match="cannot change a weight that has not been read"):
        weight.mul_(2)
