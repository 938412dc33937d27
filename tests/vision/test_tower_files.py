"""A vision tower on its way from a stock model's files into a checkpoint, and from one checkpoint into the next."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from carried import standalone
from hub_server import Hub
from pictured import FIVE, idefics3_processor, inputs_for, picture, vision_model
from processes import run_against
from safetensors.torch import load_file, save_file
from tiny import convert, rows, trainer
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main
from modeling_tidar.generation.images import image_prompt, why_no_images

TOWER = "vision.safetensors"
THROUGH_THE_HUB = """
from modeling_tidar import TiDARForCausalLM
TiDARForCausalLM.from_backbone("me/stock").push_to_hub("me/converted")
TiDARForCausalLM.from_pretrained("me/converted").save_pretrained("pulled")
"""
pytestmark = pytest.mark.filterwarnings("ignore:The processor of this model was not found")


def assert_reads_as(model, whole):
    inputs = inputs_for(whole, [1, picture(), 2])
    output = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert_close(output.logits[0], whole(**inputs).logits[:, -1], atol=5e-4, rtol=5e-4)


@pytest.fixture
def whole(tmp_path):
    """A stock model, which is saved with its processor in the folder "stock"."""
    whole = vision_model(vocab_size=64)
    whole.save_pretrained(tmp_path / "stock")
    idefics3_processor().save_pretrained(tmp_path / "stock")
    return whole


def assert_is_complete(folder, whole):
    assert_reads_as(AutoModelForImageTextToText.from_pretrained(folder), whole)
    chat = [{"role": "user", "content": [{"type": "image", "image": picture()}, {"type": "text", "text": "a b"}]}]
    found, expected = (
        processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        for processor in (AutoProcessor.from_pretrained(folder), idefics3_processor())
    )
    assert_close(dict(found), dict(expected))


@pytest.mark.parametrize("kind", FIVE)
def test_a_tower_that_was_never_used_is_saved_also_in_place_and_after_its_files_are_gone(kind, tmp_path):
    whole = vision_model(kind)
    whole.save_pretrained(tmp_path / "stock", max_shard_size="50KB")
    model = TiDARForCausalLM.from_pretrained(tmp_path / "stock")
    shutil.rmtree(tmp_path / "stock")
    model.save_pretrained(tmp_path / "saved")
    again = TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    for _ in range(2):
        again.save_pretrained(tmp_path / "saved")
    assert not model.tower.is_loaded and not again.tower.is_loaded
    assert str(tmp_path) not in (tmp_path / "saved/config.json").read_text()
    for one in (model, again, TiDARForCausalLM.from_pretrained(tmp_path / "saved")):
        assert_reads_as(one, whole)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", FIVE)
def test_quantized_weights_leave_the_tower_as_it_is(kind, is_loaded, tmp_path):
    whole = vision_model(kind)
    whole.save_pretrained(tmp_path / "stock")
    model = TiDARForCausalLM.from_backbone(whole if is_loaded else tmp_path / "stock", weights="int8")
    model.save_pretrained(tmp_path / "saved")
    inputs = inputs_for(whole, [1, picture(), 2])
    features = whole.model.get_image_features(**{name: inputs[name] for name in list(inputs)[2:] if "type" not in name})
    expected = torch.cat([part.flatten(0, -2) for part in features.pooler_output])
    whole.get_decoder().load_state_dict(model.to_backbone().base_model.state_dict())  # With the rounded weights.
    for one in (model, TiDARForCausalLM.from_pretrained(tmp_path / "saved")):
        assert_close(torch.cat([span.embed() for span in image_prompt(one, inputs).spans]), expected)
        output = one.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        logits = whole(**inputs).logits[:, -1]
        assert (output.logits[0] - logits).norm() < 0.05 * logits.norm()


def test_a_checkpoint_has_the_processor_and_leaves_the_users_own_alone(whole, tmp_path):
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock")
    model.save_pretrained(tmp_path / "saved")
    assert_is_complete(tmp_path / "saved", whole)
    edited = AutoProcessor.from_pretrained(tmp_path / "saved", do_image_splitting=False)
    edited.save_pretrained(tmp_path / "saved")
    model.save_pretrained(tmp_path / "saved")
    assert not AutoProcessor.from_pretrained(tmp_path / "saved").image_processor.do_image_splitting
    with pytest.warns(UserWarning, match="processor of this model was not found"):
        TiDARForCausalLM.from_backbone(whole).save_pretrained(tmp_path / "bare")


def test_a_trainer_keeps_the_tower_while_it_deletes_older_checkpoints(whole, tmp_path):
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True)
    data = [{name: [token % 20 + 1 for token in ids] for name, ids in row.items()} for row in rows()]
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    saving["collator"] = lambda batch: {name: torch.tensor([batch[0][name]]) for name in batch[0]}
    trainer(model, tmp_path / "run", data, max_steps=1, **saving).train()
    model = TiDARForCausalLM.from_pretrained(tmp_path / "run/checkpoint-1")
    trainer(model, tmp_path / "run", data, max_steps=3, **saving).train(resume_from_checkpoint=True)
    assert not (tmp_path / "run/checkpoint-1").exists()
    assert_is_complete(tmp_path / "run/checkpoint-3", whole)


def test_the_standalone_file_saves_the_tower_and_refuses_images(whole, tmp_path):
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    model = standalone.TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    for name in ("saved", "again"):
        model.save_pretrained(tmp_path / name)
        assert_is_complete(tmp_path / name, whole)
    shutil.rmtree(tmp_path / "saved")
    model.save_pretrained(tmp_path / "last")
    assert_is_complete(tmp_path / "last", whole)
    inputs = inputs_for(whole, [1, picture(), 2])
    ids = inputs["input_ids"]
    calls = [lambda: model(**inputs), lambda: model.generate(**inputs, num_beams=2), lambda: model(ids, labels=ids)]
    for call in (*calls, lambda: model.generate_batch(ids.tolist())):
        with pytest.raises(ValueError, match=r"Reading images.* needs the package"):
            call()


def test_the_tower_and_the_processor_go_to_the_hub_and_back(whole, tmp_path):
    whole.save_pretrained(tmp_path / "stock", max_shard_size="100KB")
    (tmp_path / "stock/model.safetensors").unlink(missing_ok=True)
    with Hub() as hub:
        hub.repos["me/stock"] = {path.name: path.read_bytes() for path in (tmp_path / "stock").iterdir()}
        run_against(hub, THROUGH_THE_HUB, tmp_path)
    assert_is_complete(tmp_path / "pulled", whole)


def test_copies_and_a_drafter_saved_alone_read_images(whole, tmp_path):
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True)
    model.save_drafter(tmp_path / "drafter")
    alone = TiDARForCausalLM.from_pretrained(tmp_path / "drafter")
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), alone):
        assert_reads_as(one, whole)


@pytest.mark.parametrize("kind", FIVE)
def test_to_backbone_gives_the_whole_stock_model_back(kind, tmp_path):
    whole = vision_model(kind)
    TiDARForCausalLM.from_backbone(whole).to_backbone(with_tower=True).save_pretrained(tmp_path)
    assert_close(type(whole).from_pretrained(tmp_path).state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_an_export_has_the_tower_and_the_processor(whole, tmp_path):
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "exported")]) == 0
    assert type(AutoModelForImageTextToText.from_pretrained(tmp_path / "exported")) is type(whole)
    assert_is_complete(tmp_path / "exported", whole)


def test_a_spans_key_depends_on_the_towers_weights_and_not_on_where_they_came_from(whole, tmp_path):
    inputs = inputs_for(whole, [1, picture(), 2])
    models = [TiDARForCausalLM.from_backbone(tmp_path / "stock") for _ in range(2)]
    models[0].save_pretrained(tmp_path / "saved")
    models.append(TiDARForCausalLM.from_pretrained(tmp_path / "saved"))
    (key,) = {image_prompt(model, inputs).spans[0].key for model in models}
    stock = type(whole).from_pretrained(tmp_path / "stock")
    next(stock.model.connector.parameters()).data[0, 1] += 1
    assert image_prompt(TiDARForCausalLM.from_backbone(stock), inputs).spans[0].key != key


def test_a_towers_file_may_be_replaced_and_one_that_is_written_to_is_named(whole, tmp_path):
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved" / TOWER
    save_file({name: -tensor for name, tensor in load_file(path).items()}, tmp_path / TOWER)
    original = path.read_bytes()
    model = TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    (tmp_path / TOWER).replace(path)
    assert_reads_as(model, whole)
    model = TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    path.write_bytes(original)
    with pytest.warns(UserWarning, match=f"{TOWER} was written to after the model was loaded"):
        model.save_pretrained(tmp_path / "again")


def test_a_loaded_model_is_copied_with_its_tower(whole):
    given = copy.deepcopy(whole)
    model = TiDARForCausalLM.from_backbone(given)
    for weight in given.parameters():
        weight.data.zero_()
    assert_reads_as(model, whole)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_an_adapter_of_the_tower_is_merged_or_else_named_as_left_out(kind, tmp_path):
    peft = pytest.importorskip("peft")
    vision_model(kind).save_pretrained(tmp_path / "stock")
    settings = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False, lora_alpha=32)
    lora = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(tmp_path / "stock"), settings).eval()
    lora.save_pretrained(tmp_path / "adapter")
    for source in (lora, tmp_path / "adapter"):
        assert_reads_as(TiDARForCausalLM.from_backbone(source), lora.get_base_model())
    with pytest.warns(UserWarning, match="also changes the vision tower"):
        applied = peft.PeftModel.from_pretrained(
            TiDARForCausalLM.from_backbone(tmp_path / "stock"), tmp_path / "adapter"
        )
    ids = torch.arange(1, 9)[None]
    assert_close(applied(ids).logits, lora(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["idefics3", "gemma4"])
@pytest.mark.parametrize("is_pattern", [False, True])
def test_an_adapter_may_name_its_layers_as_the_whole_stock_model_does(kind, is_pattern, tmp_path):
    peft = pytest.importorskip("peft")
    whole = vision_model(kind)
    models = [TiDARForCausalLM.from_backbone(whole) for _ in range(2)]
    decoder = "text_model" if kind == "idefics3" else "language_model"
    targets = (
        rf".*{decoder}\..*\.q_proj" if is_pattern else [f"{decoder}.layers.0.self_attn.q_proj", "layers.1.mlp.up_proj"]
    )
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, lora_alpha=32)
    layer = f"{decoder}.layers.0.self_attn.q_proj"
    settings.rank_pattern, settings.alpha_pattern = {layer: 2}, {layer: 64}
    lora = peft.get_peft_model(whole, settings).eval()
    lora.save_pretrained(tmp_path)
    models[0].load_adapter(str(tmp_path))
    assert_reads_as(models[0], whole)
    applied = peft.PeftModel.from_pretrained(models[1], tmp_path)
    assert_reads_as(applied, whole)
    with applied.disable_adapter(), lora.disable_adapter():
        assert_reads_as(applied, whole)


def test_a_lora_that_finds_no_layer_is_named(whole, tmp_path):
    peft = pytest.importorskip("peft")
    models = [TiDARForCausalLM.from_backbone(whole) for _ in range(2)]
    settings = peft.LoraConfig(target_modules=["text_model.layers.0.mlp.up_proj", "down_proj"])
    peft.get_peft_model(whole, settings).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(path.read_text().replace("text_model.layers", "text_model.model.layers"))
    for load in (models[0].load_adapter, lambda name: peft.PeftModel.from_pretrained(models[1], name)):
        with pytest.warns(UserWarning, match="do not match, such as backbone.model.layers.0.mlp.up_proj"):
            load(str(tmp_path))


def test_a_checkpoint_of_format_4_writes_text_and_says_why_it_reads_no_images(whole, tmp_path):
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved/config.json"
    config = json.loads(path.read_text()) | {"format_version": 4}
    del config["vision_language_config"]
    path.write_text(json.dumps(config))
    (tmp_path / "saved" / TOWER).unlink()
    model = TiDARForCausalLM.from_pretrained(tmp_path / "saved")
    ids = torch.arange(1, 9)[None]
    assert_close(model(ids).logits, whole(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="before format 5 has none either"):
        assert_reads_as(model, whole)


def test_a_lost_or_damaged_tower_is_named(whole, tmp_path):
    folder = tmp_path / "saved"
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(folder)
    tensors = load_file(folder / TOWER)
    lost = tensors.popitem()[0]
    save_file(tensors, tmp_path / TOWER)
    (tmp_path / TOWER).replace(folder / TOWER)
    assert why_no_images(TiDARForCausalLM.from_pretrained(folder)) == f"its weights lack {lost}"
    (folder / TOWER).write_bytes((folder / TOWER).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{TOWER} is cut short"):
        TiDARForCausalLM.from_pretrained(folder)
    (folder / TOWER).unlink()
    with pytest.warns(UserWarning, match=f"lacks its {TOWER}"):
        assert "no vision tower" in why_no_images(TiDARForCausalLM.from_pretrained(folder))


def test_a_model_of_text_that_is_saved_over_one_with_a_tower_leaves_none(whole, tmp_path):
    TiDARForCausalLM.from_backbone(tmp_path / "stock").save_pretrained(tmp_path / "saved")
    convert().save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved" / TOWER).exists()
    assert json.loads((tmp_path / "saved/config.json").read_text())["vision_language_config"] is None
