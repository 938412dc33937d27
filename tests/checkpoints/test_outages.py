"""A file that the Hub refuses, or fails to serve, is not taken for a missing one."""

import json
import os

import hub_server
from processes import run_python
from tiny import make_tokenizer, stock_model

from modeling_tidar import TiDARForCausalLM

# Each call, and the files that it needs. A name without a slash is a whole repository.
CALLS = {
    'Model.from_pretrained("me/drafter")': [
        "drafter",
        "drafter/drafter.safetensors",
        "stock",
        "stock/model.safetensors",
    ],
    'Model.from_pretrained("me/whole")': ["whole", "whole/model.safetensors", "whole/generation_config.json"],
    'Model.from_backbone("me/stock")': ["stock/config.json", "stock/generation_config.json"],
    'Model.from_backbone("me/stock", force_download=True)': ["stock"],
    'Model.from_backbone("me/stock", drafter="me/whole")': ["whole/model.safetensors"],
    'Model.from_backbone("me/stock", drafter="me/drafter")': ["drafter/drafter.safetensors"],
    'main(["--traceback", "generate", "a", "--model", "me/stock"])': ["stock", "stock/chat_template.jinja"],
    'Model.from_pretrained("whole").push_to_hub("me/whole")': ["whole/README.md"],
    'Model.from_pretrained("whole").push_drafter("me/drafter")': ["drafter/README.md"],
}
SCRIPT = """
import itertools, json, os, shutil, sys, threading, time, pytest
from hub_server import Hub
hub = Hub()
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"], time.sleep = hub.url, lambda seconds: None  # The client waits before it tries again.
from pathlib import Path
from huggingface_hub import snapshot_download
from modeling_tidar import TiDARForCausalLM as Model
from modeling_tidar.cli import main

for name in ("stock", "whole", "drafter"):
    hub.repos[f"me/{name}"] = {path.name: path.read_bytes() for path in Path(name).iterdir()} | {"README.md": b"Mine."}
os.mkdir("me")
statuses = itertools.cycle([503, 429, 403, 500, 429])
for call, places in json.loads(sys.argv[1]).items():
    for place, status in zip(places, statuses):
        shutil.rmtree("hf", ignore_errors=True)
        hub.refused = {f"me/{place}": status}
        print(call, place, file=sys.stderr)
        with pytest.raises(PermissionError if status == 403 else ConnectionError, match=f"me/.*{status}"):
            eval(call)
assert all(files["README.md"] == b"Mine." for files in hub.repos.values())

# A mirror's 404 lacks the headers by which the client tells a missing file from an outage.
shutil.rmtree("hf", ignore_errors=True)
hub.refused = {"me/stock/adapter_config.json": 404}
Model.from_backbone("me/stock", weights="int4")

hub.refused = {}
for repo in hub.repos:
    snapshot_download(repo)
hub.refused = dict.fromkeys(hub.repos, 503)
for name in ("me/whole", "me/drafter"):
    assert Model.from_pretrained(name).config.drafter_rank == 3
    assert Model.from_backbone("me/stock", drafter=name).config.drafter_rank == 3

hub.shutdown(), hub.server_close()
assert Model.from_pretrained("me/drafter").config.drafter_rank == 3
with pytest.raises(ConnectionError, match="Cannot reach the Hub for 'me/other'"):
    Model.from_backbone("me/stock", drafter="me/other")
"""


def test_each_refusal_is_named_and_a_full_cache_needs_no_hub(tmp_path):
    stock_model().save_pretrained(tmp_path / "stock")
    make_tokenizer().save_pretrained(tmp_path / "stock")
    model = TiDARForCausalLM.from_backbone(tmp_path / "stock", freeze_backbone=True, drafter_rank=3)
    model.config.backbone_source = {"name": "me/stock"}
    model.save_pretrained(tmp_path / "whole")
    model.save_drafter(tmp_path / "drafter")
    settings = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "hf_test"}
    path = os.pathsep.join([os.path.dirname(hub_server.__file__), *filter(None, [os.environ.get("PYTHONPATH")])])
    run_python("-c", SCRIPT, json.dumps(CALLS), folder=tmp_path, PYTHONPATH=path, **settings)
