"""`tidar train-drafter` for masks: it writes answers, and trains through the model in one pass over them."""

import statistics
import time
from typing import Any

import datasets
from tqdm.auto import tqdm
from transformers import DataCollatorForSeq2Seq

from ..answers import answer
from ..logs import say
from ..muon import Muon
from ..recipe import Recipe
from ..run import fit, new_trainer, training_arguments
from .needs import Needs
from .plan import Job, training_settings
from .rows import DrafterRows
from .step_time import agreed, step_seconds

# Even a very short job takes some steps. A job with few rows ends early, since a drafter learns them by heart.
_LEAST_STEPS, _MOST_PASSES = 10, 4


class MaskJob:
    longest_answer = 160

    def __init__(self, rows: DrafterRows, job: Job, needs: Needs) -> None:
        self._rows, self._job, self._needs = rows, job, needs
        # oneDNN prepares its kernels for each new shape.
        self._collator = DataCollatorForSeq2Seq(rows.tokenizer, pad_to_multiple_of=8)

    def _answer(self, prompts: list[list[int]]) -> list[list[int]]:
        return answer(self._rows.model, prompts, self._rows.data.max_new_tokens, self._needs.rows)

    def _step_seconds(self, batch_size: int, patience: float) -> float:
        """Times a step on rows of the mean length."""
        rows = self._rows.rows()
        mean = statistics.fmean(len(row["labels"]) for row in rows)
        typical = sorted(rows, key=lambda row: abs(len(row["labels"]) - mean))
        batch = self._collator((typical * batch_size)[:batch_size])
        return step_seconds(self._rows.model, batch, Muon(self._rows.model, self._rows.args), patience)

    def _batch_size(self) -> int:
        """Returns the rows of a step on one device. A short job gains more from steps than from less noise in each."""
        rows_in_all = 2 * self._job.seconds / self._step_seconds(2, 0)
        return 2 if rows_in_all < 400 else 4 if rows_in_all < 10_000 and self._rows.args.device.type == "cpu" else 8

    def write(self, end: float) -> dict[str, Any]:
        """Writes rows until one pass over them would last until `end`, and returns the `training` section."""
        rows, args, patience = self._rows, self._rows.args, min(30, self._job.seconds / 100)
        with tqdm(desc="Writing rows", unit="row", initial=len(rows.answers), disable=args.process_index > 0) as bar:
            bar.update(0 if rows.answers else rows.write(8, self._answer))
            rows.check_not_empty()
            batch_size, count = self._batch_size(), 16
            seconds = self._step_seconds(batch_size, patience)
            row_seconds = seconds / (batch_size * args.world_size)
            while (spare := agreed(end - time.monotonic() - len(rows.answers) * row_seconds)) > 0:
                began = time.monotonic()
                if not (new := rows.write(count, self._answer)):
                    break
                missing = agreed(spare / ((time.monotonic() - began) / new + row_seconds) - new)
                count = max(8, min(int(missing / args.world_size), 4 * count, 4 * self._needs.rows))
                bar.total = len(rows.answers) + max(0, int(missing))
                bar.update(new)
        seconds = (seconds + self._step_seconds(batch_size, patience)) / 2
        if (steps := agreed(int((end - time.monotonic()) / seconds))) < _LEAST_STEPS:
            say(f"A step takes {seconds:.1f} s, so this job will run over. Give it more --minutes.")
        steps = max(_LEAST_STEPS, min(steps, _MOST_PASSES * len(rows.answers) // (batch_size * args.world_size)))
        size = f"{len(rows.answers):,} answers of {sum(map(len, rows.answers.values())):,} tokens in all"
        say(f"Training on {size}: {steps:,} steps, about {steps * seconds / 60:.1f} minutes.")
        return training_settings(steps, batch_size, seconds) | {
            "train_sampling_strategy": "group_by_length",
            "optim": "muon",  # After 110 steps on SmolLM2-135M, it gave 2.21 tokens a forward, and AdamW 2.13.
            "learning_rate": 2.5e-3 * min(1, 100 / steps) ** 0.2,
        }

    def train(self, recipe: Recipe) -> None:
        rows = self._rows
        trainer = new_trainer(recipe, training_arguments(recipe), rows.model, rows.tokenizer)
        trainer.train_dataset, trainer.data_collator = datasets.Dataset.from_list(rows.rows()), self._collator
        fit(trainer, rows.model)
