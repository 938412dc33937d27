"""The benchmark's prompts. Local folders stand in for the Hub's datasets."""

import json
import zlib
from collections import Counter

from tiny import make_tokenizer

from modeling_tidar.bench import prompts
from modeling_tidar.bench.prompts import thinking_variables
from modeling_tidar.data.prompts import encode_prompt


def write_dataset(folder, config, split, rows):
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = f"  data_files:\n  - split: {split}\n    path: rows.jsonl\n"
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n{files}---\n")


def test_the_public_prompts_are_chosen_from_three_datasets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prompts, "_MT_BENCH", f"{zlib.crc32(b'chat 7'):08x} {zlib.crc32(b'chat 9'):08x} 00000000")
    numbers = range(30)
    write_dataset(tmp_path / "openai/gsm8k", "main", "test", [{"question": f"sum {i}"} for i in numbers])
    write_dataset(tmp_path / "openai/openai_humaneval", "default", "test", [{"prompt": f"def {i}"} for i in numbers])
    turns = [{"prompt": [f"chat {i}", "Go on."]} for i in numbers]
    write_dataset(tmp_path / "HuggingFaceH4/mt_bench_prompts", "default", "train", turns)
    assert prompts.public_prompts() == [
        *(("math", f"sum {i}") for i in range(24)),
        *(("code", f"Complete this Python function:\ndef {i}") for i in range(24)),
        ("chat", "chat 7"),
        ("chat", "chat 9"),
    ]
    assert "only 2 of" in capsys.readouterr().err


def test_the_default_prompts_are_five_different_ones_in_each_of_five_categories():
    counts = Counter(category for category, _ in set(prompts.default_prompts()))
    assert counts == dict.fromkeys(["chat", "code", "math", "text", "writing"], 5)


def test_half_of_a_categorys_prompts_can_be_answered_with_reasoning():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} {{ 'c' if enable_thinking is false else 'b' }}"
    for thinking, expected in ((None, "bbbb"), ("on", "bbbb"), ("off", "cccc"), ("half", "cbcb")):
        prompts = [encode_prompt(tokenizer, "a", **thinking_variables(thinking, index)) for index in range(4)]
        assert "".join(tokenizer.decode(prompt[-1]) for prompt in prompts) == expected
