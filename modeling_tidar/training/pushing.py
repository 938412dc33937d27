"""Uploads a run's model to the Hub.

Trainer's push sends the run's whole folder, with the prompts, the logs and the paths of this machine. This one
gathers the model, the tokenizer and the card in an empty folder, and sends only that.
"""

import shutil
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.carried_code import write_code
from ..checkpoints.publishing import upload
from ..checkpoints.tower_files import FILES_FOR_IMAGES

_MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json")


class PushToHub(TrainerCallback):
    """Creates the repository at once, and uploads the model of each checkpoint unless `hub_strategy` is "end"."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments) -> None:
        self.tokenizer = tokenizer
        self.args = args
        self.api = HfApi(token=args.hub_token)
        name = args.hub_model_id or Path(str(args.output_dir)).absolute().name
        self.repo_id = self.api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
        self.pending: Future[None] | None = None

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        checkpoint = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        is_due = args.hub_always_push or self.pending is None or self.pending.done()
        # A checkpoint that FSDP has saved in shards has no config, and holds no model that could be loaded.
        if args.hub_strategy != "end" and is_due and (checkpoint / "config.json").exists():
            self.pending = self.push(checkpoint, f"Training in progress, step {state.global_step}")

    def push(self, folder: Path, message: str) -> Future[None]:
        """Copies the model in `folder`, and uploads the copy in the background, after any earlier one."""
        staging = TemporaryDirectory()
        for pattern in (*_MODEL_FILES, *FILES_FOR_IMAGES):
            for path in folder.glob(pattern):
                shutil.copy(path, staging.name)
        self.tokenizer.save_pretrained(staging.name)
        write_code(Path(staging.name))
        return self.api.run_as_future(self._upload, staging, message)

    def _upload(self, staging: TemporaryDirectory[str], message: str) -> None:
        token = self.args.hub_token
        revision = self.args.hub_revision
        with staging as folder:
            upload(Path(folder), self.repo_id, ["tidar"], token=token, revision=revision, commit_message=message)
