"""Runs a recipe with the stock `Trainer`."""

import copy
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import datasets
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

from ..backbone import position_limit
from ..modeling_tidar import TiDARForCausalLM
from .answers import write_answers
from .logs import BothLosses
from .models import build_model, load_tokenizer
from .recipe import Recipe
from .rows import TrainingRows, answered

_RECORD = "recipe.json"
_FINISHED = "train_results.json"


def last_checkpoint(folder: Path) -> str | None:
    """Returns the newest checkpoint that was saved to its end. Trainer writes its state file last."""
    steps = []
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            steps.append((json.loads(state.read_bytes())["global_step"], str(state.parent)))
        except ValueError:
            continue
    return max(steps)[1] if steps else None


def _record(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that a run cannot change when it resumes."""
    data = {key: value for key, value in dataclasses.asdict(recipe.data).items() if key != "answer_batch_size"}
    data["source"] = Path(data["source"]).name
    sections = {"model": recipe.model, "data": data}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _check_folder(folder: Path, recipe: Recipe) -> None:
    """Refuses a folder that holds a finished run, another run, or someone else's files."""
    advice = "Choose another folder with training.output_dir=FOLDER."
    if (folder / _FINISHED).exists():
        raise FileExistsError(f"{folder} holds a finished run. {advice}")
    if not (folder / _RECORD).exists():
        if folder.exists() and any(folder.iterdir()):
            raise FileExistsError(f"{folder} holds files that are not from `tidar train`. {advice}")
        return
    before, now = json.loads((folder / _RECORD).read_bytes()), _record(recipe)
    # Answers are kept by prompt, so until a checkpoint exists only what they depend on is fixed.
    fixed = {"model.backbone", "model.tokenizer", "data.max_new_tokens"} if any(folder.glob("answers*")) else set()
    for key in sorted(before.keys() | now.keys() if last_checkpoint(folder) else fixed):
        if before.get(key) != now.get(key):
            raise ValueError(f"{folder} holds a run with {key}={before.get(key)!r}, not {now.get(key)!r}. {advice}")


def _report(rows: TrainingRows) -> None:
    for reason, count in (+rows.left_out).items():
        print(f"Rows left out as {reason}: {count}", file=sys.stderr)
    rows.left_out.clear()


def _tokenize(rows: TrainingRows, recipe: Recipe, model: TiDARForCausalLM, tokenizer: Any) -> Any:
    data = recipe.data
    limit = position_limit(model.config.text_config) // (2 if model.config.training_mask == "full_context" else 1)
    if data.max_length > limit:
        raise ValueError(f"data.max_length={data.max_length} is longer than the model's {limit} positions.")
    if rows.needs_answers and "backbone" not in recipe.model:
        raise ValueError(f"{data.source} holds prompts alone, and there is no model.backbone to answer them.")
    if rows.needs_answers and data.max_new_tokens >= data.max_length:
        raise ValueError(f"data.max_new_tokens={data.max_new_tokens} leaves no room in data.max_length for a prompt.")
    dataset = rows.tokenized(tokenizer)
    _report(rows)
    if not data.streaming and len(dataset) <= data.eval_rows:
        raise ValueError(f"{data.source} gives {len(dataset)} rows, and data.eval_rows holds out {data.eval_rows}.")
    return dataset


def train(recipe: Recipe) -> Path:
    """Trains, or resumes, and returns the folder that holds the model and its tokenizer."""
    data, folder = recipe.data, Path(recipe.training["output_dir"])
    _check_folder(folder, recipe)
    rows = TrainingRows(data)
    try:
        args = TrainingArguments(**recipe.training)
    except TypeError as error:
        raise ValueError(f"A value in the training section has the wrong type: {error}") from error
    set_seed(args.seed)
    tokenizer = load_tokenizer(recipe.model)
    model = build_model(recipe.model, tokenizer)
    dataset = _tokenize(rows, recipe, model, tokenizer)

    # Built before the answers are written, since it refuses some settings.
    collator = DataCollatorForSeq2Seq(tokenizer)
    held_out = dataset if data.eval_rows else None
    trainer = Trainer(model, args, data_collator=collator, eval_dataset=held_out, processing_class=tokenizer)
    with args.main_process_first(local=False):
        if args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _RECORD).write_text(json.dumps(_record(recipe), indent=2), encoding="utf-8")
        if rows.needs_answers:
            prompts, path = list(dataset["input_ids"]), folder / "answers.jsonl"
            answers = write_answers(model, prompts, path, data.max_new_tokens, data.answer_batch_size)
            dataset = datasets.Dataset.from_list(list(map(answered, prompts, answers)))

    trainer.train_dataset = dataset.skip(data.eval_rows)
    trainer.eval_dataset = dataset.take(data.eval_rows) if data.eval_rows else None
    generation_config = copy.deepcopy(model.generation_config)
    # First in line, so that the callbacks that print and report see what it adds.
    trainer.callback_handler.callbacks.insert(0, BothLosses(model))
    metrics = trainer.train(resume_from_checkpoint=last_checkpoint(folder) or args.resume_from_checkpoint).metrics
    _report(rows)
    if model.config.freeze_backbone:
        model.generation_config = generation_config  # Trainer has added the tokenizer's end-of-text token to it.
    trainer.save_model()
    if data.eval_rows:
        metrics |= trainer.evaluate()
    trainer.save_state()
    trainer.save_metrics("train", metrics, combined=False)
    return folder
