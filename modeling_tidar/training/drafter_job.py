"""`tidar train-drafter`: fits writing rows and training on them into a number of minutes."""

import dataclasses
import shutil
import statistics
import time
from typing import Any

import datasets
import torch
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase, TrainingArguments, set_seed

from ..checkpoints.conversion import settings_of
from ..checkpoints.downloads import place_in
from ..checkpoints.drafter_files import find_drafter
from ..configuration_tidar import TiDARConfig
from ..data.digest import identity_of
from ..objective.blocks import longest_row
from .answers import batch_size_on
from .drafter_plan import DrafterPlan, Job, batch_size_for, model_settings, training_settings
from .drafter_rows import DrafterRows, given_prompts
from .logs import say
from .models import build_model, load_tokenizer
from .muon import Muon
from .recipe import DataSettings, Recipe
from .rows import TrainingRows
from .run import fit, new_trainer, training_arguments

# In tokens. They keep a row quick to write and to train on.
_LONGEST_ROW, _LONGEST_ANSWER = 768, 160
# Even a very short job takes some steps. A job with few rows ends early, since a drafter learns them by heart.
_LEAST_STEPS, _MOST_PASSES = 10, 4
# Rows of other lengths, logs and checkpoints add to the time of a step.
_OVERHEAD = 1.08


def _agreed(value: Any) -> Any:
    """Returns the first process's value, so that no clock sends the processes different ways."""
    return broadcast_object_list([value])[0]


def _earlier(chosen: dict[str, Any]) -> TiDARConfig | None:
    """Returns the config of the drafter that a job goes on from."""
    if "drafter" not in chosen:
        return None
    place = place_in(chosen, "drafter_")
    return find_drafter(chosen["drafter"], lambda: settings_of(chosen["backbone"], chosen), **place)[1]


def _collator(tokenizer: PreTrainedTokenizerBase) -> DataCollatorForSeq2Seq:
    return DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)  # oneDNN prepares its kernels for each new shape.


def _time_steps(written: DrafterRows, batch_size: int, patience: float) -> float:
    """Returns the seconds of a training step on rows of the mean length. It leaves the weights as they were."""
    model, args, rows = written.model, written.args, written.rows()
    mean = statistics.fmean(len(row["labels"]) for row in rows)
    typical = sorted(rows, key=lambda row: abs(len(row["labels"]) - mean))
    batch = _collator(written.tokenizer)((typical * batch_size)[:batch_size]).to(args.device)
    optimizer, times = Muon(model, args), list[float]()
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    model.train()
    while len(times) < 2 or (sum(times) < patience and len(times) < 30):
        start = time.monotonic()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.drafter.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for an accelerator.
        times.append(time.monotonic() - start)
    model.eval()
    return _agreed(statistics.fmean(times[1:]))


def _write_rows(rows: DrafterRows, plan: DrafterPlan, job: Job) -> None:
    """Writes rows until one pass over them would take the rest of the time. A drafter soon learns a row by heart."""
    args, end = rows.args, job.start + job.seconds - plan.seconds
    if not rows.answers and not rows.write(8):
        raise ValueError(f"The model wrote no prompt that fits its {rows.data.max_length} positions. Give --prompts.")
    batch_size = batch_size_for(2 * job.seconds / _time_steps(rows, 2, 0), args.device)
    step_seconds = _time_steps(rows, batch_size, min(30, job.seconds / 100))
    row_seconds, count = _OVERHEAD * step_seconds / (batch_size * args.world_size), 16
    with tqdm(desc="Writing rows", unit="row", initial=len(rows.answers), disable=args.process_index > 0) as bar:
        while (spare := _agreed(end - time.monotonic() - len(rows.answers) * row_seconds)) > 0:
            began = time.monotonic()
            if not (new := rows.write(count)):
                break
            missing = _agreed(spare / ((time.monotonic() - began) / new + row_seconds) - new)
            count = max(8, min(int(missing / args.world_size), 4 * count, 4 * batch_size_on(args.device)))
            bar.total = len(rows.answers) + max(0, int(missing))
            bar.update(new)
            if args.should_save:
                dataclasses.replace(plan, seconds=plan.seconds + time.monotonic() - job.start).save(job.folder)
    step_seconds = _OVERHEAD * (step_seconds + _time_steps(rows, batch_size, min(30, job.seconds / 100))) / 2
    steps = _agreed(int((end - time.monotonic()) / step_seconds))
    if steps < _LEAST_STEPS:
        say(f"A step takes {step_seconds:.1f} s, so this job will run over. Give it more --minutes.")
    steps = max(_LEAST_STEPS, min(steps, _MOST_PASSES * len(rows.answers) // (batch_size * args.world_size)))
    plan.training = training_settings(steps, batch_size, step_seconds)
    plan.seconds += time.monotonic() - job.start
    size = f"{len(rows.answers):,} answers of {sum(map(len, rows.answers.values())):,} tokens in all"
    say(f"Training on {size}: {steps:,} steps, about {steps * step_seconds / 60:.1f} minutes.")


def train_drafter(job: Job) -> tuple[list[list[int]], int] | None:
    """Trains and saves a drafter, or resumes. The first process gets held-out prompts, and the length of an answer."""
    folder, data = job.folder, DataSettings(job.prompts or "prompts that the model writes", answers="own")
    table = TrainingRows(data, takes_text_as_prompts=True) if job.prompts else None
    asked = job.asked | {"the prompts": job.prompts and identity_of(job.prompts)}
    asked |= {"prompts whose hash is": table and table.digest()}
    plan = DrafterPlan.of(folder, asked)
    place: dict[str, Any] = {"output_dir": str(folder / "run"), "use_cpu": not torch.accelerator.is_available()}
    args = TrainingArguments(**place)
    plan = plan or DrafterPlan(asked, model_settings(args.device, _earlier(job.chosen)))
    settings = plan.model | job.chosen
    set_seed(args.seed)
    tokenizer = load_tokenizer(settings)
    model = build_model(settings, tokenizer).to(args.device)
    length = min(_LONGEST_ROW, longest_row(model.config))
    data = dataclasses.replace(data, max_length=length, max_new_tokens=min(_LONGEST_ANSWER, length // 2))
    given = []
    if table:
        table.data = data
        given = given_prompts(table, model, tokenizer)
    if args.world_size > 1:
        torch.distributed.barrier()  # Each process has looked at the folder before the first one writes there.
    if args.should_save:
        plan.save(folder)
    rows = DrafterRows(model, tokenizer, given, data, args, folder / "run" / "answers.jsonl")
    if plan.training is None:
        _write_rows(rows, plan, job)
        if args.should_save:
            plan.save(folder)
    held_out = rows.unseen_prompts(), data.max_new_tokens

    recipe = Recipe(settings, data, (plan.training or {}) | place)
    trainer = new_trainer(recipe, training_arguments(recipe), model, tokenizer)
    trainer.train_dataset, trainer.data_collator = datasets.Dataset.from_list(rows.rows()), _collator(tokenizer)
    fit(trainer, model)
    if not args.should_save:
        return None
    model.save_drafter(folder, int8=job.int8)
    for checkpoint in (folder / "run").glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    return held_out
