"""A `LoadPlan` says what a call means before any weights are read, and asks the Hub about each name once."""

import dataclasses
import os

import hub_server
import pytest
from processes import run_python
from tiny import make_tokenizer, stock_model
from transformers import AutoConfig

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.checkpoints.drafter_files import bundled_for
from modeling_tidar.loading.plan import plan_conversion, plan_pretrained

SMOLLM2 = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9}


def test_configs_are_enough_for_a_plan(tmp_path):
    backbone, small = tmp_path / "backbone", tmp_path / "small"
    config = AutoConfig.for_model("llama", **SMOLLM2)
    config.save_pretrained(backbone)
    stock_model().config.save_pretrained(small)

    plan = plan_conversion(backbone, drafter="auto", weights="int4", token="hf_secret")
    assert plan.is_quantized and plan.backbone.origin == {"name": str(backbone)}
    assert plan.guessers.drafter.repository == str(bundled_for(config.to_dict())) and not plan.guessers.draft_model
    assert plan.guessers.fallback.draft_model == {"name": "auto"} and plan.guessers.wants_small_model
    assert "hf_secret" not in repr(plan)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.weights = "int8"

    guessers = plan_pretrained(backbone, (), {"drafter": small}).guessers
    assert (guessers.drafter, guessers.draft_model, guessers.fallback) == (None, {"name": str(small)}, None)


def test_a_plan_finds_the_tokenizer_of_a_loaded_model(tmp_path):
    stock = stock_model()
    with pytest.raises(FileNotFoundError, match="does not say where its tokenizer is"):
        plan_conversion(stock).backbone.load_tokenizer()
    stock.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    plan = plan_conversion(type(stock).from_pretrained(tmp_path))
    assert plan.backbone.load_tokenizer().get_vocab() == make_tokenizer().get_vocab()


ON_THE_HUB = """
import os, shutil, threading
from hub_server import Hub
hub = Hub()
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = hub.url
from pathlib import Path
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from modeling_tidar import TiDARForCausalLM as Model
from modeling_tidar.cli import main
from modeling_tidar.loading.plan import plan_conversion, plan_pretrained

for name in ("stock", "whole", "drafter"):
    hub.repos[f"me/{name}"] = {path.name: path.read_bytes() for path in Path(name).iterdir()}

def reads_of(call):
    shutil.rmtree("hf", ignore_errors=True)
    hub.reads.clear()
    call()
    return list(hub.reads)

def listings_of(call):
    return sum(path.startswith("/api/models") for _, path in reads_of(call))

for plan in (
    lambda: plan_pretrained("me/whole", (), {}),
    lambda: plan_pretrained("me/drafter", (), {"weights": "int4"}),
    lambda: plan_conversion("me/stock", drafter="me/drafter"),
    lambda: plan_conversion("me/stock", drafter="me/stock"),
):
    downloads = [path for method, path in reads_of(plan) if method == "GET" and "/resolve/" in path]
    assert downloads and all(path.endswith("config.json") for path in downloads), downloads

by_transformers = listings_of(lambda: AutoModelForCausalLM.from_pretrained("me/stock"))
by_transformers += listings_of(lambda: PreTrainedConfig.get_config_dict("me/stock"))
# Ours tells whether the repository is in GGUF.
assert listings_of(lambda: Model.from_backbone("me/stock")) <= by_transformers + 1
assert listings_of(lambda: Model.from_pretrained("me/stock", drafter="auto")) <= by_transformers + 1
by_transformers += listings_of(lambda: AutoTokenizer.from_pretrained("me/stock"))
by_transformers += listings_of(lambda: PreTrainedConfig.get_config_dict("me/stock"))
command = ["--traceback", "generate", "a", "--model", "me/stock", "--drafting", "off", "--max-new-tokens", "1"]
assert listings_of(lambda: main(command)) <= by_transformers + 1

hub.is_mirror = True
for name, options in (("stock", {"weights": "int4", "drafter": "auto"}), ("drafter", {}), ("whole", {})):
    assert reads_of(lambda: Model.from_pretrained(f"me/{name}", **options))
"""


def test_a_plan_downloads_no_weights_and_resolves_a_name_once(tmp_path):
    stock_model().save_pretrained(tmp_path / "stock")
    make_tokenizer().save_pretrained(tmp_path / "stock")
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True)
    model.config.backbone_source = {"name": "me/stock"}
    model.save_pretrained(tmp_path / "whole")
    model.save_drafter(tmp_path / "drafter")
    path = os.path.dirname(hub_server.__file__)
    run_python("-c", ON_THE_HUB, folder=tmp_path, PYTHONPATH=path, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1")
