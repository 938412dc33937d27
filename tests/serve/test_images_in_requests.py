"""Images on the three APIs, as the real clients send them, and what is refused."""

import json
import re
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pictured import picture
from pictured_chats import file_of, in_base64, messages_of, save_pictured, stock_inputs, stock_logprobs, url_of
from served import serving, wait_until

from modeling_tidar.data.images import ImageFile
from modeling_tidar.vision.tower import Tower

anthropic = pytest.importorskip("anthropic")
pytest.importorskip("openai")
pytest.importorskip("llguidance")
CHAT = "/v1/chat/completions"
TILES = 5  # The processor makes so many of a picture, and the tower takes them one by one.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pictured")
    stock, processor = save_pictured(folder)
    with serving(folder, "--drafter", "none", "--max-new-tokens", "3") as own:
        own.stock, own.processor = stock, processor
        own.anthropic = anthropic.Anthropic(base_url=own.url, api_key="none", max_retries=0)
        yield own


@pytest.fixture
def seeing(server, monkeypatch):
    """The server. Its `answers` are those that it has begun, and `towers` counts the runs of the tower."""
    server.answers, server.towers = [], 0
    submit, embed = server.service.submit, Tower.embed

    def counted(*arguments):
        server.towers += 1
        return embed(*arguments)

    monkeypatch.setattr(server.service, "submit", lambda answers: server.answers.extend(answers) or submit(answers))
    monkeypatch.setattr(Tower, "embed", counted)
    return server


def block_of(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)}}


def ids_of(seeing, *turns):
    return stock_inputs(seeing.processor, *turns)["input_ids"][0].tolist()


def test_each_api_gives_the_model_the_processors_prompt(seeing):
    first, second = file_of(), file_of(picture(16, 40), "JPEG")
    turn = "user", "Is", first, "like", second
    inputs = stock_inputs(seeing.processor, turn)
    reply = seeing.chat(messages_of(turn), logprobs=True, extra_body={"ignore_eos": True})
    logprobs = [one.logprob for one in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(stock_logprobs(seeing.stock, inputs, seeing.answers[0].tokens), abs=1e-3)

    parts = [{"type": "input_text", "text": "Is"}, {"type": "input_image", "image_url": url_of(first), "detail": "low"}]
    parts += [{"type": "input_text", "text": "like"}, {"type": "input_image", "image_url": url_of(second)}]
    with seeing.client.responses.stream(model="a", input=[{"role": "user", "content": parts}]) as stream:
        list(stream)
    blocks = [{"type": "text", "text": "Is"}, block_of(first), {"type": "text", "text": "like"}, block_of(second)]
    fields = {"model": "a", "messages": [{"role": "user", "content": blocks}]}
    seeing.anthropic.messages.create(**fields, max_tokens=1)
    assert [answer.prompt for answer in seeing.answers] == inputs["input_ids"].tolist() * 3
    assert len({tuple(span.key for span in answer.spans) for answer in seeing.answers}) == 1
    assert seeing.anthropic.messages.count_tokens(**fields).input_tokens == reply.usage.prompt_tokens
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]


def test_each_api_takes_an_image_in_a_tools_result(seeing):
    image, question = file_of(), {"role": "user", "content": "Look."}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = messages_of(("tool", "Here:", image))[0] | {"tool_call_id": "a"}
    seeing.chat([question, {"role": "assistant", "tool_calls": [call]}, result])

    output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": url_of(image)}]
    items = [question, {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}]
    items.append({"type": "function_call_output", "call_id": "a", "output": output})
    seeing.client.responses.create(model="a", input=items)

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here:"}, block_of(image)]}
    messages = [question, {"role": "assistant", "content": [use]}, {"role": "user", "content": [block]}]
    seeing.anthropic.messages.create(model="a", max_tokens=1, messages=messages)

    ending = ids_of(seeing, ("tool", "Here:", image))[1:]
    assert [answer.prompt[-len(ending) :] for answer in seeing.answers] == [ending] * 3
    assert all(answer.spans for answer in seeing.answers)


def test_a_client_without_a_key_reuses_earlier_turns_and_their_images(seeing):
    def cached(*turns, user="reuses"):
        return seeing.chat(messages_of(*turns), user=user).usage.prompt_tokens_details.cached_tokens

    def length_before(text, *turns):
        return ids_of(seeing, *turns).index(seeing.processor.tokenizer.convert_tokens_to_ids(text))

    image, other = file_of(), file_of()
    start = ("user", "See", image, "one"), ("assistant", "Yes.")
    assert cached(*start, ("user", other, "Two?")) == 0
    later = *start, ("user", other, "3?")
    assert cached(*later) == length_before("3", *later)
    assert seeing.towers == 2 * TILES
    # Half of a message is no match, and neither is another image with the same placeholders.
    assert cached(("user", "See", image, "only")) == length_before("l", ("user", "See", image, "l"))
    assert cached(("user", "See", other, "one")) <= len(ids_of(seeing, ("user", "See")))
    assert seeing.towers == 2 * TILES
    assert cached(*later, user="another") == 0
    assert seeing.towers == 4 * TILES


def test_a_phones_photo_is_within_the_limits(seeing):
    photo = file_of(picture(1000, 750).resize((4032, 3024), 0), "JPEG", quality=90)
    assert len(photo) > 5_000_000
    assert seeing.chat(messages_of(("user", photo, "What?"))).usage.completion_tokens


def refusal_of(seeing, body, path=CHAT, status=400):
    response = seeing.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def asking(*parts, role="user"):
    return {"messages": [{"role": role, "content": list(parts)}]}


def test_no_address_and_no_path_is_opened(seeing, tmp_path):
    (path := tmp_path / "a.png").write_bytes(file_of())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(path), path.as_uri()):
            items = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
            source = {"type": "image", "source": {"type": "url", "url": url}}
            for api, body in (
                (CHAT, asking({"type": "image_url", "image_url": {"url": url}})),
                ("/v1/responses", {"input": items}),
                ("/v1/messages", asking(source)),
                ("/v1/messages/count_tokens", asking(source)),
            ):
                assert "opens no address, path or file id" in refusal_of(seeing, body, api)
            as_data = {"type": "image", "source": {"type": "base64", "data": url}}
            assert "image 1 is no" in refusal_of(seeing, asking(as_data), "/v1/messages")
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("responses", {"input": asking({"type": "input_image", "file_id": "a"})["messages"]}, "file id"),
        ("responses", {"input": asking({"type": "input_file", "file_data": "a"})["messages"]}, "video or files"),
        ("messages", asking({"type": "image", "source": {"type": "file", "file_id": "a"}}), "file id"),
        ("messages", asking({"type": "image", "source": {"type": "base64", "data": 5}}), "another type"),
        ("messages", asking({"type": "document", "source": {}}), "video or documents"),
        ("chat/completions", asking({"type": "input_audio", "input_audio": {"data": ""}}), "no audio"),
        ("chat/completions", asking({"type": "video_url", "video_url": {"url": "data:;base64,"}}), "no audio, video"),
        ("chat/completions", asking({"type": "image_url", "image_url": "data:;base64,"}, role="system"), "only a user"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a", "images": ["a"]}]}, "messages[0].images"),
        ("chat/completions", {"messages": messages_of(("user", b"RIFF....WAVE"))}, "image 1 is no PNG"),
        ("chat/completions", {"messages": messages_of(("user", *[b""] * 101))}, "101 images, over the limit of 100"),
    ],
)
def test_what_is_no_image_in_the_request_gets_a_400(seeing, path, body, reason):
    assert reason in refusal_of(seeing, body, f"/v1/{path}")


def test_a_text_cannot_hold_the_mark_of_an_image(seeing):
    body = json.dumps({"messages": messages_of(("user", file_of(), "\ud800"))})
    assert "not JSON" in seeing.http.post(CHAT, content=body).json()["error"]["message"]


def test_a_damaged_image_is_named(seeing):
    assert "image 2 is damaged" in refusal_of(seeing, {"messages": messages_of(("user", file_of(), file_of()[:200]))})


def test_images_that_take_too_many_tokens_are_never_decoded(seeing, monkeypatch):
    monkeypatch.setattr(ImageFile, "decode", None)
    body = asking(*[block_of(file_of(picture(4, 4)))] * 40)
    refusal = refusal_of(seeing, body, "/v1/messages")
    assert int(re.fullmatch(r"prompt is too long: (\d+) tokens > 599 maximum", refusal)[1]) > 800
    assert seeing.anthropic.messages.count_tokens(model="a", **body).input_tokens > 800


def test_only_images_have_the_room_of_images(seeing):
    for more in ({"user": "a" * 3_000_000}, {"metadata": [[]] * 1_000_000}):
        body = {"messages": messages_of(("user", file_of()))} | more
        assert "Apart from its images" in refusal_of(seeing, body, status=413)
    assert "2,097,152 bytes" in refusal_of(seeing, {"prompt": "a" * 3_000_000}, "/v1/completions", 413)
    response = seeing.http.post(CHAT, content=iter([b"a" * 2**20] * 65))
    assert response.status_code == 413 and "67,108,864 bytes" in response.text


def test_a_model_that_reads_no_images_says_so(served):
    for size, status in ((0, 400), (3_000_000, 413)):
        body = {"messages": messages_of(("user", file_of() + bytes(size)))}
        assert "This model reads no images" in refusal_of(served, body, status=status)


def test_others_are_answered_while_the_tower_runs(seeing, monkeypatch):
    has_begun, may_end, embed = threading.Event(), threading.Event(), Tower.embed

    def slow(*arguments):
        has_begun.set()
        assert may_end.wait(60)
        return embed(*arguments)

    monkeypatch.setattr(Tower, "embed", slow)
    monkeypatch.setattr("modeling_tidar.serve.uploads.MAX_HELD_BYTES", 3_000_000)
    large = {"messages": messages_of(("user", file_of() + bytes(3_000_000))), "user": "has sent no image yet"}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(seeing.http.post, CHAT, json=large)
        try:
            wait_until(has_begun.is_set)
            assert seeing.chat("a").usage.completion_tokens
            assert "Too many images are waiting" in refusal_of(seeing, large, status=429)
        finally:
            may_end.set()
    assert waiting.result().status_code == seeing.http.post(CHAT, json=large).status_code == 200
