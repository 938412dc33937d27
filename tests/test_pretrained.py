"""On real models, which are downloaded. Run with `pytest -m download`."""

from pathlib import Path

import pytest
import torch
from processes import code_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.drafter_files import find_drafter

pytestmark = pytest.mark.download


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_a_bundled_drafter_writes_the_stock_text_in_fewer_forwards(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = TiDARForCausalLM.from_backbone(name, drafter="bundled", dtype=torch.float32)
    chat = [{"role": "user", "content": "Write a Python function that checks whether a year is a leap year."}]
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    for options in ({"do_sample": False}, {"do_sample": True, "temperature": 0.7}):
        torch.manual_seed(0)
        expected = stock.generate(**inputs, max_new_tokens=48, **options)
        torch.manual_seed(0)
        options |= {"drafting": "tree", "draft_lookup": False, "return_dict_in_generate": True}
        found = model.generate(**inputs, max_new_tokens=48, **options)
        assert torch.equal(found.sequences, expected)
        assert found.draft_stats.tokens_per_forward > 1.6


@pytest.mark.parametrize("settings", [{}, {"freeze_backbone": False, "distillation": 0, "slot_weights": [0, 1, 1, 1]}])
def test_the_smallest_bundled_drafter_keeps_the_shape_that_callers_name_and_trains_on(settings):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shape = {"block_size": 4, "drafter_rank": 32, "previous_token_head": True}
    model = TiDARForCausalLM.from_backbone(name, drafter="bundled", dtype=torch.float32, **shape, **settings)
    ids = AutoTokenizer.from_pretrained(name)("The tide comes in twice a day, and goes out as often.")["input_ids"]
    model.train()(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.drafter.parameters())


def test_the_bundled_drafters_are_refused_by_another_model():
    with pytest.raises(ValueError, match=r"another backbone: .*135M-Instruct, .*360M-Instruct"):
        TiDARForCausalLM.from_backbone("distilbert/distilgpt2", drafter="bundled")


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", None),
        ("docs/generating.md", None),
        ("docs/images.md", None),
        ("docs/quantized.md", "smol-int4/model.safetensors"),
        ("docs/drafter.md", "my-drafter/drafter.safetensors"),
        ("docs/fine-tuning.md", "my-merged-model/model.safetensors"),
    ],
)
def test_the_code_of_a_guide_runs(tmp_path, monkeypatch, capsys, page, result):
    if page.endswith("fine-tuning.md"):
        pytest.importorskip("peft"), pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    exec(code_of(page), {})
    assert (tmp_path / result).exists() if result else capsys.readouterr().out


def test_each_bundled_drafter_is_found_by_its_backbones_config_and_is_whole():
    folders = sorted((Path(__file__).parents[1] / "modeling_tidar/bundled").iterdir())
    assert len(folders) == 3
    for folder in folders:
        saved = find_drafter("bundled", AutoConfig.from_pretrained(f"HuggingFaceTB/{folder.name}").to_dict()).read()
        assert saved.config.backbone_source["name"].endswith(folder.name)
        assert saved.weights and all(weight.isfinite().all() for weight in saved.weights.values())
