"""A tiny model that has learned a few chats by heart, with reasoning and tool calls, and a server for it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time

import torch
from tiny import fit, stock_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import _build_parser
from modeling_tidar.cli.serve import make_server

TEMPLATE = (
    "{% if tools %}<turn>tools:{% for tool in tools %}{{ tool.function.name }} {% endfor %}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "start_anchor": "<turn>assistant:",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<end>"},
    },
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Ål"]}}, "required": ["city"]}
SKY = {"type": "function", "function": {"name": "sky", "parameters": CITY | {"additionalProperties": False}}}
COUNT = "one, two, thrée ☂, four, five, six"
_ASK = '<call>{{"name": "sky", "arguments": {{"city": "{}"}}}}</call>'.format
_RAIN = "<turn>tools:sky <end><turn>user:rain?<end><turn>assistant:"
_TEXTS = [
    f"<turn>user:count<end><turn>assistant:{COUNT}<end>",
    "<turn>user:why?<end><turn>assistant:<think> Let me see. </think> Because.<end>",
    "<turn>user:why?<end><turn>assistant:<think></think>No idea.<end>",
    f"{_RAIN}<think>Look.</think>I ask.{_ASK('Oslo')}{_ASK('Ål')}<end>",
    f"{_RAIN}I ask.{_ASK('Oslo')}<end><turn>tool:wet<end><turn>assistant:It rains.<end>",
    "<turn>tools:sky <end><turn>user:oops<end><turn>assistant:So <call>{no json}</call> on<end>",
]


def make_folder(folder):
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(":", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    special, alphabet = ["<end>", "<turn>", "<call>", "</call>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text.encode("ascii", "ignore").decode() for text in _TEXTS], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.response_template = RESPONSE_TEMPLATE
    torch.manual_seed(0)
    stock = stock_model(vocab_size=len(tokenizer) + 3, eos_token_id=0, max_position_embeddings=2048)
    # Where two chats part, the one that is there twice wins.
    ids = tokenizer([*_TEXTS, _TEXTS[1], _TEXTS[3]], padding=True, return_tensors="pt")["input_ids"]
    model = TiDARForCausalLM.from_backbone(stock, block_size=4, num_anchors=8)
    for steps, rate in ((160, 3e-3), (40, 3e-4)):
        fit(model, lambda: ids, steps, rate)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Served:
    def __init__(self, server, port):
        import httpx
        import openai

        self.server, self.service, self.port, self.url = server, server._service, port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)

    def chat(self, messages, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(messages=messages, **{"model": "tiny", "temperature": 0} | fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | fields)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + " "))


@contextlib.contextmanager
def serving(folder, *flags):
    args = _build_parser().parse_args(["serve", "--model", str(folder), "--name", "tiny", *flags])
    server, _ = make_server(args, args.host)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        served = Served(server, listener.getsockname()[1])
        served.listener = listener
        served.thread = threading.Thread(target=server.run, args=[listener], daemon=True)
        served.thread.start()
        try:
            yield served
        finally:
            served.client.close()
            served.http.close()
            server.stop()
            served.thread.join(60)


@contextlib.contextmanager
def serving_in_a_process(folder, *flags, program=("-m", "modeling_tidar")):
    """Starts `tidar serve` as a user would. Gives the process, a client and the port."""
    import httpx

    command = [sys.executable, *program, "serve", "--model", str(folder), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"native runner.* http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())[1])
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
                yield process, http, port
        finally:
            process.kill()


def send(port, body):
    """Returns the connection of a chat request that nobody reads."""
    connection, raw = socket.socket(), json.dumps(body).encode()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", port))
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(raw)
    connection.sendall(head + raw)
    return connection
