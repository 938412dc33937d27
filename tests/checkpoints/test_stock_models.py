"""`from_pretrained` of a stock model does what `from_backbone` does, and a damaged checkpoint never passes for one."""

import json
import os
import shutil
import warnings

import hub_server
import pytest
import torch
from checkpoints.test_wrappers import multimodal
from processes import run_python
from safetensors.torch import load_file, save_file
from tiny import convert, make_tokenizer, noise, stock_model
from transformers import AutoModelForCausalLM

from modeling_tidar import TiDARForCausalLM


@pytest.fixture
def stock(tmp_path):
    stock_model().bfloat16().save_pretrained(tmp_path / "stock")
    return tmp_path / "stock"


def assert_as_from_backbone(source, **options):
    models = []
    for load in (TiDARForCausalLM.from_pretrained, TiDARForCausalLM.from_backbone):
        torch.manual_seed(0)
        models.append(load(source, **options))
    found, expected = models
    assert found.config.to_dict() == expected.config.to_dict() and not found.training
    for weight, other in zip(found.parameters(), expected.parameters(), strict=True):
        assert (type(weight), weight.requires_grad) == (type(other), other.requires_grad) and weight.equal(other)


@pytest.mark.filterwarnings("ignore:Outside `generate`")
@pytest.mark.parametrize(
    "options",
    [{}, {"weights": "int4"}, {"drafter": "auto"}, {"block_size": 3, "freeze_backbone": True, "dtype": "float32"}],
)
def test_it_takes_the_same_arguments_with_the_same_defaults(stock, options):
    assert_as_from_backbone(stock, **options)


def test_it_takes_a_subfolder_a_multimodal_model_and_an_adapter(stock, tmp_path):
    assert_as_from_backbone(tmp_path, subfolder="stock")
    multimodal("mistral3").save_pretrained(tmp_path / "whole")
    assert_as_from_backbone(tmp_path / "whole")
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(stock), lora).save_pretrained(tmp_path / "adapter")
    assert_as_from_backbone(tmp_path / "adapter")


def test_the_loading_info_is_that_of_the_stock_model(stock):
    save_file(load_file(stock / "model.safetensors") | {"extra": torch.ones(1)}, stock / "new", {"format": "pt"})
    (stock / "new").replace(stock / "model.safetensors")
    model, report = TiDARForCausalLM.from_pretrained(stock, output_loading_info=True)
    assert isinstance(model, TiDARForCausalLM) and set(report["unexpected_keys"]) == {"extra"}
    assert report == AutoModelForCausalLM.from_pretrained(stock, output_loading_info=True)[1]


def test_the_first_call_without_a_drafter_names_one(stock):
    def suggestions(*calls):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for call in calls:
                call()
        return sum('drafter="auto"' in str(warning.message) for warning in caught)

    def generating(model):
        return lambda: model.generate(noise(1, 3), max_new_tokens=2, drafting="off")

    assert suggestions(*[generating(TiDARForCausalLM.from_pretrained(stock))] * 2) == 1
    model = TiDARForCausalLM.from_pretrained(stock)
    assert suggestions(lambda: model.generate_batch([[1, 2]], max_new_tokens=2, drafting="off")) == 1
    assert suggestions(generating(model)) == 0
    trained = TiDARForCausalLM.from_pretrained(stock)
    trained.drafter.mask_embeddings.weight.data += 1
    others = trained, TiDARForCausalLM.from_pretrained(stock, drafter="auto"), TiDARForCausalLM.from_backbone(stock)
    assert suggestions(*map(generating, others)) == 0


@pytest.mark.parametrize("shard_size", ["1GB", 50_000])
def test_a_damaged_checkpoint_is_no_stock_model(stock, tmp_path, shard_size):
    model, folder = convert(), tmp_path / "checkpoint"
    model.save_pretrained(folder, max_shard_size=shard_size)
    settings = json.loads((folder / "config.json").read_text())

    (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings.keys() - {"model_type"}}))
    torch.testing.assert_close(TiDARForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "llama"}))
    with pytest.raises(ValueError, match="damaged TiDAR checkpoint: it has TiDAR's settings"):
        TiDARForCausalLM.from_pretrained(folder)
    for path in folder.glob("*.py"):
        shutil.move(path, stock)
    for content in ("{}", (stock / "config.json").read_text()):
        (folder / "config.json").write_text(content)
        for load in (TiDARForCausalLM.from_pretrained, TiDARForCausalLM.from_backbone):
            with pytest.raises(ValueError, match="damaged TiDAR checkpoint: it has TiDAR's tensors"):
                load(folder)
    with pytest.raises(ValueError, match="damaged TiDAR checkpoint: it has TiDAR's code"):
        TiDARForCausalLM.from_pretrained(stock)


ON_THE_HUB = """
import os, threading, pytest
from hub_server import Hub
hub = Hub()
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = hub.url
from pathlib import Path
from modeling_tidar import TiDARForCausalLM as Model
from modeling_tidar.cli import main

def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

stock = hub.repos["me/stock"] = files_in("stock")
model = Model.from_pretrained("me/stock", weights="int4")
assert model.config.backbone_source == {"name": "me/stock", "revision": hub.commit_of("me/stock")}
model.save_pretrained("int4")
hub.repos["me/int4"] = files_in("int4")
assert main(["generate", "a", "--model", "me/int4", "--max-new-tokens", "1", "--drafting", "off"]) == 0

hub.repos["me/replaced"] = files_in("int4") | {"config.json": stock["config.json"]}
hub.repos["me/cut"] = stock | {"model.safetensors": stock["model.safetensors"][:-1]}
for name, message in (("me/replaced", "damaged TiDAR checkpoint"), ("me/cut", "model.safetensors is cut short")):
    with pytest.raises(ValueError, match=message):
        Model.from_pretrained(name)
"""


def test_all_that_holds_for_a_repository_too(stock, tmp_path):
    make_tokenizer().save_pretrained(stock)
    settings = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "PYTHONPATH": os.path.dirname(hub_server.__file__)}
    run_python("-c", ON_THE_HUB, folder=tmp_path, **settings)
