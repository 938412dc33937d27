"""The real clients, with their default settings, through a tool loop. And the requests of Codex and Claude Code."""

import asyncio
import json
import time

import pydantic
import pytest
from scripted import scripted

openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
pytest.importorskip("llguidance")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANSWER = '{"rains": true}'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def weather(prompt):
    thought = "" if prompt.endswith("</think>") else "<think>Hm.</think>"
    if "wet in Oslo" in prompt and "wet in Rome" in prompt:
        return thought + (call("final_result", rains=True) if "final_result" in prompt else ANSWER)
    return f"{thought}{call('sky', city='Oslo')}\n{call('sky', city='Rome')}"


def sky(city: str) -> str:
    """Tells the weather."""
    return f"wet in {city}"


class Forecast(pydantic.BaseModel):
    rains: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted")) as own:
        yield own


@pytest.fixture
def served(server, monkeypatch):
    for maker, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", "none")
    server.script = weather
    return server


@pytest.mark.parametrize("streams", [False, True])
def test_openais_responses(served, streams):
    client, items = openai.OpenAI(), [{"role": "user", "content": "Rain?"}]

    def respond():
        fields = {"model": "any", "input": items, "tools": [{"type": "function", "name": "sky", "parameters": CITY}]}
        if not streams:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response()

    first = respond()
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    assert first.output[0].content[0].text == "Hm."
    items += first.output
    for item in first.output[1:]:
        items.append(
            {"type": "function_call_output", "call_id": item.call_id, "output": sky(**json.loads(item.arguments))}
        )
    assert (second := respond()).output_text == ANSWER and second.usage.input_tokens_details.cached_tokens > 100
    assert served.prompts[-1].count("<|im_start|>assistant") == 2


def test_each_event_of_a_response_is_valid_by_openais_types(served):
    served.script = lambda _: "<think>Hm.</think>So." + call("sky", city="Oslo")
    body = {
        "input": "a",
        "stream": True,
        "tools": [{"type": "function", "name": "sky", "parameters": CITY, "strict": True}],
    }
    kinds = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert [kinds.validate_python(event) for event in events_of(served.http.post("/v1/responses", json=body))]
    short = openai.OpenAI().responses.create(model="any", input="a", max_output_tokens=3)
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_messages(served, streams):
    client, messages = anthropic.Anthropic(), [{"role": "user", "content": "Rain?"}]

    def respond(**more):
        fields = {
            "model": "any",
            "max_tokens": 500,
            "messages": messages,
            "tools": [{"name": "sky", "input_schema": CITY}],
        }
        if not streams:
            return client.messages.create(**fields, **more)
        with client.messages.stream(**fields, **more) as stream:
            return stream.get_final_message()

    first = respond(thinking={"type": "adaptive"})
    assert [block.type for block in first.content] == ["thinking", "tool_use", "tool_use"]
    assert (first.stop_reason, first.content[0].thinking, first.model) == ("tool_use", "Hm.", "tiny")
    results = [{"type": "tool_result", "tool_use_id": own.id, "content": sky(**own.input)} for own in first.content[1:]]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert ((second := respond()).content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    cut = respond(stop_sequences=["true"])
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == ('{"rains":', "stop_sequence", "true")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("output_type", [None, Forecast])
def test_the_agents_sdk(served, streams, output_type):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)  # It would send its traces to OpenAI.
    agent = agents.Agent("a", instructions="Help.", tools=[agents.function_tool(sky)], output_type=output_type)

    async def run():
        provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI())
        options = {"run_config": agents.RunConfig(model_provider=provider)}
        if not streams:
            return await agents.Runner.run(agent, "Rain?", **options)
        result = agents.Runner.run_streamed(agent, "Rain?", **options)
        assert [event async for event in result.stream_events()]
        return result

    assert asyncio.run(run()).final_output == (Forecast(rains=True) if output_type else ANSWER)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("output_type", [str, Forecast])
@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny", "anthropic:tiny"])
def test_pydantic_ai(served, model, streams, output_type):
    agent = pytest.importorskip("pydantic_ai").Agent(model, tools=[sky], output_type=output_type)

    async def run():
        if not streams:
            return (await agent.run("Rain?")).output
        async with agent.run_stream("Rain?") as result:
            return await result.get_output()

    assert asyncio.run(run()) == (ANSWER if output_type is str else Forecast(rains=True))


def events_of(response):
    assert response.status_code == 200, response.text
    pairs = [lines.split("\n") for lines in response.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def test_a_request_in_the_shape_of_codex(served):
    inner = {"type": "function", "name": "sky", "parameters": CITY, "strict": False}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "apply_patch", "format": {"type": "text"}}]
    body = {"model": "gpt", "instructions": "Code.", "stream": True, "store": False, "tool_choice": "auto"}
    body |= {"tools": tools, "parallel_tool_calls": True}
    body |= {"reasoning": {"effort": "xhigh", "summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    body |= {"prompt_cache_key": "a", "client_metadata": {"a": "b"}, "text": {"verbosity": "low"}}
    body["input"] = [{"role": role, "content": [{"type": "input_text", "text": "a"}]} for role in ("developer", "user")]
    namespace = {"type": "namespace", "name": "mcp", "tools": [inner]}
    body["input"].insert(0, {"type": "additional_tools", "role": "developer", "tools": [namespace]})
    served.script = lambda _: call("mcp__sky", city="Oslo") + call("apply_patch", input="*** Begin")
    events = events_of(served.http.post("/v1/responses", json=body))
    first, second = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert (first["namespace"], first["name"], second["type"], second["input"]) == (
        "mcp",
        "sky",
        "custom_tool_call",
        "*** Begin",
    )
    assert events[-1]["type"] == "response.completed" and events[-1]["response"]["usage"]["total_tokens"]
    body["input"] += [
        first,
        second,
        *(own | {"type": own["type"] + "_output", "output": "ok"} for own in (first, second)),
    ]
    events_of(served.http.post("/v1/responses", json=body))
    assert served.script("").replace("><", ">\n<") in served.prompts[-1]

    failed = events_of(served.http.post("/v1/responses", json=body | {"input": "a" * 9000}))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_request_in_the_shape_of_claude_code(served):
    def body(billing, text="Rain?"):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}]
        system.append({"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}})
        messages = [
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "system", "content": "Soon."},
        ]
        tools = [{"name": "sky", "input_schema": CITY | {"$schema": "x", "propertyNames": {"type": "string"}}}]
        fields = {"model": "claude-haiku", "max_tokens": 32000, "stream": True, "thinking": {"type": "adaptive"}}
        fields |= {
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "metadata": {"user_id": "a"},
        }
        return fields | {
            "system": system,
            "messages": messages,
            "tools": [*tools, {"type": "web_search_1", "name": "w"}],
        }

    assert served.http.head("/").status_code == 200
    for billing in "ab":
        events = events_of(served.http.post("/v1/messages?beta=true", json=body(billing)))
        assert events[-2]["delta"]["stop_reason"] == "tool_use" and "Soon." in served.prompts[-1]
    assert events[-2]["usage"]["input_tokens"] < 30 < events[-2]["usage"]["cache_read_input_tokens"]
    error = served.http.post("/v1/messages", json=body("a", "a" * 9000)).json()
    assert error["type"] == "error" and error["error"]["message"].startswith("prompt is too long: 9")


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": ""}}]}]


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("responses", {"input": "a", "previous_response_id": "a"}, "stores nothing"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "opens no address"),
        ("responses", {"input": "a", "grammar": "a"}, "cannot honour the field 'grammar'"),
        ("responses", {"input": 5}, "list of objects"),
        ("responses", {}, "lacks a field"),
        ("responses", {"input": "a", "reasoning": "high"}, "another type"),
        ("messages", {"messages": IMAGE}, "reads no images"),
        ("messages", {"messages": [{"role": "user", "content": "a"}], "temperature": "hot"}, "temperature"),
        ("messages", {"messages": [{"content": "a"}]}, "lacks a field"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(served, path, body, reason):
    response = served.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400 and reason in response.json()["error"]["message"]


def test_a_stream_is_kept_alive_while_it_waits(served, monkeypatch):
    monkeypatch.setattr("modeling_tidar.serve.app.KEEP_ALIVE_SECONDS", 0.02)
    served.script = lambda _: time.sleep(0.3) or "Hi."
    body = {"stream": True, "messages": [{"role": "user", "content": "a"}], "input": "a"}
    for path, sign in (
        ("chat/completions", ": keep-alive"),
        ("responses", "event: response.in_progress"),
        ("messages", "event: ping"),
    ):
        assert served.http.post(f"/v1/{path}", json=body).text.count(sign) > 2
