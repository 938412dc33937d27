"""Times TiDAR in turn with `llama-server` under each of its ways to draft. Run nothing else meanwhile.

    python scripts/llama_drafting.py MODEL --weights int4 --server "llama-server -m model-Q4_0.gguf" \
        --way "--spec-type none" --way "--spec-type ngram-simple"

All get the same token ids and answer greedily. Time includes prefill.
"""

import argparse
import contextlib
import functools
import http.client
import json
import shlex
import socket
import subprocess
import sys
import time

from transformers import AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.engines import Answers, make_engine
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.measure import Batch, measure, speed
from modeling_tidar.bench.prompts import public_prompts
from modeling_tidar.data.prompts import encode_prompt, read_prompts


def start(command: str, stack: contextlib.ExitStack) -> int:
    """Returns the port of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*shlex.split(command), "--port", str(port)]
    server = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(server.kill)
    while server.poll() is None:
        with contextlib.suppress(ConnectionError), contextlib.closing(connect(port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return port
        time.sleep(0.5)
    sys.exit(f"This has ended with status {server.returncode}: {shlex.join(words)}")


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port)


def answer(port: int, prompts: list[list[int]], new_tokens: int) -> Answers:
    body = {"prompt": prompts[0], "n_predict": new_tokens, "temperature": 0, "top_k": 1}
    with contextlib.closing(connect(port)) as connection:
        connection.request("POST", "/completion", json.dumps(body | {"cache_prompt": False, "return_tokens": True}))
        return Answers([json.load(connection.getresponse())["tokens"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--weights")
    parser.add_argument("--server", required=True, help="the command, with its model")
    parser.add_argument("--way", action="append", required=True, help="more options for one more server")
    parser.add_argument("--prompts", help="a file; default: the public ones")
    parser.add_argument("--limit", type=int, default=1, help="prompts of each category")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = read_prompts(args.prompts, "prompt") if args.prompts else public_prompts()
    batches = [
        Batch(kind, [encode_prompt(tokenizer, prompt)])
        for kind in sorted({category for category, _ in rows})
        for prompt in [prompt for category, prompt in rows if category == kind][: args.limit]
    ]
    model = TiDARForCausalLM.from_backbone(args.model, drafter=args.drafter, weights=args.weights)
    engines = {"TiDAR": make_engine("tidar", model, {"do_sample": False})}
    with contextlib.ExitStack() as stack:
        engines |= {way: functools.partial(answer, start(f"{args.server} {way}", stack)) for way in args.way}
        runs = measure(engines, batches, args.max_new_tokens, 1)
    print(describe_machine(), "\n\n| | tokens a second | TiDAR over it |\n| --- | --- | --- |")
    for name, own in runs.items():
        print(f"| {name} | {speed(own):.2f} | {speed(runs['TiDAR']) / speed(own):.2f} |")


if __name__ == "__main__":
    main()
