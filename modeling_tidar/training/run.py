"""Runs a recipe with the stock `Trainer`."""

import concurrent.futures
import copy
from pathlib import Path
from typing import Any

from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase, TrainingArguments, set_seed

from ..data.batches import stops_of
from ..data.tables import Stored
from ..model.blocks import longest_row
from ..modeling_tidar import TiDARForCausalLM
from .answers import with_answers
from .divergence import StopWhenNotFinite
from .folder import RECORD, RESULTS, check_folder, checked_record, write_json
from .logs import BothLosses, say
from .models import model_and_tokenizer, use_flex
from .muon import Muon
from .pushing import PushToHub
from .recipe import Recipe
from .resuming import OrderByEpoch, ResumingTrainer, last_checkpoint
from .rows import TrainingRows
from .upgrade import upgrade_checkpoint

_REWRITE_HINT = "A drafter learns best from its backbone's text. data.answers=own has the backbone rewrite the answers."


def _tokenize(
    rows: TrainingRows,
    model: TiDARForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    args: TrainingArguments,
    can_answer: bool,
) -> Stored:
    """Returns the rows as tokens. Raises if they do not suit the model, or are too few to train on."""
    data, limit = rows.data, longest_row(model.config)
    if data.max_length > limit:
        raise ValueError(f"data.max_length={data.max_length} is longer than the model's {limit} positions.")
    if rows.needs_answers and not can_answer:
        raise ValueError(f"The prompts in {data.source} need answers, and there is no model.backbone to write them.")
    if rows.needs_answers and data.max_new_tokens >= data.max_length:
        raise ValueError(f"data.max_new_tokens={data.max_new_tokens} leaves no room in data.max_length for a prompt.")
    dataset = rows.tokenized(tokenizer, stops_of(model), can_answer)
    batch = args.train_batch_size * args.world_size if args.dataloader_drop_last else 1
    count = sum(1 for _ in dataset.take(data.eval_rows + batch)) if data.streaming else len(dataset)
    if rows.has_logged_answers and model.config.freeze_backbone:
        say(_REWRITE_HINT)
    if data.streaming and count == data.eval_rows + batch:
        rows.left_out.clear()  # A stream is counted again as it is trained on.
    rows.report(say)
    if count < data.eval_rows + batch:
        causes = f", and data.eval_rows holds out {data.eval_rows}" * bool(data.eval_rows)
        causes += f", and training.dataloader_drop_last asks for {batch}" * (batch > 1)
        raise ValueError(f"There is nothing to train on: {data.source} gives {count} rows{causes}.")
    return dataset


def training_arguments(recipe: Recipe) -> TrainingArguments:
    """Returns the `training` section, without what Trainer is not to do itself: pushing, and the optimizer "muon"."""
    settings = {key: value for key, value in recipe.training.items() if (key, value) != ("optim", "muon")}
    settings["push_to_hub"] = False
    try:
        return TrainingArguments(**settings)
    except TypeError as error:
        raise ValueError(f"A value in the training section has the wrong type: {error}") from error


def new_trainer(
    recipe: Recipe, args: TrainingArguments, model: TiDARForCausalLM, tokenizer: PreTrainedTokenizerBase
) -> ResumingTrainer:
    """Returns a trainer that has yet to get its rows."""
    collator, held_out = DataCollatorForSeq2Seq(tokenizer), list[Any]() if recipe.data.eval_rows else None
    trainer = ResumingTrainer(model, args, collator, eval_dataset=held_out, processing_class=tokenizer)
    if recipe.training.get("optim") == "muon":
        if args.fsdp or args.deepspeed:
            raise ValueError("training.optim=muon needs whole matrices, so it cannot go with FSDP or DeepSpeed.")
        trainer.optimizer = Muon(model, args)
    return trainer


def fit(trainer: ResumingTrainer, model: TiDARForCausalLM) -> dict[str, float]:
    """Trains from the last whole checkpoint on, and returns the metrics."""
    args, generation_config = trainer.args, copy.deepcopy(model.generation_config)
    # First in line, so that the callbacks that print and report see what it adds.
    trainer.callback_handler.callbacks.insert(0, BothLosses(model))
    trainer.add_callback(OrderByEpoch())
    trainer.add_callback(StopWhenNotFinite(model))
    checkpoint = last_checkpoint(Path(str(args.output_dir)), not args.save_only_model) or args.resume_from_checkpoint
    with args.main_process_first(local=args.save_on_each_node):
        if isinstance(checkpoint, str) and args.should_save:
            say(f"Resuming from {checkpoint}, with the learning rate that was saved there.")
            upgrade_checkpoint(Path(checkpoint), model.drafter)
    metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
    metrics |= trainer.evaluate() if trainer.eval_dataset is not None else {}
    if model.config.freeze_backbone:
        model.generation_config = generation_config  # Trainer has added the tokenizer's end-of-text token to it.
    return metrics


def train(recipe: Recipe) -> Path:
    """Trains, or resumes, and returns the folder that holds the model and its tokenizer."""
    data, folder = recipe.data, Path(recipe.training["output_dir"])
    check_folder(folder)
    rows = TrainingRows(data)
    record, args = checked_record(recipe, rows.digest()), training_arguments(recipe)
    set_seed(args.seed)
    model, tokenizer = model_and_tokenizer(recipe.model)
    dataset = _tokenize(rows, model, tokenizer, args, can_answer="backbone" in recipe.model)
    trainer = new_trainer(recipe, args, model, tokenizer)  # Before the answers, since it refuses some settings.
    hub = PushToHub(tokenizer, args) if recipe.training.get("push_to_hub") and not args.process_index else None
    if hub:
        trainer.add_callback(hub)
    with args.main_process_first(local=False):
        if args.should_save:
            write_json(folder / RECORD, record)
        if not (data.streaming or rows.is_text):
            dataset = with_answers(dataset, model, folder / "answers.jsonl", data)

    trainer.train_dataset = dataset.skip(data.eval_rows)
    trainer.eval_dataset = dataset.take(data.eval_rows) if data.eval_rows else None
    if args.device.type == "cuda" and "attn_implementation" not in recipe.model and use_flex(model, data.max_length):
        say("Training with flex attention. model.attn_implementation=sdpa switches that off.")
    metrics = fit(trainer, model)
    rows.report(say)
    trainer.save_state()
    trainer.save_model()
    if hub:  # Before the run counts as finished, so that the same command tries a failed upload again.
        upload = hub.push(folder, "End of training")
        while not upload.done():
            concurrent.futures.wait([upload], 0.2)  # On Windows, Ctrl-C does not end a wait without a timeout.
        upload.result()
    if args.should_save:
        write_json(folder / RESULTS, metrics)
    return folder
