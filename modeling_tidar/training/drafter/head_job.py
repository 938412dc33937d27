"""`tidar train-drafter` for the previous-token head alone: it records answers, and trains from the records."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from torch.optim import AdamW
from tqdm.auto import tqdm
from transformers import default_data_collator

from ..logs import say
from ..muon import fast_dtype
from ..recipe import Recipe
from ..resuming import ResumingTrainer, last_checkpoint
from ..run import training_arguments
from .head_loss import WINDOW, HeadLoss, Windows
from .needs import Needs
from .plan import Job, training_settings
from .records import Records, bytes_per_token
from .rows import DrafterRows
from .step_time import step_seconds

_PASSES = 2
# A batch has this many windows, or fewer if that would leave too few steps.
_BATCH, _LEAST_STEPS = 32, 40
# AdamW's, for a model of width 2,048. On SmolLM3-3B, Muon needed larger batches, and then guessed less well.
_LEARNING_RATE = 7e-4


class HeadJob:
    longest_answer = 256

    def __init__(self, rows: DrafterRows, job: Job, needs: Needs) -> None:
        self._rows, self._job, self._needs = rows, job, needs
        self._records = Records(job.folder / "run" / "records")
        self._loss = HeadLoss(rows.model, fast_dtype(rows.args.device))
        with contextlib.suppress(ValueError):  # The native runner does not take it.
            rows.model.optimize_for_generation(weights="int8")

    def _windows(self) -> Windows:
        return Windows(self._records, self._loss.head.reach)

    def _step_seconds(self, batch_size: int) -> float:
        windows = self._windows()
        batch = default_data_collator([windows[index * len(windows) // batch_size] for index in range(batch_size)])
        optimizer = AdamW(self._loss.parameters(), fused=True)
        return step_seconds(self._loss, batch, optimizer, min(10, self._job.seconds / 200))

    def write(self, end: float) -> dict[str, Any]:
        """Records answers until the passes over them would last until `end`, and returns the `training` section."""
        rows, records, token_seconds = self._rows, self._records, 0.0
        most = self._needs.records // bytes_per_token(self._job.config.hidden_size)

        def goes_on(tokens: int) -> bool:
            spare = end - time.monotonic() - tokens * token_seconds
            if (new := tokens - at_start) > 0:
                more = max(0, spare) / ((time.monotonic() - began) / new + token_seconds)
                bar.total = max(tokens, min(most, tokens + int(more)))
            bar.update(tokens - bar.n)
            return tokens < WINDOW or (spare > 0 and tokens < most)

        def answer(prompts: list[list[int]]) -> list[list[int]]:
            return records.write(rows.model, prompts, rows.data.max_new_tokens, goes_on)

        began, at_start = time.monotonic(), records.tokens
        with tqdm(desc="Recording answers", unit="token", initial=at_start, smoothing=0, mininterval=2) as bar:
            while True:
                if records.files and not token_seconds:
                    token_seconds = _PASSES * self._step_seconds(_BATCH) / (_BATCH * WINDOW)
                if not (goes_on(records.tokens) and rows.write(self._needs.rows, answer)):
                    break
        rows.check_not_empty()
        examples = _PASSES * len(self._windows())
        batch_size = max(1, min(_BATCH, examples // _LEAST_STEPS))
        steps, seconds = math.ceil(examples / batch_size), self._step_seconds(batch_size)
        say(f"Training on {records.tokens:,} tokens: {steps:,} steps, about {steps * seconds / 60:.1f} minutes.")
        rate = _LEARNING_RATE * (2048 / self._job.config.hidden_size) ** 0.5
        return training_settings(steps, batch_size, seconds) | {"optim": "adamw_torch_fused", "learning_rate": rate}

    def train(self, recipe: Recipe) -> None:
        args = training_arguments(recipe)
        trainer = ResumingTrainer(self._loss, args, train_dataset=self._windows())
        trainer.train(resume_from_checkpoint=last_checkpoint(Path(str(args.output_dir))))
