"""Users' files become the same rows, however they were saved."""

import bz2
import datetime
import gzip
import json
import lzma
import os
from unittest.mock import Mock

import datasets
import pytest
from huggingface_hub import DatasetInfo, HfApi
from tiny import make_tokenizer

from modeling_tidar.data.digest import table_digest
from modeling_tidar.data.tables import Table, open_table, text_of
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
        ("a.csv", 'Rows, March\n"the\nid";prompt;completion\n1;a b;c\n2;d;e f\n'),
        ("a.csv", "Saved by:,Ann\nprompt,completion\na b,c\nd,e f\n"),
        ("a.csv.GZ", gzip.compress(b"prompt,completion\ra b,c\rd,e f\r", mtime=0)),
        ("a.tsv.bz2", bz2.compress(b'prompt\tcompletion\n"a\nb"\tc\nd\te f\n')),
        ("a.json.xz", lzma.compress(b'{"prompt": "a b",\n"completion": "c"}\n{"Prompt": "d", "completion": "e f"}')),
        ("a.json", '[{"prompt": "a b", "completion": "c"}, {"prompt": "d", "completion": "e f"}]'),
    ],
)
def test_files_as_people_save_them_give_the_clean_rows(read, name, content, streaming):
    assert read(name, content, streaming=streaming) == (CLEAN, {})


@pytest.mark.parametrize("streaming", [False, True])
def test_compressed_text_opens(read, streaming):
    (row,), _ = read("a.txt.gz", gzip.compress(b"a b\nc\n"), streaming=streaming)
    assert row["input_ids"] == [4, 5, 6]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.tsv", 'prompt\tn\n"Hi," I said\t1\n5" wide\t2\n', ['"Hi," I said', '5" wide']),
        ("a.tsv", 'prompt\tn\n"Hi\t1\nb\t2\n', ['"Hi', "b"]),
        ("a.tsv", 'prompt\tn\n"Hi\t1\nb\t5"\n', ['"Hi', "b"]),
        ("a.tsv", 'prompt\tn\n"say ""a""\nb"\t1\n', ['say "a"\nb']),
        ("a.csv", "Title\nprompt\nNA\n007\nprompt\n", ["NA", "007", "prompt"]),
        ("a.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000]),
        (
            "a.jsonl",
            '{"prompt": "2024-03-05"}\n{"prompt": "2020-05-01T10:00:00"}',
            ["2024-03-05", "2020-05-01T10:00:00"],
        ),
        ("a.jsonl", '{"prompt": 4}\n{"prompt": 1.50}\n{"prompt": true}\n{"prompt": NaN}', ["4", "1.50", "true", ""]),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("as_folder", [False, True])
def test_cells_stay_as_typed(tmp_path, name, content, prompts, as_folder):
    (folder := tmp_path / "rows").mkdir()
    (folder / name).write_text(content)
    table = open_table(str(folder if as_folder else folder / name), ["prompt"])
    assert [text_of(row["prompt"], "prompt") for row in table] == prompts


def test_a_slice_of_a_file_and_a_file_that_has_changed(read):
    assert read("a.csv", "prompt,completion\na b,c\nd,e f\n", split="train[1:]") == (CLEAN[1:], {})
    assert read("a.csv", "prompt,completion\nd,e f\na b,c\n", split="train[1:]") == (CLEAN[:1], {})


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv", "a.parquet"])
def test_a_file_that_changes_and_keeps_its_size_and_time_is_read_again(tmp_path, name, as_folder):
    (path := tmp_path / "rows" / name).parent.mkdir()
    for text in "ab":
        content = f"text\n{text}\n".encode()
        path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        if name == "a.parquet":
            datasets.Dataset.from_dict({"text": [text]}).to_parquet(path)
        os.utime(path, (10**9, 10**9))
        assert list(open_table(str(path.parent if as_folder else path), ["text"]))[-1] == {"text": text}


def test_a_streamed_hub_dataset_is_known_by_the_content_of_its_files(monkeypatch):
    def digest(commit, card, rows):
        files = {"train": [f"hf://datasets/me/rows@{commit}/a.parquet"]}
        siblings = [{"rfilename": "README.md", "blobId": card}, {"rfilename": "a.parquet", "blobId": rows}]
        monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: Mock(config=Mock(data_files=files)))
        monkeypatch.setattr(HfApi, "dataset_info", lambda *_, **__: DatasetInfo(id="", sha=commit, siblings=siblings))
        return table_digest(Table("me/rows", datasets.IterableDataset.from_generator(list), []), None, "train")

    assert digest("1", "card", "rows") == digest("2", "new card", "rows") != digest("3", "new card", "new rows")


def test_a_streamed_folder_is_read_shard_by_shard(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    (folder / "a.jsonl").write_text('{"messages": [{"role": "user", "content": 1.50}]}\n' * 1000)
    (folder / "b.jsonl").write_bytes(b"\xff")
    table = open_table(str(folder), ["messages"], streaming=True)
    assert (table.stored.num_shards, next(iter(table))["messages"][0]["content"]) == (2, "1.50")
    with pytest.raises(ValueError, match=r"b\.jsonl is not UTF-8"):
        list(table)


def test_a_timestamp_is_not_taken_for_its_text(read, tmp_path):
    datasets.Dataset.from_dict({"prompt": [datetime.datetime(2024, 3, 5)]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="Row 1: 'prompt' was read as a timestamp"):
        read("a.parquet", None)


def test_parquet_and_named_columns(read, tmp_path):
    datasets.Dataset.from_dict({"q": ["a b", "d"], "a": ["c", "e f"]}).to_parquet(tmp_path / "a.parquet")
    assert read("a.parquet", None, prompt_column="Q", completion_column="a") == (CLEAN, {})
    assert read("a.csv", "q,completion\na b,c\nd,e f\n", prompt_column="q") == (CLEAN, {})


def test_empty_and_long_rows_are_counted(read):
    content = "prompt,completion\na b,c\n,\nb b b b b b,c\nd,e f\na,\n"
    assert read("a.csv", content, max_length=8) == (CLEAN, {"empty": 2, "longer than data.max_length=8": 1})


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
        ("a.csv", "question,type\nWhy?,text\nHow?,code\n", "no header .* If line 2 is the header"),
        ("a.csv", "question,type\n\n,text\nHow?,code\n", "no header .* If line 3 is the header"),
        ("a.csv", 'question,answer\nWhy?,"As\n\ntext\nis."\n', "no header"),
        ("a.csv", "question\nWhy?\ntext\nHow?\n", "no header"),
        ("a.csv", 'prompt,completion\na,b\n"Hi" I said,c\n', "a quote in the row on line 3"),
        ("a.csv", 'prompt,completion\n"a b" ,c\n', "line 2 .* no space after them"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d"\n', "a quote on line 2 closes on line 3"),
        ("a.tsv", 'prompt\tcompletion\n"a\tb\nc"\td\n', "a quote on line 2 closes on line 3"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 9, mtime=0)[:-9], "Cannot read .* ended before"),
        ("a.jsonl.gz", gzip.compress("café".encode("cp1252"), mtime=0), "not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "a\n{"prompt": "a"}', "Cannot read .* line 3"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}\n', "Cannot read"),
        ("a.json", "[]", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "Cannot read"),
        ("a.jsonl", '{"prompt": ["a"]}', "Row 1: 'prompt' must be text"),
        ("a.jsonl", '{"messages": "a"}', "Row 1: messages must be a list"),
        ("a.jsonl", "", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.txt", "", "no rows"),
        ("a.xlsx", "PK", "Cannot tell the format"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)
