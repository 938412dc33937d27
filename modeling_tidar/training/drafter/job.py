"""`tidar train-drafter`: fits writing answers and training on them into a number of minutes."""

import contextlib
import dataclasses
import shutil
from typing import Any

import torch
from transformers import TrainingArguments, set_seed

from ...checkpoints.downloads import revision_and_subfolder
from ...checkpoints.drafter_files import find_drafter
from ...checkpoints.permissions import create_private_folder, make_private
from ...configuration_tidar import TiDARConfig
from ...data.digest import identity_of
from ...model.blocks import longest_row
from ...runners.native.weights.pages import ReleasingWeights
from ..logs import say
from ..models import model_and_tokenizer
from ..recipe import DataSettings, Recipe
from ..rows import TrainingRows
from .head_job import HeadJob
from .mask_job import MaskJob
from .needs import KINDS, LONGEST_ROW, Needs, needs_of
from .plan import DrafterPlan, Job, kind_of, model_settings
from .rows import DrafterRows, given_prompts
from .step_time import agreed


def _earlier(job: Job) -> TiDARConfig | None:
    """Returns the config of the drafter that a job goes on from."""
    if "drafter" not in job.chosen:
        return None
    location = revision_and_subfolder(job.chosen, "drafter_")
    return find_drafter(job.chosen["drafter"], job.config.to_dict(), **location).config


def _planned(job: Job, asked: dict[str, Any], args: TrainingArguments) -> tuple[DrafterPlan, Needs]:
    """Returns the plan of a job that is new or resumes, and tells the user what it takes."""
    plan = DrafterPlan.of(job.folder, asked)
    earlier = _earlier(job)
    kind = job.kind
    if plan or earlier:
        kind = kind_of(earlier.block_size if earlier else plan.model["block_size"])  # type: ignore[union-attr]
        if job.kind not in (None, kind):
            raise ValueError(f"--kind {job.kind} cannot go on from a drafter of the kind {kind}.")
    if args.world_size > 1 and kind == "head":
        raise ValueError("The head alone trains in one process. Start it without a launcher, or pass --kind masks.")
    needs = agreed(needs_of(job.config, "masks" if args.world_size > 1 else kind, args.device, job.folder))
    plan = plan or DrafterPlan(asked, model_settings(needs.kind, job.config.hidden_size, args.device, earlier))
    say(f"Training {KINDS[needs.kind]}: {max(0, job.seconds - plan.seconds) / 60:.1f} minutes, {needs}.")
    return plan, needs


def train_drafter(job: Job) -> tuple[list[list[int]], int] | None:
    """Trains and saves a drafter, or resumes. The first process gets held-out prompts, and the length of an answer."""
    folder, data = job.folder, DataSettings(job.prompts or "prompts that the model writes", answers="own")
    table = TrainingRows(data, takes_text_as_prompts=True) if job.prompts else None
    asked = job.asked | {"the prompts": job.prompts and identity_of(job.prompts)}
    output_and_device: dict[str, Any] = {
        "output_dir": str(folder / "run"),
        "use_cpu": not torch.accelerator.is_available(),
    }
    args = TrainingArguments(**output_and_device)
    plan, needs = _planned(job, asked | {"prompts whose hash is": table and table.digest()}, args)
    settings, kind = plan.model | job.chosen, HeadJob if needs.kind == "head" else MaskJob
    set_seed(args.seed)
    with ReleasingWeights() if kind is HeadJob else contextlib.nullcontext():
        model, tokenizer = model_and_tokenizer(settings)
    model.to(args.device)
    length = min(LONGEST_ROW, longest_row(model.config))
    data = dataclasses.replace(data, max_length=length, max_new_tokens=min(kind.longest_answer, length // 2))
    given = []
    if table:
        table.data = data
        given = given_prompts(table, model, tokenizer)
    if args.world_size > 1:
        torch.distributed.barrier()  # Each process has looked at the folder before the first one writes there.
    if args.should_save:
        create_private_folder(folder / "run")  # It is going to hold the user's prompts.
        make_private(folder / "run")
        plan.save(job)
    rows = DrafterRows(model, tokenizer, given, data, args, folder / "run" / "answers.jsonl", lambda: plan.save(job))
    work = kind(rows, job, needs)
    if plan.training is None:
        plan.training = work.write(plan.end(job))
        if args.should_save:
            plan.save(job)
    held_out = rows.unseen_prompts(), data.max_new_tokens
    work.train(Recipe(settings, data, plan.training | output_and_device))
    if not args.should_save:
        return None
    model.save_drafter(folder, int8=job.int8)
    for needless in [*(folder / "run").glob("checkpoint-*"), *(folder / "run").glob("records")]:
        shutil.rmtree(needless)
    return held_out
