"""Uploads a checkpoint or a drafter to the Hub, with a model card and without local paths."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi, ModelCard, ModelCardData
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .downloads import WHOLE_MODEL, find_file

DRAFTER_WEIGHTS = "drafter.safetensors"

_INTRODUCTION = """\
A [TiDAR](https://arxiv.org/abs/2511.08923) {kind}: it drafts up to {guesses} tokens at a time {method}, and checks
them autoregressively in the same forward. {training}"""

_MODEL_USE = """\
```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained({repo_id!r}, trust_remote_code=True)
```

`generate` drafts by default, and `to_backbone()` returns a stock model for other engines. Where the package
`modeling-tidar` is installed, the same call gives a much faster model. After `import modeling_tidar` it needs no
`trust_remote_code`."""

_DRAFTER_USE = """\
```python
from modeling_tidar import TiDARForCausalLM

model = TiDARForCausalLM.from_backbone({backbone!r}, drafter={repo_id!r})
```"""


def _is_hub_id(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not os.path.exists(name))


def hide_local_paths(path: Path) -> dict[str, dict[str, str]]:
    """Takes local paths out of a model's or an adapter's config. Returns the settings that loading needs of those."""
    settings = json.loads(path.read_bytes())
    backbone = settings.get("text_config", {})
    name = backbone.get("_name_or_path", "")
    source = settings.get("backbone_source") or {"name": name}
    is_local = "revision" not in source and not _is_hub_id(source["name"])  # "gpt2" may be a folder too.
    if is_local and "backbone_source" in settings:
        settings["backbone_source"] = None
    if not _is_hub_id(name) or (is_local and source["name"].endswith(name)):
        backbone.pop("_name_or_path", None)
    if "base_model_name_or_path" in settings and not _is_hub_id(settings["base_model_name_or_path"]):
        settings["base_model_name_or_path"] = None
    hidden = {}
    if is_local and source["name"] and settings.get("freeze_backbone"):
        hidden["backbone_source"] = source
    if os.path.isabs((settings.get("draft_model") or {}).get("name", "")):
        hidden["draft_model"] = settings["draft_model"]
        settings["draft_model"] = None
    path.unlink()  # It may be a link.
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return hidden


def _is_blank(card: ModelCard) -> bool:
    """Whether `card` is empty, or is the form that Transformers pushes, with nothing filled in."""
    added = set(card.text.splitlines()) - set(ModelCard.from_template(ModelCardData()).text.splitlines())
    return all("automatically generated" in line for line in added if line.strip()) and len(added) < 3


def _describe(card: ModelCard, config: dict[str, Any], repo_id: str, is_drafter: bool) -> None:
    backbone = config["text_config"].get("_name_or_path")
    introduction = _INTRODUCTION.format(
        kind="drafter" if is_drafter else "model",
        method="by diffusion" if config["block_size"] > 1 else "with a small autoregressive head",
        guesses=config["block_size"] - 1 + config["head_reach"],
        training="Its backbone was frozen, so the text is the backbone's." if config["freeze_backbone"] else "",
    )
    usage = (_DRAFTER_USE if is_drafter else _MODEL_USE).format(repo_id=repo_id, backbone=backbone or "BACKBONE")
    card.data["pipeline_tag"] = None if is_drafter else "text-generation"
    card.data["base_model"] = card.data.get("base_model") or backbone
    card.text = f"\n# `{repo_id}`\n\n{introduction.strip()}\n\n{usage}\n"


def _write_card(folder: Path, repo_id: str, tags: Iterable[str], is_drafter: bool, **hub_options: Any) -> None:
    """Puts the repository's card into `folder`, with the `tags` added, and a description if it was blank."""
    with tempfile.TemporaryDirectory() as cache:  # In an outage, the usual cache would give an older card.
        found = find_file(repo_id, "README.md", cache_dir=cache, **hub_options)
        card = ModelCard.load(Path(found)) if found else ModelCard("---\nlibrary_name: transformers\n---\n")
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), *tags]))
    if _is_blank(card) and (folder / "config.json").exists():
        _describe(card, json.loads((folder / "config.json").read_bytes()), repo_id, is_drafter)
    card.save(folder / "README.md")


def upload(
    folder: Path,
    repo_id: str,
    tags: Iterable[str],
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    **commit: Any,
) -> CommitInfo:
    """Uploads a temporary `folder`, which it changes. `commit` goes to `HfApi.upload_folder`.

    The repository's card gets the `tags`. It also gets a description, unless someone has written in it.
    """
    api = HfApi(token=token)
    is_drafter = (folder / DRAFTER_WEIGHTS).exists()
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if is_drafter and any(api.file_exists(repo_id, name) for name in WHOLE_MODEL):
        raise FileExistsError(f"{repo_id} holds a whole model, whose config.json the drafter's would replace.")
    if revision and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    for path in filter(Path.exists, (folder / "config.json", folder / "adapter_config.json")):
        hide_local_paths(path)
    _write_card(folder, repo_id, tags, is_drafter, revision=revision, token=token)
    commit["commit_message"] = commit.get("commit_message") or f"Upload {'drafter' if is_drafter else 'model'}"
    return api.upload_folder(repo_id=repo_id, folder_path=folder, revision=revision, ignore_patterns=["_*"], **commit)


def upload_files(paths: Iterable[Path], repo_id: str, tags: Iterable[str], **options: Any) -> CommitInfo:
    """Uploads some files of a folder, and leaves them as they are. `options` are those of `upload`."""
    with tempfile.TemporaryDirectory() as links:
        for path in paths:
            Path(links, path.name).symlink_to(path.resolve())
        return upload(Path(links), repo_id, tags, **options)


def push_checkpoint(
    model: PreTrainedModel,
    repo_id: str,
    tokenizer: PreTrainedTokenizerBase | None,
    max_shard_size: int | str,
    tags: list[str] | str | None,
    **options: Any,
) -> CommitInfo:
    """Does `push_to_hub`. `options` are those of `upload`."""
    if isinstance(tags, str):
        tags = [tags]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        return upload(Path(folder), repo_id, [*(model.model_tags or ()), *(tags or ())], **options)


def push_drafter(model: Any, repo_id: str, int8: bool, **options: Any) -> CommitInfo:
    """Uploads what the model's `save_drafter` writes. `options` are those of `upload`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_drafter(folder, int8=int8)
        return upload(Path(folder), repo_id, ["tidar"], **options)
