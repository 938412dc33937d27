"""Checkpoints in FP8 and MXFP4, against widening them here, and `weights=` where Transformers maps no file."""

import json
import sys
import warnings
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from processes import run_python
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer, stock_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    Mistral3Config,
)

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main
from modeling_tidar.loading import build
from modeling_tidar.runners.native.weights import reading
from modeling_tidar.runners.native.weights.packed import PackedWeight

pytestmark = pytest.mark.filterwarnings("ignore:Using only the language model")
PROMPT = torch.arange(1, 10)[None]
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]
BLOCK = 32


def in_mxfp4(name, weight):
    """Makes up a weight of this shape. Returns the tensors that a file has, and their values. So do the next two."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    levels = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(119, 123, levels.shape[:-1])
    values = torch.tensor(FP4)[levels] * 2.0 ** (exponents[..., None] - 127)
    blocks = levels[..., ::2] + 16 * levels[..., 1::2]
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": exponents.byte()}, values.flatten(2).mT


def in_fp8(name, weight):
    if not name.endswith("_proj.weight") or "vision" in name:
        return {name: weight}, weight
    scale = weight.abs().max() / 440
    levels = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {name: levels, f"{name}_scale_inv": scale, name.replace(".weight", ".activation_scale"): scale * 7}
    return tensors, levels.float() * scale.float()


def in_fp8_blocks(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    scales = (1 + torch.rand([-(-size // BLOCK) for size in weight.shape])) * float(weight.abs().max()) / 440
    spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
    levels = (weight / spread).to(torch.float8_e4m3fn)
    return {name: levels, f"{name}_scale_inv": scales}, levels.float() * spread


def ministral(**sizes):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    text = stock_model("ministral3", tie_word_embeddings=True, **sizes).config.to_dict()
    return AutoModelForImageTextToText.from_config(Mistral3Config(text_config=text, vision_config=vision))


def mixture(family):
    experts = {"gpt_oss": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64}}
    return lambda **sizes: stock_model(family, "eager", num_experts_per_tok=4, **experts[family] | sizes)


STATIC = {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
IN_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK] * 2}
RELEASES = {
    "gpt-oss": (mixture("gpt_oss"), in_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "Ministral 3": (ministral, in_fp8, STATIC | {"modules_to_not_convert": ["model.vision_tower", "lm_head"]}),
    "Qwen3": (lambda **sizes: stock_model("qwen3", **sizes), in_fp8_blocks, IN_BLOCKS),
    "Qwen3 MoE": (mixture("qwen3_moe"), in_fp8_blocks, IN_BLOCKS),
}


def rewrite(folder, tensors):
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def published(folder, release, **sizes):
    """Writes a model as its makers do, and the same values in bfloat16. Returns the two folders."""
    make, quantize, quantization = RELEASES[release]
    stock, quantized, widened = make(**sizes).bfloat16(), folder / "quantized", folder / "widened"
    for place in (quantized, widened):
        stock.save_pretrained(place)
    made = {name: quantize(name, weight) for name, weight in load_file(widened / "model.safetensors").items()}
    rewrite(quantized, {name: part for parts, _ in made.values() for name, part in parts.items()})
    rewrite(widened, {name: values.bfloat16() for name, (_, values) in made.items()})
    settings = json.loads((quantized / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(settings | {"quantization_config": quantization}))
    return quantized, widened


def first_logits(model):
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(PROMPT, runner="native", drafting="off", **options).logits[0]


def gap(found, expected):
    return (found.float() - expected.float()).norm() / expected.float().norm()


@pytest.fixture
def well_equipped(monkeypatch):
    """Transformers' quantizers find Triton and a GPU, with which they would ask the Hub for kernels."""
    cuda = Mock(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    for name in ("quantizer_mxfp4", "quantizer_finegrained_fp8"):
        monkeypatch.setattr(f"transformers.quantizers.{name}.torch", Mock(wraps=torch, cuda=cuda))
    for name in ("is_triton_available", "is_kernels_available"):
        monkeypatch.setattr(f"transformers.quantizers.quantizer_mxfp4.{name}", lambda *_: True)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fetch := Mock())
    yield
    fetch.assert_not_called()


@pytest.mark.usefixtures("well_equipped")
@pytest.mark.parametrize("release", RELEASES)
def test_a_published_model_loads_on_the_cpu_and_so_after_saving(release, tmp_path):
    quantized, widened = published(tmp_path, release)
    reference = TiDARForCausalLM.from_backbone(widened)
    expected = reference.backbone.state_dict()
    for weights, bound in {None: 0, "int8": 0.01, "int4": 0.13}.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Outside `generate`")
            model = TiDARForCausalLM.from_backbone(quantized, weights=weights)
        found = model.to_backbone().state_dict()
        assert found.keys() == expected.keys() and model.dtype == torch.bfloat16
        assert max(gap(found[name], weight) for name, weight in expected.items() if weight.any()) <= bound
        assert gap(first_logits(model), first_logits(reference)) <= 5 * bound
        model.save_pretrained(tmp_path / "saved")
        assert first_logits(AutoModel.from_pretrained(tmp_path / "saved")).equal(first_logits(model))


@pytest.mark.parametrize("release", ["Ministral 3", "Qwen3", "Qwen3 MoE"])
def test_fp8_is_quantized_as_its_widened_values_are(release, tmp_path):
    quantized, widened = published(tmp_path, release)
    expected = TiDARForCausalLM.from_backbone(widened).optimize_for_generation("int4")
    assert first_logits(TiDARForCausalLM.from_backbone(quantized, weights="int4")).equal(first_logits(expected))


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_experts_in_mxfp4_keep_their_values_and_are_never_widened(platform, tmp_path, monkeypatch):
    quantized, widened = published(tmp_path, "gpt-oss")
    GenerationConfig(eos_token_id=[3, 5]).save_pretrained(quantized)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "sys", Mock(platform=platform))
        patch.setattr("transformers.integrations.mxfp4.convert_moe_packed_tensors", Mock(side_effect=AssertionError))
        options = {"weights": "int4", "subfolder": "quantized", "sliding_window": 5, "attn_implementation": "eager"}
        model = TiDARForCausalLM.from_backbone(tmp_path, **options)
    assert model.generation_config.eos_token_id == [3, 5] and model.backbone.config.sliding_window == 5
    found, expected = model.to_backbone().state_dict(), load_file(widened / "model.safetensors")
    experts = [name for name in expected if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert len(experts) == 4 and all(found[name].equal(expected[name]) for name in experts)


@pytest.mark.usefixtures("well_equipped")
@pytest.mark.parametrize("release", ["gpt-oss", "Ministral 3"])
def test_the_commands_take_it(release, tmp_path):
    quantized, _ = published(tmp_path, release)
    make_tokenizer().save_pretrained(quantized)
    command = ["generate", "a", "--model", str(quantized), "--max-new-tokens", "2", "--drafting", "off"]
    assert main([*command, "--device", "cpu"]) == main([*command, "--weights", "int4"]) == 0


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("release", ["gpt-oss", "Ministral 3", "Qwen3"])
def test_a_missing_or_misshapen_part_is_named(release, weights, tmp_path):
    quantized, _ = published(tmp_path, release)
    whole = {name: tensor.clone() for name, tensor in load_file(quantized / "model.safetensors").items()}
    parts = [name for name in whole if "layers.1.mlp" in name and "down_proj" in name and "bias" not in name]
    damaged = []
    for part in [name for name in parts if "activation" not in name]:
        damaged.append({name: tensor for name, tensor in whole.items() if name != part})
        damaged.append(whole | {part: whole[part][:1] if whole[part].ndim else whole[part].repeat(2)})
    for tensors in damaged:
        rewrite(quantized, tensors)
        with pytest.raises(ValueError, match=r"is damaged: .*layers\.1\.mlp.*down_proj"):
            TiDARForCausalLM.from_backbone(quantized, weights=weights)


def test_blocks_that_transformers_would_widen_wrongly_are_refused(tmp_path):
    quantized, _ = published(tmp_path, "Qwen3", intermediate_size=48)
    with pytest.raises(ValueError, match=r"down_proj.weight of the shape \(64, 48\), in blocks of \(32, 32\)"):
        TiDARForCausalLM.from_backbone(quantized)


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(reading, "sys", Mock(platform="win32"))


@pytest.mark.usefixtures("on_windows")
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma3_text"])
def test_on_windows_each_original_goes_before_the_next_is_read(family, tmp_path, monkeypatch):
    (stock := stock_model(family, initializer_range=0.1)).save_pretrained(tmp_path)
    storages, counts = [], []

    def counted(tensor):
        if tensor.numel() > 64 * 24:  # Larger than a norm, a router or the embeddings of tokens.
            storages.append(weakref.ref(tensor.untyped_storage()))
        counts.append(sum(storage() is not None for storage in storages))
        return tensor

    def counting_open(*args, **kwargs):
        file = safe_open(*args, **kwargs)
        return SimpleNamespace(
            keys=file.keys, get_slice=file.get_slice, get_tensor=lambda name: counted(file.get_tensor(name))
        )

    monkeypatch.setattr(reading, "safe_open", counting_open)
    model = TiDARForCausalLM.from_backbone(tmp_path, weights="int8")
    # GPT-2 keeps its table of positions. The gates and the inputs of four experts become one weight.
    assert len(storages) >= 8 and max(counts) <= {"gpt2": 3, "mixtral": 9}.get(family, 2)
    for name, weight in model.backbone.named_parameters():
        is_linear = weight.ndim > 1 and not name.endswith(
            ("gate.weight", "embed_tokens.weight", "wte.weight", "wpe.weight")
        )
        assert isinstance(weight, PackedWeight) == is_linear, name
    assert gap(first_logits(model), stock(PROMPT).logits[:, -1]) < 0.08


@pytest.mark.usefixtures("on_windows")
def test_on_windows_a_drafter_still_knows_its_backbone(tmp_path):
    for name in ("stock", "other"):
        stock_model().save_pretrained(tmp_path / name)
    TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True).save_drafter(tmp_path / "drafter")
    TiDARForCausalLM.from_backbone(tmp_path / "stock", weights="int4", drafter=tmp_path / "drafter")
    with pytest.raises(ValueError, match="same sizes and other weights"):
        TiDARForCausalLM.from_backbone(tmp_path / "other", weights="int4", drafter=tmp_path / "drafter")


@pytest.mark.usefixtures("on_windows")
@pytest.mark.parametrize("release", ["gpt-oss", "Qwen3"])
def test_only_the_layers_of_an_adapter_are_read_for_it(release, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    quantized, _ = published(tmp_path, release)
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(quantized), lora).save_pretrained(tmp_path / "adapter")
    quantize, waiting = build.quantizing_in_place, set()

    def noting(model, *rest):
        weights = model.backbone.stock.model.layers.named_parameters()
        matrices = [name for name, weight in weights if weight.ndim > 1 and type(weight) is torch.nn.Parameter]
        waiting.update(name.split(".")[-2] for name in matrices if "bias" not in name)
        return quantize(model, *rest)

    monkeypatch.setattr(build, "quantizing_in_place", noting)
    found = TiDARForCausalLM.from_backbone(tmp_path / "adapter", weights="int8").to_backbone().state_dict()
    expected = TiDARForCausalLM.from_backbone(tmp_path / "adapter").backbone.state_dict()
    assert waiting - {"router"} == {"v_proj"}
    assert max(gap(found[name], weight) for name, weight in expected.items() if weight.any()) < 0.01


PEAK = """
import re, modeling_tidar
def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
modeling_tidar.TiDARForCausalLM.from_backbone("small/quantized", weights="int4")
before = megabytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
modeling_tidar.TiDARForCausalLM.from_backbone("large/quantized", weights="int4")
assert megabytes("VmHWM") - before < 85, megabytes("VmHWM") - before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory of a process")
def test_widened_weights_are_never_in_memory_together(tmp_path):
    published(tmp_path / "small", "Ministral 3")
    # This takes 77 MB in FP8, twice that in bfloat16, and 41 MB in 4 bits.
    published(tmp_path / "large", "Ministral 3", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    run_python("-c", PEAK, folder=tmp_path)
