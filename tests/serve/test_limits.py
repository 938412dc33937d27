"""One request harms no other: the stated limits, and the intake under caps on memory and time."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from served import COUNT, SKY, serving_in_a_process, user

pytest.importorskip("openai")
pytest.importorskip("llguidance")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def chat(**fields):
    return {"messages": user("count"), "max_tokens": 8, "temperature": 0} | fields


def with_schema(schema):
    return chat(
        reasoning_effort="none", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    )


def with_arguments(text):
    return chat(messages=[{"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": text}}]}])


def nested(depth, wrap, inner=None):
    for _ in range(depth):
        inner = wrap(inner or {"type": "integer"})
    return inner


def chain(length, wrap):
    """Returns a schema in which each definition wraps a reference to the next."""
    parts = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(length): {"type": "object"}}}


def array_of(items):
    return {"type": "array", "items": items}


def twice(reference):
    """llguidance copies a reference that has a sibling, so a chain of these doubles with each link."""
    return {"type": "object", "properties": dict.fromkeys("ab", reference | {"type": "object"})}


REFUSED = {
    "a long chain": (lambda: with_schema(chain(1100, array_of)), "different values of \\$ref"),
    "a deep chain": (lambda: with_schema(chain(150, lambda ref: nested(30, lambda s: {"items": s}, ref))), "too deep"),
    "a doubling chain": (lambda: with_schema(chain(30, twice)), "too complex"),
    "itself": (lambda: with_schema({"$ref": "#"}), "points to itself"),
    "optional": (lambda: with_schema({"properties": {f"p{i}": {} for i in range(1500)}}), "400 optional"),
    "minItems": (lambda: with_schema({"type": "array", "items": {"const": 1}, "minItems": 10**6}), "minItems"),
    "no end": (lambda: with_schema({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}), "items"),
    "a deep body": (lambda: chat(metadata=nested(100, array_of)), "64 levels"),
    "deep arguments": (lambda: with_arguments("[" * 100 + "]" * 100), "64 levels"),
    "deeper arguments": (lambda: with_arguments("[" * 5000 + "]" * 5000), "64 levels"),
    "many arguments": (lambda: with_arguments(json.dumps([[]] * 400_000)), "100,000 JSON values"),
    "many calls": (lambda: chat(messages=[{"role": "assistant", "tool_calls": [{}] * 600_000}]), "100,000 JSON values"),
    "bad calls": (lambda: chat(messages=[{"role": "assistant", "tool_calls": [{}] * 99_000}]), "is missing"),
    "bad biases": (lambda: chat(logit_bias={f"x{i}": "" for i in range(99_000)}), "logit_bias"),
    "a long prompt": (lambda: chat(messages=user("a b " * 500_000)), "more than that"),
    "many tags": (lambda: chat(messages=user("<" * 2_000_000 + "<end>")), "more than that"),
}


@pytest.fixture(scope="module")
def capped(chat_folder):
    """Gives a function that posts to a server in its own process, and checks that the request has cost it little."""
    if sys.platform != "linux":
        pytest.skip("reads the memory of a process")
    import resource

    with serving_in_a_process(chat_folder, "--cache-mb", "4", "--max-new-tokens", "8") as (process, http, _):

        def megabytes(name):
            return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024

        def cpu_seconds():
            return float(re.search("^process_cpu_seconds_total (.*)", http.get("/metrics").text, re.MULTILINE)[1])

        def post(body, path=CHAT):
            began = cpu_seconds()
            response = http.post(path, content=json.dumps(body, separators=(",", ":")))
            assert cpu_seconds() - began < 2 and megabytes("VmRSS") - at_rest < 150 > megabytes("VmHWM") - peak
            return response

        http.post(CHAT, json=chat())
        at_rest, peak = megabytes("VmRSS"), megabytes("VmHWM")
        resource.prlimit(process.pid, resource.RLIMIT_DATA, [(megabytes("VmData") + 1024) * 1024**2] * 2)
        yield post
        assert post(chat(max_tokens=99)).json()["choices"][0]["message"]["content"] == COUNT


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_past_a_limit_gets_a_400_at_little_cost(capped, name):
    make, reason = REFUSED[name]
    response = capped(make())
    assert response.status_code == 400 and re.search(reason, response.json()["error"]["message"]), response.text


def test_many_unknown_fields_cost_little(capped):
    assert capped(chat(**{f"x{i}": 0 for i in range(99_000)})).status_code == 200


def test_schemas_within_the_limits_work_and_so_do_recursive_ones(capped):
    tree = {"type": "object", "properties": {"kids": array_of({"$ref": "#"}) | {"maxItems": 1}}, "required": ["kids"]}
    optional = {"type": "object", "properties": {f"p{i}": {} for i in range(400)}}
    for schema, start in [
        (tree | {"additionalProperties": False}, '{"kids": ['),
        (chain(100, array_of), "["),
        (optional, "{"),
        (array_of({"const": 1}) | {"minItems": 1000}, "[1, 1, "),
    ]:
        response = capped(with_schema(schema) | {"max_tokens": 12})
        assert response.json()["choices"][0]["message"]["content"].startswith(start)


def test_a_long_prompt_is_refused_after_a_small_part_of_it_is_tokenized(served, monkeypatch):
    kind, lengths = type(served.service.rules.tokenizer), []
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **more: lengths.append(len(text)) or call(self, text, **more)
    )
    text = "a b " * 500_000
    for path, body in ((CHAT, chat(messages=user(text))), (COMPLETE, {"prompt": text})):
        assert served.http.post(path, json=body).json()["error"]["code"] == "context_length_exceeded"
    assert served.http.post(CHAT, json=chat(prediction={"type": "content", "content": text})).status_code == 200
    assert 0 < sum(lengths) < 100_000


def test_requests_with_one_new_schema_share_one_trial_unless_it_could_not_start(served, monkeypatch):
    run, trials = subprocess.run, []

    def counted(*arguments, **options):
        trials.append(arguments)
        if len(trials) == 1:
            raise BlockingIOError("There are too many processes.")
        return run(*arguments, **options)

    def status(_=None):
        body = with_schema({"const": "shared"})
        return served.http.post(CHAT, json=body, headers={"Connection": "close"}).status_code

    monkeypatch.setattr(subprocess, "run", counted)
    assert status() == 500
    with ThreadPoolExecutor(8) as clients:
        assert set(clients.map(status, range(8))) == {200}
    assert len(trials) == 2


def mutated(value, draw):
    """Returns a JSON value with one part, at any depth, replaced, repeated or nested."""
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        copy = value.copy()
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = mutated(value[key], draw)
        return copy
    odd = [
        None,
        True,
        -1,
        0,
        2**31,
        10**30,
        1e308,
        1e-308,
        "",
        "\0",
        "<end>",
        "\ud83d",
        "#",
        "{{ a }}",
        "[" * 999,
        [],
        {},
    ]
    count = draw.choice([2, 70, 3000])
    grown = [[value] * count, nested(min(count, 300), lambda inner: [inner], value), json.dumps(value) * count]
    return draw.choice([*odd, *grown, {str(i): value for i in range(count)}, {"$ref": "#"}, {"anyOf": [value] * count}])


def test_no_mutation_of_a_good_request_fails_the_server(capped):
    call = {"id": "a", "type": "function", "function": {"name": "sky", "arguments": '{"city": "Oslo"}'}}
    turns = [*user([{"type": "text", "text": "rain?"}]), {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "a", "content": "wet", "name": "sky"})
    sampling = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 1, "stop": ["a"], "user": "a"}
    sampling |= {"logit_bias": {"5": 1}, "repetition_penalty": 1.1, "frequency_penalty": 1, "cache_salt": "a"}
    word = {"type": "string", "pattern": "^a+$", "minLength": 1}
    number = {"type": "number", "minimum": 1, "multipleOf": 2}
    schema = {"type": "array", "prefixItems": [word, number], "items": {"$ref": "#"}, "minItems": 1}
    good = [
        (CHAT, chat(messages=turns, tools=[SKY])),
        (CHAT, chat(logprobs=True, top_logprobs=1, prediction={"type": "content", "content": "a"}) | sampling),
        (COMPLETE, {"prompt": ["a", [5, 6]], "echo": True, "stream": True} | sampling),
    ] * 3 + [(CHAT, with_schema(schema)), (CHAT, chat(tools=[SKY], tool_choice="required"))]
    draw, statuses = random.Random(0), []
    for _ in range(400):
        path, body = draw.choice(good)
        response = capped(body := mutated(body, draw), path)
        assert response.status_code in (200, 400, 413) and "server_error" not in response.text, f"{body!r:.2000}"
        statuses.append(response.status_code)
    assert statuses.count(200) > 30 < statuses.count(400)
