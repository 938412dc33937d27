"""The model cards that go to the Hub with a checkpoint or a drafter."""

import json
import os
import re
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from ..configuration_tidar import TiDARConfig

_INTRODUCTION = """\
A [TiDAR](https://arxiv.org/abs/2511.08923) {kind}: it drafts up to {guesses} tokens at a time by diffusion, and checks
them autoregressively in the same forward. {training}"""

_CHECKPOINT = """\
```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained({repo_id!r}, trust_remote_code=True)
```

After `import modeling_tidar`, it loads without `trust_remote_code`. `generate` drafts by default,
`optimize_for_generation()` prepares its fastest runner, and `to_backbone()` returns a stock model for other engines."""

_DRAFTER = """\
```python
from modeling_tidar import TiDARForCausalLM

model = TiDARForCausalLM.from_backbone({backbone!r}, drafter={repo_id!r})
```"""


def _hub_id(name: str) -> str | None:
    """Returns `name` if it can be a Hub id. A local path is nobody else's business."""
    return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not os.path.exists(name) else None


def hide_local_paths(path: Path) -> None:
    """Takes the folder of a backbone out of a config that is about to be uploaded."""
    settings = json.loads(path.read_bytes())
    source = settings.get("backbone_source") or {}
    if "revision" not in source and not _hub_id(source.get("name", "")):  # "gpt2" could be either, without its commit.
        settings["backbone_source"] = None
    if not _hub_id(settings["text_config"].get("_name_or_path", "")):
        settings["text_config"].pop("_name_or_path", None)
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _is_blank(card: ModelCard) -> bool:
    """Whether `card` is the form that Transformers pushes, with nothing filled in."""
    added = set(card.text.splitlines()) - set(ModelCard.from_template(ModelCardData()).text.splitlines())
    return all("automatically generated" in line for line in added if line.strip()) and len(added) < 3


def fill_card(path: Path, config: TiDARConfig, repo_id: str, drafter_alone: bool) -> None:
    """Describes the model in the card at `path`, unless someone has written in it."""
    card = ModelCard.load(path)
    if not _is_blank(card):
        return
    backbone = _hub_id(config.text_config.name_or_path or "")
    training = "Its backbone was frozen, so the text is the backbone's own." if config.freeze_backbone else ""
    kind = "drafter" if drafter_alone else "model"
    introduction = _INTRODUCTION.format(
        kind=kind, guesses=config.block_size - 1 + config.head_reach, training=training
    ).strip()
    usage = (_DRAFTER if drafter_alone else _CHECKPOINT).format(repo_id=repo_id, backbone=backbone or "BACKBONE")
    card.data["pipeline_tag"] = None if drafter_alone else "text-generation"
    card.data["base_model"] = card.data.get("base_model") or backbone
    card.text = f"\n# `{repo_id}`\n\n{introduction}\n\n{usage}\n"
    card.save(path)
