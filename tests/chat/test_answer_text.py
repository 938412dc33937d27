"""How an answer begins, how given tokens become its text, and where it ends. No model runs."""

import random
from types import SimpleNamespace

import pytest
from chat_formats import chat_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, GenerationConfig, PreTrainedTokenizerFast

from modeling_tidar.chat.answer import Answer, TextRules
from modeling_tidar.chat.parsers import Parser
from modeling_tidar.chat.sampling import Sampling


def rules_of(tokenizer):
    backbone = SimpleNamespace(config=SimpleNamespace(model_type="llama"))
    return TextRules(SimpleNamespace(generation_config=GenerationConfig(), backbone=backbone), tokenizer)


def written(rules, tokens, stops=(), parser=None):
    answer = Answer(rules, [0], Sampling(len(tokens), 0), parser or Parser(), stops)
    answer.add(tokens)
    assert "".join(content for _, content in answer.pieces) == answer.delta.content
    return answer.delta


@pytest.mark.parametrize("kind", ["byte level", "adds a space", "in Python"])
def test_text_as_it_comes_is_the_whole_text_up_to_its_first_stop(kind):
    tokenizer = ByT5Tokenizer(extra_ids=0) if kind == "in Python" else chat_tokenizer(None, kind == "adds a space")
    rules, draw, words = rules_of(tokenizer), random.Random(0), ["a", " pear", "é", "the oak", " ", "\n\n"]
    for _ in range(200):
        tokens = tokenizer("".join(draw.choices(words, k=12)), add_special_tokens=False)["input_ids"]
        tokens.insert(draw.randrange(len(tokens)), draw.randrange(6, len(tokenizer)))  # It may break a character.
        whole = tokenizer.decode(tokens)
        stops = [whole[(at := draw.randrange(len(whole))) : at + 4], "a pearl"][draw.randrange(2) :]
        assert written(rules, tokens, stops).content == whole.partition(stops[0])[0]


def test_a_byte_fallback_token_that_breaks_a_character_ends_nothing():
    backend = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)} | {"a": 256}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    content = written(
        rules_of(PreTrainedTokenizerFast(tokenizer_object=backend)), [*"é".encode(), 255, 256, 256]
    ).content
    assert content.replace("\ufffd", "") == "éaa"


@pytest.mark.parametrize("is_parsed", [False, True])
@pytest.mark.parametrize(
    ("stops", "content"),
    [([], "a pear4oak"), (["<turn>"], "a pear"), (["r<turn>4"], "a pea"), (["<eot>"], "a pear4"), (["turn"], "a pear")],
)
def test_a_special_token_can_match_a_stop_string_and_is_never_shown(is_parsed, stops, content):
    tokenizer = chat_tokenizer(None)
    tokenizer.response_template = {"start_anchor": "<s>", "fields": {"content": {"close": "<eot>"}}}
    rules, tokens = rules_of(tokenizer), tokenizer("a pear<turn>4<eot>oak", add_special_tokens=False)["input_ids"]
    delta = written(rules, tokens, stops, rules.chat.parser([0]) if is_parsed else None)
    assert (delta.content, delta.finish) == (content, "stop" if stops else "length")


def test_reasoning_that_the_prompt_has_opened_meets_no_stop_string():
    tokenizer = chat_tokenizer(None)
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<body>", "fields": fields}
    rules = rules_of(tokenizer)
    tokens = rules.encode("<turn>a\npear</think>\n\nthe oak\n4")[1:]
    delta = written(rules, tokens, ["\n", "<turn>"], rules.chat.parser(rules.encode("<body><think>")))
    assert (delta.reasoning, delta.content) == ("a\npear", "the oak")


def test_a_prompt_gets_the_start_token_only_if_it_has_none():
    rules = rules_of(chat_tokenizer(None))
    assert [rules.encode(text).count(0) for text in ("a", "<s>a", "<s><s>a", "a<s>")] == [1, 1, 2, 2]
    rules.tokenizer.backend_tokenizer.post_processor = None
    assert [rules.encode(text).count(0) for text in ("a", "<s>a", "<s><s>a")] == [0, 1, 2]
