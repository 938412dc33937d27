"""Backbones within multimodal models, under adapters, and with quantized weights."""

import contextlib
import copy
import functools

import pytest
import torch
from backbone.test_families import ROLLS_BACK, SETTINGS
from tiny import fit, make_tokenizer, stock_model, text
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    TorchAoConfig,
)

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
WRAPPERS = {
    "gemma3": ("gemma3_text", VISION | {"image_size": 16, "patch_size": 4}, {"mm_tokens_per_image": 4}),
    "mistral3": ("mistral", VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 4}, {}),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 1, "position_embedding_size": 8}, {}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}, {}),
    "llama4": (
        "llama4_text",
        VISION | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16),
        {},
    ),
}


def multimodal(kind):
    family, vision, more = WRAPPERS[kind]
    if kind not in CONFIG_MAPPING or (kind == "qwen3_5" and not ROLLS_BACK):
        pytest.skip("needs a newer Transformers")
    settings = stock_model(family, pad_token_id=0, **SETTINGS.get(family, {})).config.to_dict()
    whole = AutoModelForImageTextToText.from_config(
        CONFIG_MAPPING[kind](text_config=settings, vision_config=vision, **more)
    )
    for weight in whole.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return whole.eval()


def assert_drafts_as(model, stock):
    prompt = text(1, 7)
    found = model.generate(input_ids=prompt, max_new_tokens=12, drafting="quadratic", return_dict_in_generate=True)
    assert torch.equal(found.sequences, stock.generate(input_ids=prompt, max_new_tokens=12))
    return found.draft_stats


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_multimodal_model_gives_its_language_model(tmp_path, kind, is_loaded):
    whole = multimodal(kind)
    whole.save_pretrained(tmp_path / "whole")
    has_tower = kind != "llama4"
    says_so = functools.partial(pytest.warns, UserWarning, match="only the language model .* vision")
    with contextlib.nullcontext() if has_tower else says_so():
        model = TiDARForCausalLM.from_backbone(whole if is_loaded else tmp_path / "whole", freeze_backbone=True)
    assert assert_drafts_as(model, whole).runner == ("plain" if kind == "llama4" else "native")
    model.save_pretrained(tmp_path / "tidar")
    assert_drafts_as(AutoModel.from_pretrained(tmp_path / "tidar"), whole)
    if not is_loaded:
        model.save_drafter(tmp_path / "drafter")
        with contextlib.nullcontext() if has_tower else says_so():
            assert_drafts_as(AutoModel.from_pretrained(tmp_path / "drafter"), whole)
    ids = text(1, 4)
    assert torch.equal(
        model.generate(ids, token_type_ids=ids * 0, max_new_tokens=2), model.generate(ids, max_new_tokens=2)
    )
    assert (model.tower is not None) == has_tower
    for call in () if has_tower else (model, model.generate):
        with pytest.raises(ValueError, match="reads only text, and was given pixel_values"):
            call(text(1, 4), pixel_values=torch.zeros(1, 3, 16, 16))


def adapted(stock, folder, **settings):
    """Saves `stock` and an adapter for it, and returns the `PeftModel`."""
    peft = pytest.importorskip("peft")
    stock.save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "lora_alpha": 32} | settings
    model = peft.get_peft_model(type(stock).from_pretrained(folder / "base"), peft.LoraConfig(**settings)).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_an_adapter_of_the_stock_model_applies_to_a_tidar_model(guesser, tmp_path, settings):
    lora, ids = adapted(guesser.to_backbone(), tmp_path, task_type="CAUSAL_LM", **settings), text(1, 9)
    model = pytest.importorskip("peft").PeftModel.from_pretrained(copy.deepcopy(guesser), tmp_path / "adapter")
    (loading := copy.deepcopy(guesser)).load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(loading(ids).logits, lora(ids).logits)
    assert not torch.allclose(lora(ids).logits, guesser(ids).logits, atol=0.01)
    torch.testing.assert_close(model(ids).logits, lora(ids).logits)
    assert_drafts_as(model, lora)


@pytest.mark.filterwarnings("ignore:Using only the language model")
@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3_5", "llama4"])
def test_from_backbone_merges_an_adapters_folder_or_a_peft_model(tmp_path, kind):
    lora, ids = adapted(stock_model() if kind == "llama" else multimodal(kind), tmp_path), text(1, 9)
    expected = lora(input_ids=ids).logits
    for source in (lora, tmp_path / "adapter"):
        model = TiDARForCausalLM.from_backbone(source, freeze_backbone=True)
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(lora(input_ids=ids).logits, expected)
    base = TiDARForCausalLM.from_backbone(tmp_path / "base")
    applied = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(applied(ids).logits, expected)
    (injected := type(lora.get_base_model()).from_pretrained(tmp_path / "base")).load_adapter(str(tmp_path / "adapter"))
    TiDARForCausalLM.from_backbone(injected).save_pretrained(tmp_path / "injected")
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path / "injected")(ids).logits, expected, atol=1e-4, rtol=1e-4
    )
    model.save_drafter(tmp_path / "drafter")
    assert_drafts_as(AutoModel.from_pretrained(tmp_path / "drafter"), lora)
    for name in ("adapter", "drafter"):
        assert main(["generate", "a b", "--model", str(tmp_path / name), "--max-new-tokens", "3"]) == 0


def test_an_adapter_that_does_not_fit_or_learns_a_prompt_is_refused(tmp_path):
    adapted(stock_model(), tmp_path)
    stock_model(num_hidden_layers=3).save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="does not fit its base model"):
        TiDARForCausalLM.from_backbone(tmp_path / "adapter")
    peft = pytest.importorskip("peft")
    prompted = peft.get_peft_model(stock_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="learns a prompt"):
        TiDARForCausalLM.from_backbone(prompted)


@pytest.mark.parametrize("kind", ["torchao", "bitsandbytes 4", "bitsandbytes 8"])
def test_a_quantized_backbone_trains_a_drafter_and_drafts(guesser, tmp_path, kind):
    pytest.importorskip(kind.split()[0])
    if kind == "torchao":
        config = TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    else:
        config = BitsAndBytesConfig(load_in_4bit="4" in kind, load_in_8bit="8" in kind)
    # On a CPU with bfloat16 instructions, bitsandbytes takes only widths that are multiples of 64.
    wider, trained = stock_model(intermediate_size=128), guesser.backbone.state_dict()
    for name, weight in wider.state_dict().items():
        weight.zero_()[tuple(map(slice, trained[name].shape))] = trained[name]
    wider.save_pretrained(tmp_path / "stock")
    loading = {"quantization_config": config, "device_map": "cpu"}
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True, block_size=4, **loading)
    rows = text(64, 24)
    fit(model, lambda: rows[torch.randint(64, (4,))], 30).save_drafter(tmp_path / "drafter")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", **loading)
    assert assert_drafts_as(model, stock).forwards < 10
    assert assert_drafts_as(TiDARForCausalLM.from_backbone(stock, drafter=tmp_path / "drafter"), stock).forwards < 10
    assert_drafts_as(TiDARForCausalLM.from_backbone(tmp_path / "stock", drafter=tmp_path / "drafter"), guesser.backbone)


@pytest.mark.filterwarnings("ignore:Using only the language model")
def test_a_quantized_multimodal_model_stays_known_as_quantized(tmp_path):
    pytest.importorskip("bitsandbytes")
    multimodal("gemma3").save_pretrained(tmp_path / "whole")
    loading = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    model, ids = TiDARForCausalLM.from_backbone(tmp_path / "whole", **loading), text(1, 9)
    model.to_backbone().save_pretrained(tmp_path / "text")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "text", device_map="cpu")
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


@pytest.mark.filterwarnings("ignore:Using only the language model")
def test_a_multimodal_model_may_have_its_first_weights_on_disk(tmp_path):
    (whole := multimodal("gemma3")).save_pretrained(tmp_path)
    places = {f"model.{name}": "disk" for name in ("vision_tower", "multi_modal_projector")}
    places |= {"model.language_model": "cpu", "lm_head": "cpu"}
    assert_drafts_as(
        TiDARForCausalLM.from_backbone(tmp_path, device_map=places, offload_folder=tmp_path / "disk"), whole
    )


def test_an_adapter_of_the_stock_model_may_name_its_layers_from_their_start(tmp_path):
    peft = pytest.importorskip("peft")
    stock, ids = stock_model(), text(1, 9)
    model = TiDARForCausalLM.from_backbone(stock)
    settings = peft.LoraConfig(
        target_modules=r"model\.layers\.\d\.self_attn\.[qv]_proj",
        exclude_modules=r"model\.layers\.1\.self_attn\.v_proj",
        alpha_pattern={"^model.layers.0.self_attn.q_proj": 64},
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(stock, settings)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(model, tmp_path)(ids).logits, adapted(ids).logits)
