"""The service without HTTP: cached prefixes, text as it comes, and `tidar chat`."""

import io
import random
import re
import signal

import pytest
import torch
from chat_formats import chat_tokenizer
from served import COUNT
from tiny import make_tokenizer, text
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tidar.cli import main
from modeling_tidar.serve.choice import Choice
from modeling_tidar.serve.sampling import Sampling
from modeling_tidar.serve.service import Service
from modeling_tidar.serve.text import Text


def write(service, prompts, count=8):
    """Returns the choices, once their tokens have proved to be the stock model's."""
    choices = [Choice(prompt, Sampling(count, 0), streams=False) for prompt in prompts]
    service.submit(choices)
    ended = 0
    while ended < len(choices):
        ended += len(service.step())
    for choice in choices:
        ids = torch.tensor([choice.prompt])
        stock = service.model.backbone.generate(ids, max_new_tokens=count, eos_token_id=1, do_sample=False)
        assert choice.tokens == stock[0, ids.shape[1] :].tolist()
    return choices


def cached(service, *prompts):
    return [choice.usage.cached for choice in write(service, prompts)]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_next_turn_and_a_shared_start_are_not_read_again(guessers, each_runner, family):
    service = Service(guessers(family), make_tokenizer(), rows=4, cache_bytes=1e9)
    assert service.runner_name == each_runner
    start = text(1, 70)[0].tolist()
    (first,) = write(service, [start])
    assert first.usage.cached == 0
    # The last token is in the cache only if it was guessed.
    assert cached(service, start + first.tokens + [5, 6])[0] - 70 - len(first.tokens) in (-1, 0)
    assert cached(service, [*start[:37], 0, 3], start, start[:64], [0, 2]) == [37, 69, 63, 0]


def test_prompts_that_come_together_read_their_common_start_once(guesser, each_runner):
    start = text(1, 50)[0].tolist()
    prompts = [[*start, token, 4] for token in (5, 6, 7)]
    assert cached(Service(guesser, make_tokenizer(), rows=4, cache_bytes=1e9), *prompts) == [0, 50, 50]
    assert cached(Service(guesser, make_tokenizer(), rows=4, cache_bytes=0), *prompts) == [0, 0, 0]


def test_past_the_budget_the_prefix_that_was_used_longest_ago_goes(guesser, each_runner):
    one, two, three = ([token, *text(1, 100)[0].tolist()] for token in (2, 3, 4))
    write(service := Service(guesser, make_tokenizer(), rows=1, cache_bytes=1e9), [one])
    budget = 2.5 * service.prefixes.size
    service = Service(guesser, make_tokenizer(), rows=1, cache_bytes=budget)
    assert cached(service, one, two, one, three, one, two) == [0, 0, 100, 0, 100, 0]
    assert budget / 2 < service.prefixes.size <= budget


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_text_as_it_comes_is_the_whole_text_up_to_its_first_stop(adds_a_space):
    tokenizer, draw = chat_tokenizer(None, adds_a_space), random.Random(0)
    words = ["a", " pear", "é", "☂", "the oak", " ", "<eot>", "\n\n"]
    for _ in range(300):
        tokens = tokenizer("".join(draw.choices(words, k=12)), add_special_tokens=False)["input_ids"]
        tokens.insert(draw.randrange(len(tokens)), draw.randrange(len(tokenizer)))  # It may break a character.
        whole = tokenizer.decode([token for token in tokens if token != 2])
        stops = [whole[(at := draw.randrange(len(whole))) : at + 4], "a pearl"][draw.randrange(2) :]
        own, pieces = Text(tokenizer, [], stops, hidden={2}), []
        for token in tokens:
            pieces += [] if own.is_stopped else [own.add(token)]
        assert "".join(pieces) + own.end() == whole.partition(stops[0])[0]


def chat(folder, monkeypatch, capsys, typed, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert main(["chat", "--model", str(folder), *flags]) == 0
    out, err = capsys.readouterr()
    return out, [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of the prompt's (\d+) cached", err)], err


def test_a_chat_remembers_its_turns_and_their_cache(chat_folder, monkeypatch, capsys):
    typed = "count\n\nand\\\nmore\n" + "a " * 3000 + "\n/clear\ncount\n/exit\ncount\n"
    out, counts, err = chat(chat_folder, monkeypatch, capsys, typed, "--max-new-tokens", "30")
    tokenizer, stock = AutoTokenizer.from_pretrained(chat_folder), AutoModelForCausalLM.from_pretrained(chat_folder)
    first = f"<turn>user:count<end><turn>assistant:{COUNT}"
    ids = tokenizer(f"{first}<end><turn>user:and\nmore<end><turn>assistant:", return_tensors="pt")["input_ids"]
    second = stock.backbone.generate(ids, max_new_tokens=30)[0, ids.shape[1] :]
    assert out == f"{COUNT}\n{tokenizer.decode(second, skip_special_tokens=True)}\n{COUNT}\n"
    assert len(counts) == 3 and counts[1] == (len(tokenizer(first)["input_ids"]), ids.shape[1])
    assert "Type /clear" in err


def test_a_chat_shows_its_drafts(chat_folder, monkeypatch, capsys):
    out, *_ = chat(chat_folder, monkeypatch, capsys, "count\n", "--show-drafts", "--drafting", "tree")
    answer = out.partition("\n")[0]
    assert re.sub("\033\\[\\d+m", "", answer) == COUNT and "\033[32m" in answer


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(chat_folder, monkeypatch, capsys):
    add, once = Choice.add, [signal.SIGINT]

    def interrupted(choice, *arguments):
        add(choice, *arguments)
        if once:
            signal.raise_signal(once.pop())

    monkeypatch.setattr(Choice, "add", interrupted)
    out, *_ = chat(chat_folder, monkeypatch, capsys, "count\n/clear\ncount\n")
    assert out == f"one\n{COUNT}\n"


def test_a_chat_keeps_its_help_from_the_model_and_answers_an_unfinished_last_line(chat_folder, monkeypatch, capsys):
    out, _, err = chat(chat_folder, monkeypatch, capsys, "/help\ncount\\\n")
    assert out == f"{COUNT}\n" and "/clear forgets" in err
