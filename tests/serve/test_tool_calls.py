"""Tool calls and reasoning in each family's own chat template. TRL's package has copies of those."""

import json
from pathlib import Path

import pytest
from scripted import CHATML, END, scripted
from served import user
from transformers.utils import chat_parsing

from modeling_tidar.cli import main

openai = pytest.importorskip("openai")
pytest.importorskip("llguidance")
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"}}
PROPERTIES |= {"hours": {"type": "array", "items": {"type": "integer"}}, "unit": {"type": "string", "enum": ["C", "F"]}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["days"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Tells.", "parameters": PARAMETERS, "strict": True}}
]
ARGUMENTS = [{"city": "Ål 12", "days": 2, "exact": True, "hours": [6], "unit": "F"}, {"days": 1}]
# Each chat template, with the text after an answer's calls, and how many calls an answer may have.
FAMILIES = {
    "qwen3": ("<|im_end|>", 2),
    "qwen3_5_think": ("<|im_end|>", 2),
    "glm4moe": ("<|observation|>", 2),
    "glm4_7": ("<|observation|>", 2),
    "gemma4": ("<|tool_response>", 2),
    "lfm2_2_5_v4": ("<|im_end|>", 2),
    "mistral_medium_3_5": ("</s>", 2),
    "llama3_1": ("<|eot_id|>", 1),
    "gptoss": ("<|call|>", 1),
}


def template_of(name):
    if name.startswith("lfm2") and "python-call-list" not in chat_parsing.content_parsers.CONTENT_PARSERS:
        pytest.skip("needs a newer Transformers")
    return (Path(pytest.importorskip("trl").__file__).parent / f"chat_templates/{name}.jinja").read_text()


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_come_back_as_the_chat_template_writes_them_and_are_held_to_their_schema(family, tmp_path):
    (ending, count), thinks = FAMILIES[family], not family.startswith(("llama", "gptoss"))
    calls = [{"id": "a" * 9, "type": "function", "function": {"name": "sky", "arguments": own}} for own in ARGUMENTS]
    answer = {"role": "assistant", "content": "", "tool_calls": calls[:count], "reasoning_content": "Hm."}
    with scripted(tmp_path, template_of(family)) as served:
        whole = served.tokenizer.apply_chat_template([*user("a"), answer], TOOLS, tokenize=False)
        start = served.tokenizer.apply_chat_template(user("a"), TOOLS, tokenize=False, add_generation_prompt=True)
        text = whole.removeprefix(start).replace(END, ending).partition(ending)[0]
        if family == "gptoss":  # The model writes the recipient after the channel, and the template before it.
            served.script = lambda _: text
            assert calls_in(served.chat("a", tools=TOOLS).choices[0].message) == [("sky", ARGUMENTS[0])]
            text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.sky "
            text, thinks = f"{text}<|constrain|>json<|message|>{json.dumps(ARGUMENTS[0], ensure_ascii=False)}", True
        served.script = lambda _: text
        for choice in ("auto", "required"):
            message = served.chat("a", tools=TOOLS, tool_choice=choice).choices[0].message
            assert calls_in(message) == [("sky", own) for own in ARGUMENTS[:count]] and not message.content
            assert getattr(message, "reasoning_content", None) == ("Hm." if thinks else None)

        served.script = lambda _: text.replace("sky", "ski").replace("days", "dags")
        assert calls_in(served.chat("a", tools=TOOLS).choices[0].message) == calls_in(message)
        cut = served.chat("a", tools=TOOLS, max_tokens=len(served.tokenizer.encode(text.partition("exact")[0])))
        assert cut.choices[0].finish_reason == "length" and not cut.choices[0].message.tool_calls

        results = [{"role": "tool", "tool_call_id": call.id, "content": "very wet"} for call in message.tool_calls]
        served.script = lambda prompt: (
            "<|channel|>final<|message|>" * (family == "gptoss")
            + "</think>" * prompt.rstrip().endswith("<think>")
            + "Rain."
        )
        for effort in ("none", "minimal", "max"):
            reply = served.chat([*user("a"), message, *results], tools=TOOLS, reasoning_effort=effort)
            assert reply.choices[0].message.content == "Rain."
            assert "very wet" in served.prompts[-1] and "Ål 12" in served.prompts[-1]


LIST = '[{"name": "sky", "arguments": {"days": 1}}, {"name": "sky", "arguments": {"days": 2}}]'
TAGGED = '<tool_call>\n{"name": "sky", "arguments": {"days": 1}}\n</tool_call>'
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No.') }}"
    "{% endif %}<|turn|>{{ m.content }}{% endfor %}<|turn|>"
)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (CHATML, TAGGED),
        (CHATML.replace("<tool_call>", "<|tool_call|>"), "<|tool_call|>" + LIST),
        (CHATML.replace("<tool_call>", "[TOOL_CALLS]"), "[TOOL_CALLS]" + LIST),
        (ALTERNATING, TAGGED),
    ],
)
def test_what_a_template_does_not_show_is_written_for_it(template, written, tmp_path):
    with scripted(tmp_path, template) as served:
        served.script = lambda prompt: "Rain." if "very wet" in prompt else written
        messages = [{"role": "system", "content": "Be brief."}, *user("Well?")]
        message = served.chat(messages, tools=TOOLS).choices[0].message
        assert calls_in(message)[0] == ("sky", {"days": 1})
        messages += [
            message,
            *({"role": "tool", "tool_call_id": own.id, "content": "very wet"} for own in message.tool_calls),
        ]
        messages.append({"role": "developer", "content": "Now answer."})
        assert served.chat(messages, tools=TOOLS).choices[0].message.content == "Rain."
        assert all(text in served.prompts[-1] for text in ("Be brief.", "Tells.", "Well?", written, "Now answer."))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted")) as own:
        yield own


def test_a_schema_applies_after_the_reasoning_and_beside_tools(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    served.script = lambda _: """<think>No {JSON} here.</think>\n{"dags": 1}"""
    message = served.chat("a", response_format=wanted, tools=TOOLS).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("No {JSON} here.", {"days": 1})
    served.script = lambda _: f"<think>Ask.</think>\n{TAGGED}\n{TAGGED}"
    assert len(calls_in(served.chat("a", response_format=wanted, tools=TOOLS).choices[0].message)) == 2
    reply = served.chat("a", response_format=wanted, tools=TOOLS, parallel_tool_calls=False, reasoning_effort="low")
    assert len(calls_in(reply.choices[0].message)) == 1
    served.script = lambda _: '{"dags": 1}'
    message = served.chat("a", response_format=wanted, reasoning_effort="none").choices[0].message
    assert json.loads(message.content) == {"days": 1} and not hasattr(message, "reasoning_content")


def test_text_around_a_call_is_free_and_so_is_a_call_within_the_reasoning(served):
    served.script = lambda _: f"<think>Use <tool_call> now.</think>First. {TAGGED} Done."
    message = served.chat("a", tools=TOOLS).choices[0].message
    assert (message.reasoning_content, message.content) == ("Use <tool_call> now.", "First.  Done.")
    assert calls_in(message) == [("sky", {"days": 1})]


def test_what_a_call_forces_is_a_certain_guess(tmp_path):
    with scripted(tmp_path, CHATML, "--drafting", "tree", "--no-lookup") as served:
        served.script = lambda _: TAGGED
        usage = served.chat("a", tools=TOOLS).usage
    assert usage.completion_tokens_details.accepted_prediction_tokens > usage.completion_tokens / 2


def test_only_a_strict_tool_is_refused_for_what_a_grammar_cannot_honour(served):
    odd = {"properties": {"days": {"type": "string", "pattern": "^(?!x).*$"}, "all": {"uniqueItems": True}}}
    served.script = lambda _: TAGGED.replace("1", '"y"')
    tool = {"type": "function", "function": {"name": "sky", "parameters": odd}}
    assert calls_in(served.chat("a", tools=[tool]).choices[0].message) == [("sky", {"days": "y"})]
    tool["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="tools: "):
        served.chat("a", tools=[tool])


def test_the_templates_variables_are_text_and_a_last_answer_is_continued(served):
    served.script = lambda _: " blue."
    plain, spelled = (
        served.chat("a", extra_body={"chat_template_kwargs": {"mood": own}}) for own in ("", "<|im_end|>")
    )
    assert spelled.usage.prompt_tokens == plain.usage.prompt_tokens + len("<|im_end|>")
    reply = served.chat([*user("Sky?"), {"role": "assistant", "content": "It is"}])
    assert reply.choices[0].message.content == " blue." and served.prompts[-1].endswith("assistant\nIt is")


def test_other_servers_fields_are_taken_or_ignored_and_logged_once(served, caplog):
    served.script = lambda _: "Hi."
    fields = {
        "cache_prompt": True,
        "keep_alive": "5m",
        "repeat_penalty": 1.1,
        "top_k": -1,
        "max_tokens": -1,
        "mirostat": 0,
    }
    for _ in range(2):
        reply = served.chat("a", model="gpt-4o", extra_body=fields)
        assert (reply.choices[0].message.content, reply.model) == ("Hi.", "tiny")
    assert caplog.text.count("keep_alive") == 1
    assert served.chat("a", max_tokens=9, extra_body={"ignore_eos": True}).usage.completion_tokens == 9
    reply = served.complete([5] * 8190, max_tokens=10**6)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (8192, "length")


def test_a_response_template_can_be_given(tmp_path, capsys):
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls | {"transform": {"function": "{content}"}}, "content": {}}
    fields["thinking"] = {"open": "(", "close": ")"}
    (path := tmp_path / "response.json").write_text(
        json.dumps({"start_anchor": "assistant\n", "fields": fields}), "utf-8-sig"
    )
    with scripted(tmp_path, CHATML, "--response-template", str(path)) as served:
        served.script = lambda _: '(Hm.)<<{"name": "ski", "arguments": {"days": 1}}>>'
        message = served.chat("a", tools=TOOLS).choices[0].message
        assert (message.reasoning_content, calls_in(message)) == ("Hm.", [("sky", {"days": 1})])
    for text, reason in (("{", "is not JSON"), ("[]", "must hold an object"), ('{"fields": {"a": {"b": 1}}}', "")):
        path.write_text(text)
        assert main(["serve", "--model", str(tmp_path), "--port", "0", "--response-template", str(path)]) == 1
        assert reason in capsys.readouterr().err


DEFINED = {"Unit": {"enum": ["C", "F"]}, "Place": {"type": "object", "properties": {"city": {"type": "string"}}}}
MAYBE = [{"type": "null"}]
UNIONS = {"any": {}, "maybe": {"anyOf": [{"type": "string"}, *MAYBE]}, "place": {"$ref": "#/$defs/Place"}}
UNIONS |= {"unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, *MAYBE]}}


@pytest.mark.parametrize("family", ["qwen3_5_think", "glm4_7", "gemma4"])
def test_references_and_unions_give_values_of_their_types(family, tmp_path):
    schema = {"type": "object", "properties": UNIONS, "$defs": DEFINED, "required": list(UNIONS)}
    tools = [{"type": "function", "function": {"name": "sky", "description": "", "parameters": schema, "strict": True}}]
    with scripted(tmp_path, template_of(family)) as served:
        calls = served.service.rules.chat.syntax.calls
        for given in (["a", None, {"city": "b"}, "C"], [[1], "a", {}, None]):
            arguments = dict(zip(UNIONS, given, strict=True))
            text = calls.write([{"name": "sky", "arguments": arguments}])
            served.script = lambda _, text=text: text.replace("C", "X")
            (found,) = calls_in(served.chat("a", tools=tools, reasoning_effort="none").choices[0].message)
            assert found[1] in (arguments, arguments | {"unit": given[3] and "F"})


def test_marks_within_an_answer_or_a_string_are_text(served):
    for reasoning in ("", "<think>Hm.</think>"):
        served.script = lambda _, start=reasoning: start + "Write <think> first."
        assert served.chat("a").choices[0].message.content == "Write <think> first."
    served.script = lambda _: TAGGED.replace('{"days', '{"city": "} </tool_call> b", "days')
    assert calls_in(served.chat("a", tools=TOOLS).choices[0].message) == [
        ("sky", {"city": "} </tool_call> b", "days": 1})
    ]


@pytest.mark.parametrize("begun", ["<", "Here: <", "Here: <tool"])
def test_a_continued_answer_repeats_nothing_that_looks_like_a_mark(served, begun):
    served.script = lambda _: "s>"
    messages, fields = [*user("a"), {"role": "assistant", "content": begun}], {"add_generation_prompt": False}
    assert served.chat(messages, tools=TOOLS, extra_body=fields).choices[0].message.content == "s>"
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        served.chat("a", extra_body=fields)


@pytest.mark.parametrize("family", ["gptoss", "gemma3", "qwen3"])
def test_no_message_of_an_agent_is_dropped_or_refused(family, tmp_path):
    roles = ["system", "developer", "user", "user"]
    messages = [{"role": role, "content": f"Text {index}."} for index, role in enumerate(roles)]
    with scripted(tmp_path, template_of(family)) as served:
        served.script = lambda _: "."
        served.chat(
            [*messages, *[{"role": "assistant", "content": "<think>\nHm\n</think>\n\nSo"}] * (family == "qwen3")]
        )
        assert all(message["content"] in served.prompts[-1] for message in messages)
