"""Runs a recipe with the stock `Trainer`."""

import copy
import sys
from pathlib import Path

import datasets
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase, Trainer, TrainingArguments, set_seed

from ..data.tables import Table
from ..modeling_tidar import TiDARForCausalLM
from ..objective.blocks import longest_row
from .answers import write_answers
from .folder import check_folder, last_checkpoint, write_record
from .logs import BothLosses
from .models import build_model, load_tokenizer
from .recipe import Recipe
from .rows import TrainingRows, answered
from .upgrade import upgrade_checkpoint


def _report(rows: TrainingRows) -> None:
    for reason, count in (+rows.left_out).items():
        print(f"Rows left out as {reason}: {count}", file=sys.stderr)
    rows.left_out.clear()


def _tokenize(rows: TrainingRows, recipe: Recipe, model: TiDARForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Table:
    data = recipe.data
    limit = longest_row(model.config)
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
    check_folder(folder, recipe)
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
            write_record(folder, recipe)
        if rows.needs_answers:
            prompts, path = list(dataset["input_ids"]), folder / "answers.jsonl"
            answers = write_answers(model, prompts, path, data.max_new_tokens, data.answer_batch_size)
            dataset = datasets.Dataset.from_list(list(map(answered, prompts, answers)))

    trainer.train_dataset = dataset.skip(data.eval_rows)
    trainer.eval_dataset = dataset.take(data.eval_rows) if data.eval_rows else None
    generation_config = copy.deepcopy(model.generation_config)
    # First in line, so that the callbacks that print and report see what it adds.
    trainer.callback_handler.callbacks.insert(0, BothLosses(model))
    checkpoint = last_checkpoint(folder) or args.resume_from_checkpoint
    with args.main_process_first(local=args.save_on_each_node):
        if isinstance(checkpoint, str) and args.should_save:
            upgrade_checkpoint(Path(checkpoint), model.drafter)
    metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
    _report(rows)
    if model.config.freeze_backbone:
        model.generation_config = generation_config  # Trainer has added the tokenizer's end-of-text token to it.
    trainer.save_model()
    if data.eval_rows:
        metrics |= trainer.evaluate()
    trainer.save_state()
    trainer.save_metrics("train", metrics, combined=False)
    return folder
