"""What a model has written reaches the client unchanged, and what clients ask for besides."""

import contextlib
import json
import subprocess

import pytest
from call_formats import TEMPLATES, UNREADABLE
from scripted import CHATML, scripted
from served import user

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
pytest.importorskip("llguidance")
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
QUOTE = '<|"|>'


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Returns the server for a kind of template. One runs at a time, since a script is global."""
    with contextlib.ExitStack() as stack:
        running = {}

        def server(kind):
            if kind not in running:
                stack.close()
                running.clear()
                running[kind] = stack.enter_context(scripted(tmp_path_factory.mktemp("model"), TEMPLATES[kind]))
            return running[kind]

        yield server


def tool(properties, name="act", strict=False, **more):
    parameters = {"type": "object", "properties": properties} | more
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def answer(served, written, *tools, **fields):
    """Returns the arguments of the calls in an answer, and its message."""
    served.script = lambda _: written
    message = served.chat("a", tools=list(tools), max_tokens=400, **fields).choices[0].message
    return [json.loads(call.function.arguments) for call in message.tool_calls or ()], message


def xml(**arguments):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=act>\n{inside}</function>\n</tool_call>"


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_whole_and_in_any_order(servers, strict):
    text = "<parameters>\n  <parameter key=\"host\">db</parameter>\n</parameter>\n</parameters>.split('</think>')"
    arguments = {"file": text, "count": 20, "start": 100, "colour": "red"}
    properties = {"start": NUMBER, "count": NUMBER, "file": TEXT}
    act = tool(properties, strict=strict, required=["start", "file"], additionalProperties=TEXT)
    assert answer(servers("xml"), "</think>" + xml(**arguments), act)[0] == [arguments]


def test_a_string_stays_whole_where_the_model_then_breaks_the_schema(servers):
    served, closed = servers("xml"), {"strict": True, "additionalProperties": False}
    one_more = xml(file="a") + "\n<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>"
    one_more = one_more.replace("\n</tool_call>", "", 1)
    act = tool({"file": TEXT, "count": NUMBER}, required=["file", "count"], **closed)
    assert answer(served, "</think>" + one_more, act)[0] == [{"file": "a", "count": 3}]
    one_less = xml(file="a").replace("</function>", "<parameter=</function>")
    assert answer(served, "</think>" + one_less, tool({"file": TEXT}, **closed))[0] == [{"file": "a"}]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_ends_unclosed_reasoning_counts_and_one_within_it_does_not(servers, choice):
    served, act = servers("xml"), tool({"file": TEXT}, required=["file"])
    calls, message = answer(served, f"I need it.\n\n{xml(file='a')}\n{xml(file='b')}\n", act, tool_choice=choice)
    assert (calls, message.reasoning_content, message.content) == ([{"file": "a"}, {"file": "b"}], "I need it.", None)
    thought = f"Not <tool_call> alone, nor {xml(file='a')}"
    calls, message = answer(served, f"{thought}</think>{xml(file='b')}", act, tool_choice=choice)
    assert (calls, message.reasoning_content) == ([{"file": "b"}], thought)


def test_an_invalid_call_cannot_end_unclosed_reasoning(servers):
    served, act = servers("xml"), tool({"count": NUMBER}, strict=True)
    served.script = lambda _: xml(count="many")
    choice = served.chat("a", tools=[act], max_tokens=99).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_only_what_the_request_allows_counts_among_the_calls_that_end_unclosed_reasoning(servers):
    served, act = servers("xml"), tool({"count": NUMBER}, strict=True, additionalProperties=False)
    named = {"tool_choice": {"type": "function", "function": {"name": "act"}}}
    for thought, fields in [
        (xml(path="x"), {}),
        (xml().replace("=act", "=remove"), named | {"parallel_tool_calls": False}),
        (xml(count=2), named),
    ]:
        calls, message = answer(served, f"{thought}\n{xml(count=3)}", act, tool({}, "remove"), **fields)
        assert (calls, message.reasoning_content) == ([{"count": 3}], thought)


def test_a_call_in_reasoning_stays_a_thought_where_the_answer_is_cut_after_it(servers):
    served, thought = servers("xml"), xml(count=3)
    served.script = lambda _: thought
    length = served.chat("a", tools=[tool({})], max_tokens=400).usage.completion_tokens
    message = served.chat("a", tools=[tool({})], max_tokens=length - 1).choices[0].message
    assert (message.tool_calls, message.reasoning_content) == (None, thought)


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("xml", "</think><tool_call><function=act><parameter=files>['a']</parameter></function></tool_call>"),
        ("json", '<tool_call>{"name":"act","arguments":{"files":["a"]}}</tool_call>'),
        ("json", f"<tool_call>\n{json.dumps({'name': 'act', 'arguments': {'files': ['a']}}, indent=4)}\n</tool_call>"),
        ("json", '<tool_call>\n{"name": "act", "arguments": {"files": ["\\u0061"]}}\n</tool_call>'),
        ("json list", '[TOOL_CALLS] [{"name": "act", "arguments": {"files": ["a"]}}]'),
        ("bare json", '{"type": "function", "name": "act", "parameters": {"files": ["a"]}}'),
        ("bare json", '<|python_tag|>{"name": "act", "parameters": {"files": ["a"]}}'),
        ("channels", '<|channel|>commentary to=functions.act <|constrain|>json<|message|>{"files":["a"]}'),
        ("channels", ' to=functions.act<|channel|>analysis json<|message|>{"files":["a"]}'),
        ("python", '<|tool_call_start|>[act(files=["a"])]<|tool_call_end|>'),
        ("quoted by a tag", f"<|tool_call>call:act{{files:[{QUOTE}a{QUOTE}]}}<tool_call|>"),
    ],
)
def test_what_models_write_in_the_place_of_their_templates_way_is_read(servers, kind, written):
    calls, message = answer(servers(kind), written, tool({"files": {"type": "array", "items": TEXT}}, strict=True))
    assert (calls, message.content) == ([{"files": ["a"]}], None)


def test_a_preamble_comes_apart_from_reasoning_and_the_call(servers):
    parts = ["analysis<|message|>Hm.", "commentary<|message|>I look.", "commentary to=functions.act<|message|>{}"]
    written = "<|end|><|start|>assistant".join("<|channel|>" + part for part in parts)
    calls, message = answer(servers("channels"), written, tool({}))
    assert (calls, message.reasoning_content, message.content) == ([{}], "Hm.", "I look.")


def test_a_final_channel_may_name_its_format(servers):
    _, message = answer(servers("channels"), '<|channel|>final <|constrain|>json<|message|>{"a":1}', tool({}))
    assert message.content == '{"a":1}'


def test_json_keeps_the_added_tokens_in_its_strings(servers):
    served, text = servers("json"), json.dumps({"a": "</think> <tool_call> <|im_start|>"})
    served.script = lambda _: text
    assert served.chat("a", response_format={"type": "json_object"}).choices[0].message.content == text


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_to_one_of_1024_tools_is_held_to_its_schema(servers, strict):
    served = servers("json")
    tools = [
        tool({f"key_{index}": NUMBER, "text": TEXT}, f"act_{index}", strict, additionalProperties=False)
        for index in range(1024)
    ]
    written = '<tool_call>\n{"name": "act_1000", "arguments": {"kez_1000": 1}}\n</tool_call>'
    short = {"chat_template_kwargs": {"hides_tools": True}}  # The tiny model has no room for them.
    assert answer(served, written, *tools, extra_body=short)[0] == [{"key_1000": 1}]
    with pytest.raises(openai.BadRequestError, match="1024"):
        served.chat("a", tools=[*tools, tools[0]])


def test_what_anthropics_clients_ask(servers):
    served = servers("json")
    served.script = lambda _: "Fine."
    client = anthropic.Anthropic(base_url=served.url, api_key="none")
    found = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "tool_reference", "tool_name": "zq"}]}
    messages = [
        *user("go"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "find", "input": {}}]},
        *user([found]),
    ]
    fields = {"model": "any", "system": "Be brief.", "tools": [{"name": "find", "input_schema": {"type": "object"}}]}
    reply = client.messages.create(messages=messages, max_tokens=9, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Fine.", "end_turn", None)
    assert "zq" in served.prompts[-1]
    count = client.messages.count_tokens(messages=messages, **fields).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert 0 < client.messages.count_tokens(messages=user("a" * 99_000), model="any").input_tokens - 99_000 < 99
    assert served.http.post("/v1/messages/count_tokens", json={}).json()["type"] == "error"
    card = served.http.get("/v1/models").json()["data"][0]
    assert card["max_model_len"] == card["context_length"] == card["max_input_tokens"] == 8192


def test_a_schemas_trial_is_remembered_for_each_owner_apart(servers, monkeypatch):
    served, run, trials = servers("json"), subprocess.run, []
    monkeypatch.setattr(subprocess, "run", lambda *given, **more: trials.append(given) or run(*given, **more))
    counts = []
    for fields in ({"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"user": "a"}):
        answer(served, "Hi.", tool({"secret": TEXT}), extra_body=fields)
        counts.append(len(trials))
    assert counts == [1, 1, 2, 3]


def test_no_think_is_the_default_for_requests_that_do_not_ask(tmp_path):
    with scripted(tmp_path, CHATML, "--no-think") as served:
        for fields in ({}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}):
            served.chat("a", extra_body=fields)
        served.client.responses.create(model="any", input="a")
        assert [prompt.endswith("</think>") for prompt in served.prompts] == [True, False, False, True]


def test_tools_get_a_400_where_calls_cannot_be_read(tmp_path, capsys):
    with scripted(tmp_path, UNREADABLE) as served:
        assert "tools will be refused" in capsys.readouterr().err
        with pytest.raises(openai.BadRequestError, match="tool calls cannot be read"):
            served.chat("a", tools=[tool({})])
        assert served.chat("a").choices[0].message.content == "Hello."
