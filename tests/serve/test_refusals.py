"""What the server refuses, and how."""

import shutil
import socket
import typing

import pytest
from served import SKY, serving, user
from tiny import convert, make_tokenizer, stock_model

from modeling_tidar.cli import main

openai = pytest.importorskip("openai")
pytest.importorskip("llguidance")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "sky", "arguments": "{}"}}]}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return openai.types.ErrorObject.model_validate(response.json()["error"])


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": body}}}


def test_each_of_openais_fields_is_taken_or_known_to_change_nothing_or_refused():
    from modeling_tidar.serve.apis.fields import ChatBody, CompletionBody

    for body, theirs in ((ChatBody, openai.types.chat), (CompletionBody, openai.types)):
        names = set(typing.get_type_hints(theirs.completion_create_params.CompletionCreateParamsStreaming))
        assert names <= {*body.model_fields, *body.ignored, *body.refused}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": ["a"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "a.png"}}])}, "messages[0].content"),
        ({"messages": user("a " * 3000)}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"n": 33}, "n"),
        ({"n": True}, "n"),
        ({"temperature": 2.5}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop[0]"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [SKY["function"]]}, "functions"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"grammar": "root ::= a"}, "grammar"),
        ({"guided_json": {}}, "guided_json"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        ({"chat_template": "a"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [SKY], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "tool_choice"),
        ({"tools": [SKY], "tool_choice": ["sky"]}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "a"}]} | schema({}), "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "pear"}), "response_format"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
        (schema({"enum": ["a" * 70_000]}), "response_format"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a"] * 17, "n": 2}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_a_bad_field_gets_a_400_that_names_it(served, fields, param):
    path, body = (COMPLETE, fields) if "prompt" in fields else (CHAT, {"messages": user("a")} | fields)
    for stream in (False, True):
        error = refusal(served.http.post(path, json=body | {"stream": stream}))
        assert (error.param, error.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "raw", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000]
)
def test_a_body_that_is_no_json_object_gets_a_400(served, raw):
    assert "JSON" in refusal(served.http.post(COMPLETE, content=raw)).message


def test_a_request_can_name_no_file_and_no_other_model(served, chat_folder, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    assert refusal(served.http.post(CHAT, json={"messages": user("a")} | schema({"$ref": path.as_uri()})))
    assert (
        served.chat("a", model=str(chat_folder), max_tokens=1).model == served.client.models.retrieve("b").id == "tiny"
    )
    assert refusal(served.http.get("/docs"), 404) and refusal(served.http.get(CHAT), 405)


def test_a_large_body_is_refused_before_it_has_come(served):
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert "limit" in refusal(served.http.post(COMPLETE, content=iter([b" " * 2**20] * 3)), 413).message


def test_all_but_health_needs_the_api_key(chat_folder, monkeypatch):
    monkeypatch.setenv("TIDAR_API_KEY", "barley sesame")
    with serving(chat_folder) as served:
        for key in (
            {},
            {"Authorization": "Bearer other"},
            {"Authorization": "sesame"},
            {"X-Api-Key": "other"},
            {"Authorization": b"Bearer \xe9"},
        ):
            for method, path in (("POST", CHAT), ("POST", COMPLETE), ("GET", "/v1/models"), ("GET", "/metrics")):
                assert refusal(served.http.request(method, path, headers=key), 401).code == "invalid_api_key"
        assert served.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert refusal(served.http.post("/v1/responses"), 401)
        assert served.http.get("/v1/models", headers={"X-Api-Key": "barley"}).status_code == 200
        assert served.http.get("/health").json() == {"status": "ok"}
        for served.client.api_key in ("barley", "sesame"):
            foreign = {"Origin": "https://other.example", "Host": "other.example"}
            assert served.complete("a", max_tokens=1, extra_headers=foreign).usage.completion_tokens == 1


def test_without_a_key_only_the_allowed_origins_and_hosts_get_in(chat_folder):
    page, body = "http://localhost:3000", '{"prompt": "a", "max_tokens": 1}'
    with serving(chat_folder, "--allow-origin", page, "--allow-host", "Proxy.example") as served:
        for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Origin": "http://localhost:3001"}):
            assert refusal(served.http.post(COMPLETE, content=body, headers=headers), 403).code == "origin_not_allowed"
            assert refusal(served.http.options(CHAT, headers=headers | {"Access-Control-Request-Method": "POST"}), 403)
        for host in ("other.example", f"localhost.other.example:{served.port}", "127.0.0.1.other.example", ""):
            assert refusal(served.http.get("/v1/models", headers={"Host": host}), 403).code == "host_not_allowed"
        for host in ("LOCALHOST", "[::1]:80", "127.0.0.2:9", "proxy.example:443"):
            assert served.http.post(COMPLETE, content=body, headers={"Host": host}).status_code == 200
        assert served.http.post(COMPLETE, content=body, headers={"Origin": served.url}).status_code == 200

        asked = {"Origin": page, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        assert served.http.options(CHAT, headers=asked).headers["access-control-allow-headers"] == "x-a"
        for content, status in ((body, 200), ("{", 400)):
            response = served.http.post(COMPLETE, content=content, headers={"Origin": page})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, page)


def test_a_server_on_the_network_takes_any_host_but_no_page_from_it():
    from modeling_tidar.serve.access import Access

    Access("0.0.0.0").check_browser({"host": "box.example"})
    with pytest.raises(Exception, match=r"origin .* is not allowed"):
        Access("0.0.0.0").check_browser({"host": "box.example", "origin": "http://box.example"})


def test_what_a_template_refuses_gets_its_reason(chat_folder, tmp_path):
    shutil.copytree(chat_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('Not that.') if messages[0].content == 'no' }}a")
    with serving(tmp_path) as served, pytest.raises(openai.BadRequestError, match="Not that"):
        served.chat("no")


def test_a_model_without_a_template_or_a_byte_vocabulary_still_completes(tmp_path):
    convert("gpt2").save_pretrained(tmp_path)
    (tokenizer := make_tokenizer()).chat_template = None
    tokenizer.save_pretrained(tmp_path)
    with serving(tmp_path) as served:
        answer = served.complete("a b", logit_bias={"6": 100}, max_tokens=158, logprobs=1).choices[0]
        assert (answer.text, answer.logprobs.tokens) == (" c" * 158, ["c"] * 158)
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            served.chat("a")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "--port must be"),
        (["--max-rows", "0"], "--max-rows must be"),
        (["--api-key", "a", ""], "cannot be empty"),
        (["--allow-origin", "http://localhost:3000/"], "scheme://host"),
        (["--port", "0", "--max-length", "5000"], "the model has 2048 positions"),
        (["--port", "TAKEN"], "Cannot listen on 127.0.0.1"),
    ],
)
def test_bad_flags_get_a_message(chat_folder, capsys, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        assert main(["serve", "--model", str(chat_folder), *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_schema_that_cannot_be_honoured_gets_its_reason(served):
    either = {"oneOf": [{"type": "object", "required": [name]} for name in "ab"]}
    for body, reason in (({"type": "string", "pattern": "^(?!x).*$"}, "look-around"), (either, "Use anyOf")):
        assert reason in refusal(served.http.post(CHAT, json={"messages": user("a")} | schema(body))).message


def test_a_stalled_upload_gets_a_408(served, monkeypatch):
    monkeypatch.setattr("modeling_tidar.serve.uploads.MAX_UPLOAD_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_schema_that_fails_within_the_answer_gets_a_400(served):
    many = {"anyOf": [{"type": "array", "items": {"const": number}} for number in range(600)]}
    late = {"type": "array", "prefixItems": [{"type": "boolean"}, many], "minItems": 2}
    body = {"messages": user("a"), "reasoning_effort": "none"} | schema(late)
    assert "cannot go on" in refusal(served.http.post(CHAT, json=body)).message


def test_a_longrope_model_is_served_with_all_its_positions(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "rope_theta": 100.0}
    stock_model("phi3", rope_parameters=rope, original_max_position_embeddings=40).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with serving(tmp_path, "--drafting", "off") as served:
        assert served.complete([5] * 159, max_tokens=1).usage.total_tokens == 160
        assert refusal(served.http.post(COMPLETE, json={"prompt": [5] * 160})).code == "context_length_exceeded"
