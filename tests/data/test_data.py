"""Users' files become the same rows, however they were saved."""

import json

import datasets
import pytest
from tiny import make_tokenizer

from modeling_tidar.training.recipe import DataSettings
from modeling_tidar.training.rows import TrainingRows

CLEAN = [
    {"input_ids": [3, 4, 5, 1, 3, 6, 1], "labels": [-100] * 5 + [6, 1]},
    {"input_ids": [3, 7, 1, 3, 8, 9, 1], "labels": [-100] * 4 + [8, 9, 1]},
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = TrainingRows(DataSettings(str(tmp_path / name), **settings))
        return list(rows.tokenized(make_tokenizer())), +rows.left_out

    return read


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,completion\na b,c\nd,e f\n"),
        ("a.csv", 'prompt, completion\na b, c\nd, "e f"\n'),
        ("a [1].CSV", '\ufeff Prompt ;COMPLETION\r\n"a\r\nb";c\r\n\r\nd;e f\r\n'),
        ("a.tsv", "Our data\n\nid\tprompt\tcompletion\t\n1\ta b\tc\t\n2\td\te f\t"),
        ("a.jsonl", '\ufeff{"prompt": "a b", "completion": "c"}\r\n\r\n{"completion": "e f", "prompt": "d"}'),
        ("a.json", '[{"prompt": "a b", "completion": "c"}, {"prompt": "d", "completion": "e f"}]'),
    ],
)
def test_files_as_people_save_them_give_the_clean_rows(read, name, content, streaming):
    assert read(name, content, streaming=streaming) == (CLEAN, {})


def test_parquet_and_named_columns(read, tmp_path):
    datasets.Dataset.from_dict({"q": ["a b", "d"], "a": ["c", "e f"]}).to_parquet(tmp_path / "a.parquet")
    assert read("a.parquet", None, prompt_column="Q", completion_column="a") == (CLEAN, {})
    assert read("a.csv", "q,completion\na b,c\nd,e f\n", prompt_column="q") == (CLEAN, {})


def test_empty_and_long_rows_are_counted(read):
    content = "prompt,completion\na b,c\n,\nb b b b b b,c\nd,e f\na,\n"
    assert read("a.csv", content, max_length=8) == (CLEAN, {"empty": 2, "longer than 8 tokens": 1})


def test_a_chat_is_scored_on_its_answers(read):
    turns = zip(["user", "assistant", "user", "Assistant"], ["a b", "c", "d", "e"], strict=True)
    (row,), _ = read("a.jsonl", json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    assert [label for label in row["labels"] if label != -100] == [6, 1, 8, 1]
    assert all(label in (-100, token) for label, token in zip(row["labels"], row["input_ids"], strict=True))


def test_text_is_cut_into_rows_and_documents_are_closed(read):
    lines, _ = read("a.txt", "\ufeffa b\r\nc\r\n\r\nd e", max_length=3)
    documents, _ = read("a.jsonl", '{"text": "a b"}\n{"text": "c"}', max_length=3)
    assert [row["input_ids"] for row in lines] == [[4, 5, 6], [7, 8]]
    assert [row["input_ids"] for row in documents] == [[4, 5, 1], [6, 1]]


def test_balancing_lets_categories_take_turns(read):
    rows, _ = read("a.csv", "prompt,kind\na,x\nb,x\nc,x\nd,y\n", balance_column="kind", max_rows=3)
    assert [row["input_ids"][1] for row in rows] == [4, 7, 5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.txt", "a b".encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt\na, b\n", "line 2"),
        ("a.csv", "question\na\n", "no header with a column named"),
        ("a.csv", "prompt,Prompt \n", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "Cannot read"),
        ("a.jsonl", '{"prompt": ["a"]}', "Row 1: 'prompt' must be text"),
        ("a.jsonl", '{"messages": "a"}', "Row 1: messages must be a list"),
        ("a.jsonl", "", "is empty"),
        ("a.xlsx", "PK", "Cannot tell the format"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)
