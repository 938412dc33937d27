"""Many clients at once: none changes another's answer, and all leave the server as they found it."""

import json
import random
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fixed_costs
import pytest
from served import CITY, COUNT, SKY, send, serving, serving_in_a_process, user, wait_until

from modeling_tidar.chat import sampling
from modeling_tidar.runners.native.runner import NativeRunner

openai = pytest.importorskip("openai")
pytest.importorskip("httpx")
pytest.importorskip("llguidance")
CHAT = "/v1/chat/completions"
ENDLESS = {"logit_bias": {"0": -100}, "max_tokens": 2000}


def mixed_request(seed):
    draw = random.Random(seed)
    system = [{"role": "system", "content": "be brief, " * draw.choice([1, 20])}] * draw.randint(0, 1)
    body = {"messages": system + user(draw.choice(["count", "why?", "rain?", str(seed)])), "seed": seed}
    body |= {"temperature": draw.choice([0, 0, 0.7, 1.5]), "max_tokens": draw.randint(1, 24)}
    kinds = [{}, {"n": 2}, {"stop": ", "}, {"logprobs": True, "top_logprobs": 2}, {"frequency_penalty": 1.0}]
    kinds += [{"tools": [SKY]}, {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}]
    return body | draw.choice(kinds) | draw.choice([{}, {"top_p": 0.9}])


def answer_of(http, body):
    response = http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return re.sub(r'"id": "\w+"', "", json.dumps(response.json()["choices"]))


@pytest.fixture
def command(chat_folder):
    with serving_in_a_process(chat_folder, "--cache-mb", "4", program=[fixed_costs.__file__]) as started:
        yield started


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory of a process")
def test_a_thousand_requests_of_sixteen_clients_get_what_they_get_alone_in_flat_memory(command, chat_folder):
    _, http, port = command
    with serving(chat_folder, "--drafting", "off", "--cache-mb", "0") as alone:
        expected = [answer_of(alone.http, mixed_request(seed)) for seed in range(100)]

    def ask(number):
        if number % 8 == 7:
            with send(port, mixed_request(number) | ENDLESS | {"stream": True}) as connection:
                connection.recv(1000)
        else:
            assert answer_of(http, mixed_request(number % 100)) == expected[number % 100]

    def metric(name):
        return float(re.search(rf"^{name} (.*)", http.get("/metrics").text, re.MULTILINE)[1])

    memory = []
    with ThreadPoolExecutor(16) as clients:
        for numbers in (range(300), range(300, 1000)):
            list(clients.map(ask, numbers))
            wait_until(lambda: metric("tidar_running_choices") == metric("tidar_waiting_choices") == 0)
            memory.append(metric("process_resident_memory_bytes"))
    assert memory[1] - memory[0] < 20e6  # A row that stayed would take 0.3 MB, so 700 would take 200.
    assert 0 < metric("tidar_cache_bytes") <= 4 * 1024**2
    assert metric("tidar_cached_tokens_total") > 0 and metric("tidar_accepted_tokens_total") > 0


def test_sigterm_finishes_what_is_running(command):
    process, http, _ = command
    body = {"messages": user("a"), "stream": True, "stream_options": {"include_usage": True}} | ENDLESS
    with http.stream("POST", CHAT, json=body) as response:
        next(lines := response.iter_lines())
        process.send_signal(signal.SIGTERM)
        *_, usage, done = filter(None, lines)
    assert json.loads(usage[6:])["usage"]["completion_tokens"] == 2000 and done == "data: [DONE]"
    assert process.wait(60) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped_and_a_slow_one_is_not(chat_folder, monkeypatch, stream):
    body = {"messages": user("a"), "stream": stream, "logprobs": True, "top_logprobs": 20} | ENDLESS
    with serving(chat_folder) as served:
        served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Connections inherit it.
        with send(served.port, body | {"max_tokens": 150}), send(served.port, body | {"max_tokens": 150}) as slow:
            wait_until(lambda: served.metric('tidar_choices_total{reason="length"}') == 2)
            served.server.stop()
            received = b"".join(slow.recv(2048) for _ in range(40))
            monkeypatch.setattr("modeling_tidar.serve.server.MAX_STALL_SECONDS", 1.5)
            while part := slow.recv(2048):  # That takes longer than the limit.
                received += part
                time.sleep(0.03)
            assert (b"data: [DONE]" if stream else b'"total_tokens"') in received and len(received) > 200_000
            served.thread.join(20)
            assert not served.thread.is_alive()


@pytest.fixture
def gate(monkeypatch):
    """Each step of the native runner takes one permit, until `is_open` is set."""
    permits, run = threading.Semaphore(0), NativeRunner.run
    permits.is_open = True

    def gated(runner, plan):
        while not (permits.is_open or permits.acquire(timeout=0.01)):
            pass
        return run(runner, plan)

    monkeypatch.setattr(NativeRunner, "run", gated)
    yield permits
    permits.is_open = True


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_a_429_and_clients_that_leave_free_it_at_once(chat_folder, gate, stream):
    with serving(chat_folder, "--max-rows", "1", "--max-queue", "1") as served:
        gate.is_open = False
        connections = [send(served.port, {"messages": user("a"), "stream": stream} | ENDLESS) for _ in "ab"]
        wait_until(lambda: served.metric("tidar_running_choices") == served.metric("tidar_waiting_choices") == 1)
        with pytest.raises(openai.RateLimitError):
            served.chat("count")
        for connection in connections:
            connection.close()
        wait_until(lambda: served.metric('tidar_choices_total{reason="cancelled"}') == 2)
        gate.release()  # For the step that has begun.
        wait_until(lambda: served.metric("tidar_running_choices") == 0)
        gate.is_open = True
        assert served.metric("tidar_forwards_total") == 1
        assert served.chat("count").choices[0].message.content == COUNT


@pytest.mark.parametrize("where", ["picking", "the forward"])
def test_a_request_that_fails_takes_no_other_with_it(served, gate, monkeypatch, where):
    bodies = [mixed_request(seed) | {"max_tokens": 40} for seed in range(6)]
    expected = [answer_of(served.http, body) for body in bodies]
    run, call = NativeRunner.run, sampling._Offsets.__call__

    def failing_run(runner, plan):
        outputs = run(runner, plan)
        if any(runner.length(part.row) > 600 for part in plan.rows):
            raise MemoryError("Out of memory.")
        return outputs

    def failing_call(offsets, ids, scores):
        if ids.shape[1] > 600:
            raise MemoryError("Out of memory.")
        return call(offsets, ids, scores)

    patch = (sampling._Offsets, "__call__", failing_call) if where == "picking" else (NativeRunner, "run", failing_run)
    monkeypatch.setattr(*patch)
    gate.is_open = False
    with ThreadPoolExecutor(8) as clients:
        whole = clients.submit(served.complete, [9] * 599, **ENDLESS | {"max_tokens": 50})
        streamed = clients.submit(lambda: list(served.complete([8] * 599, stream=True, **ENDLESS | {"max_tokens": 50})))
        answers = [clients.submit(answer_of, served.http, body) for body in bodies]
        count = 2 + sum(body.get("n", 1) for body in bodies)
        wait_until(lambda: served.metric("tidar_running_choices") + served.metric("tidar_waiting_choices") == count)
        gate.is_open = True
        assert [answer.result() for answer in answers] == expected
        assert isinstance(whole.exception(), openai.InternalServerError)
        assert isinstance(streamed.exception(), openai.APIError) and "Out of memory" in str(streamed.exception())
