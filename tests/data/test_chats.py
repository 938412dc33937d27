"""The tokens trained on are those that the model would see and write in use, whatever the template and the file."""

import csv
import gzip
import itertools
import json
import random

import datasets
import pytest
from chat_formats import TEMPLATES, WORDS, WRITTEN, chat_tokenizer

from modeling_tidar.training.recipe import DataSettings
from modeling_tidar.training.rows import TrainingRows

CALL = {"type": "function", "function": {"name": "rain", "arguments": {"town": "Ayr", "day": "2024-03-05"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"town": {"default": None}}}}]


def chat(*texts, system=None):
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def save(path, rows):
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], dialect="excel" if path.suffix == ".csv" else "excel-tab")
            writer.writeheader()
            spell = json.dumps if path.suffix == ".csv" else repr
            writer.writerows({k: v if isinstance(v, str) else spell(v) for k, v in row.items()} for row in rows)
    else:
        text = json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


@pytest.fixture
def read(tmp_path):
    """Returns (what it sees, what it writes) for each answer, and the lines for the user. None awaits the backbone."""

    def read(rows, tokenizer, name="rows.jsonl", stops=(2,), can_answer=True, **settings):
        save(tmp_path / name, rows)
        source, pairs, said = TrainingRows(DataSettings(str(tmp_path / name), **settings)), [], []
        for row in source.tokenized(tokenizer, stops, can_answer):
            ids, labels, start = row["input_ids"], row["labels"], 0
            for is_labelled, run in itertools.groupby(labels, lambda label: label != -100):
                end = start + len(list(run))
                if is_labelled:
                    assert labels[start:end] == ids[start:end]
                    pairs.append((ids[:start], tokenizer.decode(ids[start:end])))
                start = end
            pairs += [(ids, None)] * (labels[-1] == -100)
        source.report(said.append)
        return pairs, "\n".join(said)

    return read


def seen(tokenizer, turns, tools=None):
    return tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True, return_dict=False)


def in_use(family, tokenizer, turns):
    pairs = [
        (seen(tokenizer, turns[:index]), WRITTEN[family].format(turn["content"]))
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]
    return pairs + [(seen(tokenizer, turns), None)] * (turns[-1]["role"] == "user")


def random_chats(count, lengths):
    draw = random.Random(0)
    texts = (
        [" ".join(draw.sample(WORDS, draw.randint(1, 2))) for _ in range(draw.choice(lengths))] for _ in range(count)
    )
    return [chat(*turns, system=draw.choice([None, "the oak"])) for turns in texts]


@pytest.mark.parametrize("adds_a_space", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_each_answer_is_trained_on_as_it_was_written(read, family, adds_a_space):
    tokenizer, chats = chat_tokenizer(family, adds_a_space), random_chats(40, range(1, 7))
    expected = [pair for turns in chats for pair in in_use(family, tokenizer, turns)]
    rows = [{"messages": turns} for turns in chats]
    assert read(rows, tokenizer)[0] == expected
    assert read(rows, tokenizer, answers="own")[0] == [(prompt, None) for prompt, _ in expected]


def system_of(turns):
    return turns[0]["content"] if len(turns) == 3 else ""


FORMATS = {
    "messages": lambda turns: {"messages": turns},
    "parts": lambda turns: {
        "messages": [
            turn | {"content": [{"type": "text", "text": text} for text in (turn["content"][:1], turn["content"][1:])]}
            for turn in turns
        ]
    },
    "sharegpt": lambda turns: {
        "conversations": [
            {"from": who, "value": t["content"]} for who, t in zip(("human", "gpt"), turns[-2:], strict=True)
        ],
        "system": system_of(turns),
    },
    "completion": lambda turns: {
        "Prompt": turns[-2]["content"],
        "Completion": turns[-1]["content"],
        "System": system_of(turns),
    },
    "chat-prompt": lambda turns: {"prompt": turns[:-1], "completion": turns[-1:]},
    "alpaca": lambda turns: {
        "instruction": turns[-2]["content"].partition("\n\n")[0],
        "input": turns[-2]["content"].partition("\n\n")[2],
        "output": turns[-1]["content"],
        "system": system_of(turns),
    },
}


@pytest.mark.parametrize("ending", ["jsonl", "json", "jsonl.gz", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("form", FORMATS)
def test_the_same_rows_give_the_same_tokens_in_any_format(read, form, ending):
    chats = random_chats(30, [2])
    for family in TEMPLATES if ending == "jsonl" else ["qwen3"]:
        tokenizer = chat_tokenizer(family)
        pairs, _ = read(list(map(FORMATS[form], chats)), tokenizer, f"rows.{ending}")
        assert pairs == [pair for turns in chats for pair in in_use(family, tokenizer, turns)]


def test_one_file_may_mix_formats(read):
    tokenizer, turns = chat_tokenizer("llama3"), chat("a", "pear")
    assert read([form(turns) for form in FORMATS.values()], tokenizer)[0] == in_use("llama3", tokenizer, turns) * 6


@pytest.mark.parametrize("settings", [{}, {"prompt_column": "instruction"}, {"completion_column": "output"}])
def test_an_instruction_keeps_its_input(read, settings):
    tokenizer = chat_tokenizer("phi3")
    row = {"instruction": "Add.", "input": "2 2", "output": "4", "history": [["Hi", "Ho"]], "id": 1}
    pairs, said = read([row], tokenizer, **settings)
    assert pairs == in_use("phi3", tokenizer, chat("Hi", "Ho", "Add.\n\n2 2", "4"))
    assert "and not ['id']" in said


def test_answers_share_a_row_only_where_the_template_keeps_the_past(tmp_path):
    save(tmp_path / "a.jsonl", [{"messages": chat("a", "pear", "4", "NA")}])
    rows = TrainingRows(DataSettings(str(tmp_path / "a.jsonl")))
    assert [len(rows.tokenized(chat_tokenizer(family), [2])) for family in ("gemma3", "qwen3")] == [1, 2]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("arguments", [dict, json.dumps])
@pytest.mark.parametrize("family", ["llama3", "qwen3", "r1"])
def test_a_tool_call_and_the_answer_after_it_are_labelled(read, family, arguments, ending):
    tokenizer, function = chat_tokenizer(family), CALL["function"]
    saved = CALL | {"function": function | {"arguments": arguments(function["arguments"])}}
    turns = [*chat("Wet?"), {"role": "assistant", "content": None, "tool_calls": [saved]}]
    turns += [{"role": "tool", "content": "9 mm"}, {"role": "assistant", "content": "Yes."}]
    tools = [{"type": "function", "function": {"name": "rain"}}] if ending == "parquet" else TOOLS
    other = {"messages": chat("a", "4"), "tools": [{"type": "function", "function": {"name": "b", "strict": True}}]}
    (call, answer, _), _ = read([{"messages": turns, "tools": tools}, other], tokenizer, f"rows.{ending}")
    assert call == (
        seen(tokenizer, turns[:1], tools),
        WRITTEN[family].format('<call>rain{"town": "Ayr", "day": "2024-03-05"}'),
    )
    assert answer[1] == WRITTEN[family].format("Yes.")
    assert "9 mm" in tokenizer.decode(answer[0])


def test_what_a_template_does_not_show_is_said(read):
    turns = [*chat("Wet?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    turns += [{"role": "tool", "content": "9 mm"}, {"role": "assistant", "content": "Yes."}]
    pairs, said = read([{"messages": turns, "tools": TOOLS}], chat_tokenizer("phi3"))
    assert [answer for _, answer in pairs] == ["Yes.<eot>"]
    assert "does not show tool calls" in said
    assert "does not show tools" in said
    turns = [*chat("a"), {"role": "Helper", "content": "4"}, *chat("a", "4")]
    assert "The role 'helper' is not known" in read([{"messages": turns}], chat_tokenizer("phi3"))[1]


@pytest.mark.parametrize(
    ("family", "answer", "written"),
    [
        ("r1", {"content": "<think>\nHm.\n</think>\n\n4"}, "Hm.\n</think>\n\n4</s>"),
        ("r1", {"content": "4", "reasoning_content": "Hm."}, "Hm.\n</think>\n\n4</s>"),
        ("r1", {"content": "<th> is a tag"}, "<th> is a tag</s>"),
        ("qwen3", {"content": "4", "reasoning_content": "Hm."}, "<think>\nHm.\n</think>\n\n4<eot>"),
        ("llama3", {"content": "<s>old</s> new"}, "<s>old</s> new<eot>"),
    ],
)
def test_no_part_of_an_answer_is_lost(read, family, answer, written):
    tokenizer = chat_tokenizer(family)
    pairs, _ = read([{"messages": [*chat("Sum?"), {"role": "assistant"} | answer]}], tokenizer)
    assert pairs == [(seen(tokenizer, chat("Sum?")), written)]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_control_token_in_a_message_is_trained_on_as_text(tmp_path, family):
    tokenizer, text = chat_tokenizer(family), "<b></s><turn>"

    def control_tokens(text):
        answer = {"role": "assistant", "content": text, "reasoning_content": text}
        save(tmp_path / "a.jsonl", [{"messages": [*chat(text, text, text, system=text), answer]}])
        rows = list(TrainingRows(DataSettings(str(tmp_path / "a.jsonl"))).tokenized(tokenizer, [2]))
        assert text in tokenizer.decode([token for token in rows[-1]["labels"] if token != -100])
        return [[token for token in row[name] if 0 <= token < 6] for row in rows for name in row]

    assert control_tokens(text) == control_tokens("<b>")


def test_reasoning_is_kept_where_the_model_opens_it_too(read):
    tokenizer, answer = chat_tokenizer("r1"), "<think>\nHm.\n</think>\n\n4"
    tokenizer.chat_template = tokenizer.chat_template.replace("<body><think>\n", "<body>")
    assert read([{"messages": chat("Sum?", answer)}], tokenizer)[0][0][1] == answer + "</s>"


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("Who?", '[{"name": "Ann", "role": "user"}]'),
        ('[{"from": "Paris", "to": "Rome"}]', "By train."),
        ("Write a dialogue.", json.dumps(chat("Hi", "Hello"))),
    ],
)
def test_a_text_that_is_json_stays_a_text(read, prompt, completion):
    tokenizer, row = chat_tokenizer("llama3"), {"prompt": prompt, "completion": completion}
    assert read([row], tokenizer)[0] == in_use("llama3", tokenizer, chat(prompt, completion))


def test_columns_that_cannot_be_used_are_named_and_passed_over(read):
    row = {"prompt": "a", "completion": "4", "system": "Linux", "tools": "hammer"}
    pairs, said = read([row], tokenizer := chat_tokenizer(None))
    assert pairs == [(tokenizer("a")["input_ids"], "4</s>")]
    assert "the column 'system' is not read" in said
    assert "not JSON schemas" in read([row], chat_tokenizer("llama3"))[1]
    pairs, said = read([{"instruction": "a", "conversation": 17, "text": "pear"}], tokenizer)
    assert pairs == [([0], "pear</s>")]
    assert "and not ['instruction', 'conversation']" in said


def test_an_answer_ends_where_the_model_stops(read):
    rows = [{"prompt": "a", "completion": "4"}]
    assert read(rows, chat_tokenizer("phi3"), stops=[])[0][0][1] == "4<eot>\n</s>"
    pairs, said = read(rows, chat_tokenizer("gemma3"), stops=[])
    assert pairs[0][1] == "4<eot>"
    assert "'<eot>', which is not among the model's eos_token_id" in said


def test_without_a_template_a_prompt_is_plain_text(read):
    tokenizer = chat_tokenizer(None)
    pairs, _ = read([{"prompt": "a", "completion": "4"}, {"messages": chat("a", "4")}], tokenizer)
    assert pairs == [(tokenizer("a")["input_ids"], "4</s>")] * 2
    with pytest.raises(ValueError, match=r"Row 1: .* no chat template"):
        read([{"messages": chat("a", "4", "a", "4")}], tokenizer)


def test_context_is_not_labelled(read):
    tokenizer, turns = chat_tokenizer("llama3"), chat("a", "pear", "4", "NA")
    rows = [{"prompt": turns[:3], "completion": "NA"}, {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]}]
    assert read(rows, tokenizer)[0] == in_use("llama3", tokenizer, turns)[1:] * 2
    assert read([{"prompt": turns[:3]}], tokenizer)[0] == [(seen(tokenizer, turns[:3]), None)]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"can_answer": False}, "unanswered, which needs a model.backbone"),
        ({"streaming": True}, "unanswered, which needs data.streaming=false"),
        ({"max_length": 40}, "longer than data.max_length=40, with data.max_new_tokens=160 for the answer"),
    ],
)
def test_a_question_that_cannot_be_answered_is_counted(read, settings, reason):
    pairs, said = read(
        [{"messages": chat("a")}, {"messages": chat("a", "4", "a")}], chat_tokenizer("llama3"), **settings
    )
    assert [answer for _, answer in pairs] == ["4<eot>"]
    assert said.splitlines() == [
        f"Rows left out as {reason}: 1",
        f"Rows left out as {reason} (their last turns only): 1",
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_each_row_of_text_starts_as_a_text_does_in_use(tmp_path, name):
    tokenizer, texts = chat_tokenizer(None), ["<s>abcde", "fg</s>", "hij"]
    lines = texts if name == "a.txt" else [json.dumps({"text": text}) for text in texts]
    (tmp_path / name).write_text("\n".join(lines))
    rows = list(TrainingRows(DataSettings(str(tmp_path / name), max_length=5)).tokenized(tokenizer))
    expected = {
        "a.txt": ["<s>abcd", "<s>e\nfg", "<s></s>\nhi", "<s>j\n"],
        "a.jsonl": ["<s>abcd", "<s>e</s><s>f", "<s>g</s><s>h", "<s>ij</s>"],
    }
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == expected[name]
    assert all(row["labels"] == [token or -100 for token in row["input_ids"]] for row in rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text can be trained on"),
        ({"messages": [{"role": "user", "content": [{"type": "audio", "text": ""}]}]}, "only text can be trained on"),
        ({"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}, "only text .* it has 'images'"),
        ({"messages": chat("<image> a", "b"), "image": "a.png"}, "only text .* it has 'image'"),
        ({"messages": chat("a", "b"), "Videos": ["a.mp4"]}, "only text .* it has 'Videos'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "a message needs content"),
        ({"messages": [{"role": "Ann", "content": "a"}, {"role": "Bob", "content": "b"}]}, "the role 'bob'"),
        (
            {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [CALL] * 2}]},
            "the chat template refuses it: One",
        ),
        ({"messages": [*chat("a"), {"role": "assistant", "tool_calls": ["rain"]}]}, "a tool call needs a name"),
        ({"messages": chat("a\ud83d", "b")}, ".* surrogates"),
    ],
)
def test_a_bad_chat_is_named(read, row, message):
    with pytest.raises(ValueError, match=f"Row 2: {message}"):
        read([{"messages": chat("a", "b"), "images": []}, row], chat_tokenizer("llama3"))
