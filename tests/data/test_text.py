"""A long text gets the tokenizer's ids for the whole of it, though the tokenizer sees only a window at a time."""

import json
import random

import pytest
from chat_formats import WORDS, chat_tokenizer
from tiny import make_tokenizer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modeling_tidar.data.text import token_ids
from modeling_tidar.training.recipe import DataSettings
from modeling_tidar.training.rows import TrainingRows


def repeating_tokenizer():
    """Takes digits in threes, and merges a run of "a" from its start. Both depend on text far to the left."""
    words = [*"1a▁", "11", "111", "aa", "aaaa", "▁a"]
    merges = [("▁", "a"), ("a", "a"), ("aa", "aa"), ("1", "1"), ("11", "1")]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="first"), digits])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


TEXTS = {
    "words": " ".join(random.Random(0).choices([*WORDS, "</s>", "  "], k=12_000)),
    "no spaces": "".join(random.Random(0).choices(["pear", "é", "4"], k=30_000)),
    "runs": "a" * 20_001 + "1" * 40_000 + " " * 20_000 + "a",
}


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("kind", ["bytes", "pieces", "words", "repeating"])
def test_windows_give_the_ids_of_the_whole_text(kind, text):
    makers = {"words": make_tokenizer, "repeating": repeating_tokenizer}
    tokenizer = makers[kind]() if kind in makers else chat_tokenizer(None, kind == "pieces")
    text = TEXTS[text]
    assert token_ids(tokenizer, text).tolist() == tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.fixture
def sizes(monkeypatch):
    """The characters in each call of a tokenizer."""
    sizes = []

    def measured(self, texts, call=PreTrainedTokenizerFast.__call__, **options):
        sizes.append(len("".join(texts)))
        return call(self, texts, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", measured)
    return sizes


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_line_never_reaches_the_tokenizer_whole(tmp_path, sizes, name, streaming):
    tokenizer, text = chat_tokenizer(None), TEXTS["no spaces"] * 3
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}), encoding="utf-8")
    rows = list(TrainingRows(DataSettings(str(tmp_path / name), streaming=streaming)).tokenized(tokenizer))
    assert 0 < max(sizes) < len(text) / 10
    expected = tokenizer(text + ("\n" if name == "a.txt" else "</s>"), add_special_tokens=False)["input_ids"]
    assert [token for row in rows for token in row["input_ids"][1:]] == expected


@pytest.mark.parametrize("family", [None, "llama3"])
def test_nor_does_a_long_prompt(tmp_path, sizes, family):
    text = TEXTS["no spaces"] * 3
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in (text, "a")))
    assert len(TrainingRows(DataSettings(str(tmp_path / "a.jsonl"))).tokenized(chat_tokenizer(family))) == 1
    assert 0 < max(sizes) < len(text) / 10
