"""The experiments of docs/results.md, at a toy size."""

import json
import random
from pathlib import Path

import pytest
from processes import run_python
from tiny import convert, make_tokenizer

pytest.importorskip("lm_eval")
pytest.importorskip("matplotlib")

TABLES = ["ar-side", "block-size", "alpha", "beta", "layouts", "training-mask", "freezing", "gsm8k"]


def words(count):
    return " ".join(random.choices("abcdefghijklmnopqrst", k=count))


def write_inputs(folder):
    random.seed(0)
    (folder / "corpus").mkdir()
    for number in range(20):
        (folder / "corpus" / f"{number}.txt").write_text(words(100))
    rows = [{"prompt": words(3), "question": words(3), "answer": "#### 1"} for _ in range(3)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = convert(freeze_backbone=True)
    model.save_drafter(folder / "drafter")
    model.to_backbone().save_pretrained(folder / "stock")
    make_tokenizer().save_pretrained(folder / "stock")
    size = {"processes": 1, "seeds": 1, "width": 32, "layers": 1, "length": 16, "base_steps": 2, "steps": 2}
    size |= {"prompts": 2, "backbone": "stock", "drafter": "drafter", "training_seconds": 0.2, "answer_tokens": 6}
    (folder / "size.json").write_text(json.dumps(size | {"question_tokens": 6}))
    files = [f"--{name}=rows.jsonl" for name in ("train-prompts", "eval-prompts", "gsm8k")]
    return ["--corpus=corpus", "--size=size.json", *files]


def column(table, name):
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [row[header.index(name)] for row in rows]


def test_every_table_is_made_and_then_read_back(tmp_path):
    command = ["-m", "scripts.results", *TABLES, *write_inputs(tmp_path)]
    options = {"folder": tmp_path, "PYTHONPATH": str(Path(__file__).parents[1]), "TORCHDYNAMO_DISABLE": "1"}
    printed = run_python(*command, **options)
    tables = dict(zip(TABLES, printed.strip().split("\n\n"), strict=True))
    assert all((tmp_path / "runs/results" / f"{name}.png").exists() for name in TABLES)
    assert column(tables["block-size"], "slots") == ["20", "72", "272"]
    assert set(column(tables["layouts"], "sampled: equal answers")) == {"100%"}
    assert column(tables["freezing"], "perplexity")[0] == column(tables["freezing"], "perplexity")[1]
    assert column(tables["gsm8k"], "questions") == ["3", "3"]
    assert column(tables["gsm8k"], "equal answers") == ["100.0%", "100.0%"]

    assert run_python(*command, **options) == printed  # Times included, so nothing was measured again.
    (tmp_path / "corpus/0.txt").write_text("Other text.")
    run_python(*command, **options, status=2)
