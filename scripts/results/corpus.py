"""Splits a folder of text files into training and held-out documents, and trains a tokenizer on the first."""

from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer, GPT2Tokenizer

from modeling_tidar.training.recipe import DataSettings
from modeling_tidar.training.rows import TrainingRows

from .study import Study

_HOLD_OUT_EVERY = 20


def _prepare(study: Study) -> dict[str, int]:
    files = sorted(study.inputs["corpus"].rglob("*.txt"))
    if len(files) < _HOLD_OUT_EVERY:
        raise ValueError(f"--corpus needs at least {_HOLD_OUT_EVERY} .txt files, and has {len(files)}.")
    texts = [file.read_text(encoding="utf-8-sig") for file in files]
    splits = {
        "train": [text for number, text in enumerate(texts) if number % _HOLD_OUT_EVERY],
        "held-out": texts[::_HOLD_OUT_EVERY],
    }
    for split, documents in splits.items():
        datasets.Dataset.from_dict({"text": documents}).to_json(study.folder / f"{split}.jsonl")
    # Under a pretrained tokenizer's 50,000 tokens, the output layer would take nearly all of the time.
    tokenizer = GPT2Tokenizer().train_new_from_iterator(splits["train"], study.size.vocabulary, show_progress=False)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(study.folder / "tokenizer")
    return {split: len(documents) for split, documents in splits.items()}


def split_file(study: Study, split: str) -> Path:
    study.once("corpus", lambda: _prepare(study))
    return study.folder / f"{split}.jsonl"


def tokenizer_of(study: Study) -> Any:
    return AutoTokenizer.from_pretrained(split_file(study, "train").with_name("tokenizer"))


def rows_of(study: Study, split: str, tokenizer: Any) -> Any:
    """Returns a split in the rows that `tidar train` makes of it."""
    return TrainingRows(DataSettings(str(split_file(study, split)), max_length=study.size.length)).tokenized(tokenizer)


def held_out(study: Study, tokenizer: Any, count: int) -> list[list[int]]:
    """Returns up to `count` whole rows, spread evenly over the held-out documents."""
    rows = [row for row in rows_of(study, "held-out", tokenizer)["input_ids"] if len(row) == study.size.length]
    return rows[:: max(1, len(rows) // count)][:count]
