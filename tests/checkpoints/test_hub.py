"""Pushing to the Hub and loading from it, through the real client."""

import json
import threading

import pytest
import torch
from carried import as_standalone
from hub_server import Hub
from huggingface_hub import ModelCard
from processes import code_of, run_python
from tiny import make_tokenizer

from modeling_tidar import TiDARForCausalLM

PROMPT, OPTIONS = [[1, 2, 3]], {"max_new_tokens": 20, "drafting": "tree", "return_dict_in_generate": True}
SHOW = f"""
import json, torch
def show(model):
    output = model.generate(torch.tensor({PROMPT}), **{OPTIONS})
    print(json.dumps([output.sequences.tolist(), output.draft_stats.forwards]))
"""
PUSH = """
import importlib.util, os, pathlib, pytest
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from modeling_tidar import TiDARForCausalLM

model, tokenizer = AutoModel.from_pretrained("my-model"), AutoTokenizer.from_pretrained(os.path.abspath("my-model"))
tokenizer.push_to_hub("me/sharded")
model.push_to_hub("me/sharded", max_shard_size="100KB")
model.push_to_hub("me/branched", revision="next", tokenizer=tokenizer, tags="small")
pathlib.Path("notes").mkdir()
for name in ("README.md", "prompts.jsonl"):
    pathlib.Path("notes", name).write_text("private-name")
model.save_pretrained("notes", push_to_hub=True, repo_id="me/saved")
assert pathlib.Path("notes/README.md").read_text() == "private-name"
assert AutoModel.from_pretrained("notes").config.backbone_source["name"].endswith("private-name")
model.push_drafter("me/homeless")
if importlib.util.find_spec("peft"):
    adapted = AutoModel.from_pretrained(os.path.abspath("my-model"))
    adapted.add_adapter(importlib.import_module("peft").LoraConfig(target_modules=["q_proj"]))
    adapted.push_to_hub("me/adapter")
model.push_to_hub("me/described")
(packed := TiDARForCausalLM.from_backbone(model.backbone, weights="int4")).push_to_hub("me/packed")
pulled = AutoModel.from_pretrained("me/packed")
torch.testing.assert_close(pulled.to_backbone().state_dict(), packed.to_backbone().state_dict())
model.to_backbone().push_to_hub("me/stock")
model.config.text_config._name_or_path = "me/stock"
model.push_drafter("me/drafter")
with pytest.raises(FileExistsError, match="whole model"):
    model.push_drafter("me/described")
for drafter in ("me/drafter", "me/sharded"):
    show(TiDARForCausalLM.from_backbone("me/stock", drafter=drafter))
with pytest.raises((OSError, ValueError)):
    TiDARForCausalLM.from_backbone(model.backbone, drafter="me/drafter", cache_dir="empty", local_files_only=True)
for offline in (False, True):
    TiDARForCausalLM.from_backbone("me/stock", drafter="me/drafter", cache_dir="own", local_files_only=offline)
assert {path.name for path in pathlib.Path("own").glob("models--*")} == {"models--me--stock", "models--me--drafter"}

args = TrainingArguments("run", max_steps=1, learning_rate=0, use_cpu=True, push_to_hub=True, hub_model_id="me/trained")
model = AutoModel.from_pretrained(os.path.abspath("my-model"))
trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}])
trainer.train()
trainer.push_to_hub()
show(AutoModel.from_pretrained("me/trained"))
"""
LOAD_WITHOUT_THE_PACKAGE = """
import sys
sys.modules["modeling_tidar"] = None
from transformers import AutoModel, AutoModelForCausalLM
show(AutoModel.from_pretrained("me/sharded", trust_remote_code=True))
show(model := AutoModelForCausalLM.from_pretrained("me/trained", trust_remote_code=True))
model.push_to_hub("me/remote")
"""


@pytest.fixture(scope="module")
def pushed(guessers, tmp_path_factory):
    """Returns the model, the Hub's repositories, and what each model that was loaded from there wrote."""
    folder, trained = tmp_path_factory.mktemp("private-folder"), guessers()
    trained.backbone.save_pretrained(folder / "private-name")
    model = TiDARForCausalLM.from_backbone(folder / "private-name", freeze_backbone=True, block_size=4, drafter_rank=4)
    model.drafter.load_state_dict(trained.drafter.state_dict())
    model.save_pretrained(folder / "my-model")
    make_tokenizer().save_pretrained(folder / "my-model")
    with Hub() as hub:
        hub.repos["me/described"] = {"README.md": b"---\nlicense: mit\n---\nMy own words.\n"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "hf_test"}
        try:
            lines = [
                run_python("-c", SHOW + script, folder=folder, **settings)
                for script in (PUSH + code_of("docs/publishing.md"), LOAD_WITHOUT_THE_PACKAGE)
            ]
        finally:
            hub.shutdown()
    return model, hub.repos, [json.loads(line) for line in "".join(lines).splitlines() if line.startswith("[")]


def test_what_was_pushed_loads_by_id_and_drafts_as_before(pushed, tmp_path):
    model, _, outputs = pushed
    forwards = model.generate(torch.tensor(PROMPT), **OPTIONS).draft_stats.forwards
    assert forwards < 20
    text = model.backbone.generate(torch.tensor(PROMPT), max_new_tokens=20).tolist()
    alone = as_standalone(model, tmp_path).generate(torch.tensor(PROMPT), **OPTIONS).draft_stats.forwards
    assert outputs == [[text, forwards]] * 3 + [[text, alone]] * 2 and alone < 20


def test_weights_are_safetensors_and_a_drafter_goes_alone(pushed):
    _, repos, _ = pushed
    assert set(repos["me/drafter"]) == {"README.md", "config.json", "drafter.safetensors"}
    assert sum(name.endswith(".safetensors") for name in repos["me/sharded"]) > 1
    # Trainer adds its own arguments, as it does for any model.
    names = {name for files in repos.values() for name in files} - {"training_args.bin"}
    assert {name.rpartition(".")[2] for name in names} <= {"safetensors", "json", "py", "md", "jinja"}


def test_no_local_path_and_no_other_file_goes_up(pushed):
    _, repos, _ = pushed
    assert [(repo, name) for repo in repos for name, data in repos[repo].items() if b"private-" in data] == []
    assert set(repos["me/saved"]) == set(repos["me/remote"]) == set(repos["me/described"])
    assert "tokenizer.json" in repos["me/branched@next"] and not repos["me/branched"]


def test_the_guide_to_publishing_runs(pushed):
    assert "tokenizer.json" in pushed[1]["me/my-model"] and "drafter.safetensors" in pushed[1]["me/my-drafter"]


def test_cards_describe_the_model_and_keep_what_someone_wrote(pushed):
    cards = {repo: ModelCard(files["README.md"].decode()) for repo, files in pushed[1].items() if files}
    assert all("tidar" in card.data.tags for repo, card in cards.items() if repo != "me/stock")
    assert "from_pretrained('me/sharded', trust_remote_code=True)" in cards["me/sharded"].text
    assert cards["me/branched@next"].data.tags == ["tidar", "small"]
    assert "from_backbone('me/stock', drafter='me/drafter')" in cards["me/drafter"].text
    assert cards["me/drafter"].data.base_model == "me/stock"
    assert cards["me/described"].text.strip() == "My own words."
