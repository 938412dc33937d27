"""`drafter="auto"` fetches its small model where that should pay, says so, and goes on without it where it must."""

import os

import hub_server
import pytest
import torch
from processes import run_python
from tiny import stock_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.loading import default_small_model

ON_THE_HUB = """
import contextlib, io, os, socket, threading, warnings
from hub_server import Hub
hub = Hub()
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = hub.url
from pathlib import Path
import huggingface_hub, peft, pytest, torch
from fixed_costs import use_fixed_costs
from writers import prompt_for, save_writer, tokenizer_for, writer
from modeling_tidar import TiDARForCausalLM as Model
from modeling_tidar.cli import main
from modeling_tidar.loading import default_small_model as small

use_fixed_costs(pytest.MonkeyPatch())
save_writer("bpe", "model")
hub.repos[small.NAME] = {}
files = save_writer("pieces", Path("small")).iterdir()
hub.repos[f"{small.NAME}@pinned"] = {path.name: path.read_bytes() for path in files}
small.REVISION = hub.commit_of(f"{small.NAME}@pinned")
said = []
small.logger.addFilter(lambda record: said.append(record.getMessage()))

def load(method, name, **options):
    "Returns the model, the titles of its draft models, all that was said, and the requests to the Hub."
    hub.reads.clear()
    said.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = method(name, **options)
    titles = [draft_model.title for draft_model in model.runtime.draft_models]
    return model, titles, " ".join([*said, *(str(warning.message) for warning in caught)]), list(hub.reads)

def auto(name="model", **options):
    return load(Model.from_backbone, name, drafter="auto", **options)

def drafted(model):
    output = model.generate(prompt_for("bpe"), max_new_tokens=60, draft_lookup=False, return_dict_in_generate=True)
    return output.draft_stats.sources[0].count("draft")

COPY, SMALL = ["a 4-bit copy of the model"], [small.NAME]
assert auto()[1:] == (COPY, "", [])  # This model is too small.
small.LEAST_ACTIVE_PARAMETERS = 1000

model, titles, words, reads = auto(local_files_only=True)
assert (titles, reads) == (COPY, []) and "not in the cache" in words
model.save_pretrained("saved")
tokenizer_for("bpe").save_pretrained("saved")
_, titles, words, reads = load(Model.from_pretrained, "saved")
assert (titles, reads) == (COPY, []) and "not in the cache" in words
huggingface_hub.constants.HF_HUB_OFFLINE = True
assert auto()[1::2] == (COPY, [])
huggingface_hub.constants.HF_HUB_OFFLINE = False
_, titles, words, reads = auto(writer("bpe"))
assert (titles, reads) == (COPY, []) and "tokenizer=" in words

hub.refused[small.NAME] = 503
_, titles, words, reads = auto()
assert titles == COPY and "cannot be downloaded" in words and len(reads) == 1
hub.refused.clear()
with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
    patch.setattr(small, "hf_hub_url", lambda *_, **__: f"http://127.0.0.1:{silent.getsockname()[1]}/")
    assert auto()[1] == COPY

_, titles, words, _ = auto(cache_dir="elsewhere")
assert titles == SMALL and f"Downloading {small.NAME} ({small.MEGABYTES} MB)" in words
assert auto(local_files_only=True)[1] == COPY and auto(local_files_only=True, cache_dir="elsewhere")[1] == SMALL

with contextlib.redirect_stderr(io.StringIO()) as printed:
    assert main(["generate", "The", "--raw", "--model", "model", "--max-new-tokens", "5"]) == 0
assert f"guesses come from {small.NAME}" in printed.getvalue() and "Downloading" in said[0]

hub.repos["some/model"] = {path.name: path.read_bytes() for path in Path("model").iterdir()}
from_the_hub = type(writer("bpe")).from_pretrained("some/model")
assert auto(from_the_hub)[1] == SMALL  # This caches its tokenizer.

peft.get_peft_model(Model.from_backbone("model").backbone, peft.LoraConfig(r=2)).save_pretrained("adapter")
for model, *rest in (
    auto(),
    auto(weights="int4"),
    auto("adapter", weights="int8"),
    auto(writer("bpe"), tokenizer=tokenizer_for("bpe")),
    auto(type(writer("bpe")).from_pretrained("model")),
    auto(from_the_hub),
    load(Model.from_pretrained, "saved"),
):
    assert rest == [SMALL, "", []] and drafted(model) > 20, rest
"""


def test_it_is_downloaded_once_and_only_when_it_may_be(tmp_path):
    tests = os.path.dirname(hub_server.__file__)
    path = os.pathsep.join([tests, os.path.join(tests, "draft_models")])
    run_python("-c", ON_THE_HUB, folder=tmp_path, PYTHONPATH=path, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1")


def test_only_the_weights_that_a_token_meets_count():
    layer = 64 * (64 + 32 + 32 + 64) + 2 * 64
    dense = default_small_model.active_parameters(stock_model(tie_word_embeddings=True))
    assert dense == 2 * (layer + 3 * 64 * 96) + 64 + 24 * 64
    mixture = default_small_model.active_parameters(stock_model("mixtral", num_experts_per_tok=2))
    assert mixture == 2 * (layer + 4 * 64 + 2 * 3 * 64 * 96) + 64 + 24 * 64


@pytest.mark.download
def test_the_real_one_guesses_for_a_model_with_other_tokens(monkeypatch):
    for name, pays in (("HuggingFaceTB/SmolLM3-3B", True), ("ibm-granite/granite-3.1-1b-a400m-instruct", False)):
        with torch.device("meta"):
            assert (
                default_small_model.should_pay(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)))
                == pays
            )
    monkeypatch.setattr(default_small_model, "LEAST_ACTIVE_PARAMETERS", 0)
    model = TiDARForCausalLM.from_backbone("distilgpt2", drafter="auto")
    inputs = AutoTokenizer.from_pretrained("distilgpt2")("The café on the corner was", return_tensors="pt")
    options = {"max_new_tokens": 60, "repetition_penalty": 1.3, "return_dict_in_generate": True}
    output = model.generate(**inputs, **options, draft_lookup=False)
    assert torch.equal(output.sequences, model.backbone.generate(**inputs, **options).sequences)
    assert output.draft_stats.sources[0].count("draft") > 12
    folder = default_small_model.fetch(local_files_only=True)
    files = ("model.safetensors", "tokenizer.json")
    assert (
        round(sum(os.path.getsize(os.path.join(folder, name)) for name in files) / 1e6) == default_small_model.MEGABYTES
    )
