"""What a chat template writes as a call, the grammar allows and the parser gets back. No model runs."""

import ast
import contextlib
import functools
import json
import os
import random
import re
from pathlib import Path

import pytest
import torch
from call_formats import TEMPLATES, UNREADABLE
from random_calls import RandomCalls
from scripted import END, byte_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

pytest.importorskip("llguidance")
from modeling_tidar.chat.call_grammar import Tool
from modeling_tidar.chat.constraint import Constraint
from modeling_tidar.chat.format import ChatFormat
from modeling_tidar.chat.grammars import Grammars, Trials
from modeling_tidar.chat.probe import Probe
from modeling_tidar.chat.scanner import Place
from modeling_tidar.chat.vocabulary import Vocabulary

NAMES = ["get", "get_all", "mcp__a-b.c"]
QUESTION = {"role": "user", "content": "Well?"}
# Where the real models stop. Their generation configs say so, and their chat templates do not.
REAL_ENDS = [
    *["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|end_of_msg|>", "[e~["],
    *["<end_of_sentence>", "<sep>", "<SPECIAL_12>", "<\uff5cend▁of▁sentence\uff5c>", "<turn|>", "<|tool_response>"],
    *["<|end_of_text|>", "<|role_end|>", "<|call|>", "<|return|>", "<|eot|>", "</assistant>", "<|ifm|im_end|>"],
    "<|content_model_end_sampling|>",
]


class Model:
    """A template's format and grammars, with a tokenizer of bytes and tags."""

    def __init__(self, source, ends=()):
        self.tokenizer = byte_tokenizer(source)
        self.ends = [END, *(end for end in ends if end in source)]
        self.tokenizer.add_tokens(self.ends, special_tokens=True)
        end_tokens = self.tokenizer.convert_tokens_to_ids(self.ends)
        self.format = ChatFormat(self.tokenizer, end_tokens)
        self.syntax, self.probe = self.format.syntax, Probe(self.format.template)
        self.vocabulary = Vocabulary(self.tokenizer, len(self.tokenizer), end_tokens)
        self.grammars = Grammars(self.vocabulary, Trials(), None, self.syntax)
        self.prompt_text = self.format.template.render_unescaped([QUESTION], self.probe.tools, opens=True)
        self.prompt = self.tokenizer.encode(self.prompt_text)
        self.place = self.format.parser(self.prompt, {"a": {}}).place

    def written(self, calls, content=""):
        """Returns what the template writes for calls after its generation prompt, with any reasoning closed."""
        listed = [
            {"id": f"callid00{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        answer = self.probe.shaped(
            {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})
        )
        whole = self.format.template.render_unescaped([QUESTION, answer], self.probe.tools, opens=False)
        whole, prompt = (text.partition("Well?")[2] for text in (whole, self.prompt_text))
        shared = next(prompt[:end] for end in range(len(prompt), -1, -1) if whole.startswith(prompt[:end]))
        text = whole.removeprefix(re.sub(r"<[^<>]*\Z", "", shared))
        if self.syntax.reasoning:
            opening, closing = self.syntax.reasoning
            text = re.sub(rf"\A\s*({re.escape(opening)})?\s*({re.escape(closing)})?", "", text)
            text = f"Hm.{closing}{text}" if self.place is Place.REASONING else text
        # Command R+ follows calls with a new turn, without having ended theirs. Others end turns with no end token.
        text = re.split("|".join(map(re.escape, [*self.ends, "<|START_OF_TURN_TOKEN|>"])), text)[0].rstrip()
        return text.removesuffix(self.turn_end)

    def barred(self, rules, text):
        """Returns the rest of an answer from the first token that its grammars bar, if there is one."""
        ids = torch.tensor([self.tokenizer.encode(text + END)])
        constraint, scores = Constraint(rules, 0), torch.zeros(1, len(self.tokenizer))
        for length, token in enumerate(ids[0]):
            if constraint(ids[:, :length], scores)[0, token].isinf():
                return self.tokenizer.decode(ids[0, length:])
        return None

    def parsed(self, text, tools, draw):
        """Returns the calls and the content in a text, which the parser gets in random pieces."""
        parser = self.format.parser(self.prompt, {name: tool.parameters for name, tool in tools.items()})
        cuts = sorted(draw.sample(range(len(text)), draw.choice([0, len(text) // 8, len(text)])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        parts = [*(part for piece in pieces for part in parser.feed(piece)), *parser.end()]
        calls = [(part.name, json.loads(part.text)) for part in parts if part.kind == "call"]
        return calls, "".join(part.text for part in parts if part.kind in ("content", "unparsed")).strip()

    def is_spelled(self, text, may_be_other):
        """False for the strings that docs/agents.md lists as ambiguous."""
        style = self.syntax.calls.arguments
        if style.quote_tag:
            return style.quote not in text
        if style.quote:
            return self.escapes or not {*text} & {"'", '"', "\\"}
        ending = text + style.after_value
        is_wrapped = style.wrapper[0] and text.startswith(style.wrapper[0])
        return not (is_wrapped or re.search("|".join(style.string_ends), ending) or (may_be_other and is_value(text)))

    @property
    def turn_end(self):
        text = self.probe.after_question([{"role": "assistant", "content": "Some text."}])
        return text.partition("Some text.")[2].strip()

    def keeps(self, text):
        """False if the text ends an answer, or the template changes it."""
        return f"zq{text}qz" in self.written([("get", {"a": f"zq{text}qz"})]).replace('\\"', '"')

    @functools.cached_property
    def escapes(self):
        return "a\\\\b" in self.written([("get", {"a": "a\\b"})])


def is_value(text):
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            read(text.strip().replace("\\", ""))
            return True
    return bool(re.match(r"""\s*[\[{"']""", text))


def same(calls):
    """Python takes 1 for True."""
    return json.dumps(calls, sort_keys=True)


def check_round_trips(model, rounds):
    draw, syntax = random.Random(0), model.syntax.calls
    # Some templates change these themselves, as by indenting after a line separator.
    marks = [mark for mark in [*sorted(model.tokenizer.get_added_vocab()), "\u2028"] if model.keeps(mark)]
    random_calls = RandomCalls(draw, [*marks, syntax.openings[0], syntax.closings[0]], model.is_spelled)
    for number in range(rounds):
        drawn = {name: random_calls.tool() for name in NAMES}
        tools = {name: Tool(schema, is_strict=number % 3 == 0) for name, (schema, _) in drawn.items()}
        if number % 2:
            rules = model.grammars.for_answer(None, tools, True, model.place, may_reason=True)
        else:
            rules = model.grammars.for_free_calls(tools, True, model.place)
        calls = [(name, arguments) for name, (_, arguments) in drawn.items()]
        for some in [calls[:2], calls[2:]] if syntax.joints else [[call] for call in calls]:
            text = model.written(some)
            line_end = "\n" if syntax.are_separate and number == 1 else ""
            assert model.barred(rules, text + line_end) is None, (text, tools)
            found, content = model.parsed(text, tools, draw)
            assert (same(found), content) == (same(some), ""), text
    tools = {"get": Tool({"type": "object", "properties": {"days": {"type": "integer"}}}, is_strict=True)}
    rules = model.grammars.for_free_calls(tools, True, model.place)
    assert "7qq" not in model.barred(rules, model.written([("get", {"days": 77})]).replace("77", "7qq"))
    text = model.written([], "Some text.")
    assert model.barred(rules, text) is None and model.parsed(text, tools, draw) == ([], "Some text.")


@pytest.mark.parametrize("kind", TEMPLATES)
def test_random_calls_are_allowed_and_come_back_equal(kind):
    model = Model(TEMPLATES[kind])
    assert model.probe.shows_calls and not model.format.refusal
    check_round_trips(model, rounds=4)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_past_calls_are_written_as_the_template_would(kind):
    model, arguments = Model(TEMPLATES[kind]), {"a": "b <c>", "list": [1], "n": 2, "yes": True}
    text = model.syntax.calls.write([{"name": "get", "arguments": arguments}])
    thought = f"Hm.{model.syntax.reasoning[1]}" if model.place is Place.REASONING else ""
    assert model.parsed(thought + text, {"get": Tool({})}, random.Random(0)) == ([("get", arguments)], "")
    if kind not in ("json list", "channels", "python"):  # Where models depart from their templates, we follow them.
        assert model.written([("get", arguments)]).endswith(text)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(kind):
    """The answers are random, but for a liking for the marks and signs that bring them to an end."""
    validate = pytest.importorskip("jsonschema").validate
    model, draw = Model(TEMPLATES[kind]), random.Random(0)
    pair = {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 9}, "minItems": 1, "maxItems": 2}
    inner = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
    properties = {"a": {"type": "string"}, "b": pair, "c": {"enum": ["u", 1, None]}, "d": {"type": "string"}}
    properties["e"] = inner | {"additionalProperties": False}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": False}
    tools = {"get": Tool(schema, is_strict=True)}
    rules = model.grammars.for_answer(None, tools, False, Place.START, may_reason=False)
    style, scores = model.syntax.calls.arguments, torch.zeros(1, len(model.tokenizer))
    endings = [style.quote or style.after_value + mark for mark in (style.end, style.before_key)]
    for _ in range(12):
        constraint, tokens, liked = Constraint(rules, 0), [], []
        while model.tokenizer.eos_token_id not in tokens:
            allowed = (
                constraint(torch.tensor([tokens], dtype=torch.long), scores)[0].isfinite().nonzero()[:, 0].tolist()
            )
            if len(allowed) > 150 and not liked:  # It is within a string.
                liked = model.tokenizer.encode(draw.choice(["z", '"', "'", *endings]))
            tokens.append(liked.pop(0) if liked and liked[0] in allowed else draw.choice(allowed))
        thought = model.syntax.reasoning[1] if model.place is Place.REASONING else ""
        text = thought + model.tokenizer.decode(tokens[:-1])
        ((_, arguments),), content = model.parsed(text, tools, draw)
        validate(arguments, schema)
        assert not content


@pytest.mark.parametrize("kind", ["xml", "tagged keys", "xml with cdata"])
def test_each_value_of_an_enum_is_allowed_though_it_starts_like_another_or_like_a_mark(kind):
    model, values = (
        Model(TEMPLATES[kind]),
        ["", "\n", " a", "a", "a</b>", "</param>", "<", "nul", "null<", "4\n<", 4, None],
    )
    tools = {"get": Tool({"type": "object", "properties": {"a": {"enum": values}}}, is_strict=True)}
    rules = model.grammars.for_free_calls(tools, True, model.place)
    for value in values:
        text = model.written(calls := [("get", {"a": value})])
        assert model.barred(rules, text) is None and model.parsed(text, tools, random.Random(0)) == (calls, "")


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_string_that_fits_two_objects_of_a_union_leaves_both_open(kind):
    model = Model(TEMPLATES[kind])
    texts = {"type": "object", "additionalProperties": {"type": "string"}}
    mixed = {"type": "object", "properties": {"unit": {"enum": ["C"]}, "x": {"type": "integer"}}}
    tools = {"get": Tool({"type": "object", "properties": {"a": {"anyOf": [texts, mixed]}}}, is_strict=True)}
    text = model.written([("get", {"a": {"unit": "C", "x": 1}})])
    assert model.barred(model.grammars.for_free_calls(tools, True, model.place), text) is None


def check_call(model, properties, arguments, name="get"):
    tools = {name: Tool({"type": "object", "properties": properties}, is_strict=True)}
    rules, text = model.grammars.for_free_calls(tools, True, model.place), model.written([(name, arguments)])
    assert model.barred(rules, text) is None
    assert model.parsed(text, tools, random.Random(0)) == ([(name, arguments)], "")
    return rules, text


@pytest.mark.parametrize("properties", [{}, {"key700": {"type": "integer"}}])
def test_an_object_may_have_very_many_keys(properties):
    check_call(Model(TEMPLATES["json"]), properties, {f"key{index}": 1 for index in range(1200)})


@pytest.mark.parametrize("kind", ["json", "xml"])
def test_a_whole_number_has_two_spellings_and_no_number_is_infinite(kind):
    model, properties = Model(TEMPLATES[kind]), {"a": {"enum": [1.0, 0.5]}, "b": {"enum": [2]}, "c": {"type": "number"}}
    rules, text = check_call(model, properties, {"a": 1, "b": 2.0, "c": 1e308})
    assert model.barred(rules, text.replace("e+308", "e+400"))


def test_a_mark_is_not_the_start_of_a_longer_word():
    named = "{% if m.content %}all\n{{ m.content }}{% endif %}{% for c in m.tool_calls or [] %}"
    named += "{{ '>>>' if m.content or not loop.first }}{{ c.function.name }}\n{{ c.function.arguments | tojson }}"
    source = "{% for m in messages %}{{ m.role }}:>>>" + named + "{% endfor %}{{ eos_token }}{% endfor %}"
    check_call(Model(source + "{{ 'assistant:>>>' if add_generation_prompt }}"), {}, {"a": 1}, "allow")
    model, text = Model(TEMPLATES["xml with cdata"]), "#include <functional>"
    assert model.syntax.calls.openings[0].startswith("<function ")
    rules, _ = check_call(model, {}, {"a": "b"})
    assert model.barred(rules, model.written([], text)) is None


def test_a_template_may_write_the_arguments_before_the_name():
    call = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson(sort_keys=true) }}</call>{% endfor %}"
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + call + "{{ eos_token }}{% endfor %}"
    model, tools = Model(turns + "{{ 'assistant:' if add_generation_prompt }}"), {"get": Tool({})}
    rules = model.grammars.for_free_calls(tools, True, model.place)
    text = '<call>{"name": "get", "arguments": {"a": 1}}</call>'
    assert model.barred(rules, text) is None
    assert model.parsed(text, tools, random.Random(0)) == ([("get", {"a": 1})], "")


def test_a_tokenizers_ids_may_have_a_gap():
    saved = json.loads(byte_tokenizer(TEMPLATES["json"]).backend_tokenizer.to_str())
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]} | {END: 999}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(saved)), eos_token=END)
    assert len(tokenizer) < tokenizer.eos_token_id == 999
    assert Vocabulary(tokenizer, 1024, [999]).bytes_of(999) == END.encode()


def test_a_template_whose_calls_do_not_come_back_is_refused():
    assert "does not come back whole" in Model(UNREADABLE).format.refusal


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_the_real_templates_pass_or_are_refused():
    passed, refused, failed = [], [], {}
    for path in sorted(Path(os.environ["LLAMA_CPP_SOURCE"], "models/templates").glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        if "tool_calls" not in source:
            continue
        try:
            model = Model(source, REAL_ENDS)
        except ValueError:
            refused.append(path.stem)
            continue
        if model.format.refusal:
            refused.append(path.stem)
        elif model.probe.shows_calls:
            try:
                check_round_trips(model, rounds=6)
                passed.append(path.stem)
            except Exception as error:
                failed[path.stem] = str(error)[:900]
    print(f"{len(passed)} templates have passed, and these are refused: {refused}", *failed.items(), sep="\n\n")
    assert not failed and len(passed) >= 52
