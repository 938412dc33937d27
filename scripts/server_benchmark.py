"""Times `tidar serve` beside other OpenAI-compatible servers, and beside `generate`. Run nothing else meanwhile.

    python scripts/server_benchmark.py --peer "transformers=transformers serve MODEL --port {port}"

The servers take turns on each round of prompts, and those that wait are stopped. No prompt is asked twice.
"""

import argparse
import contextlib
import functools
import itertools
import json
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from local_server import LocalServer
from transformers import AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.engines import Stopwatch
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.prompts import prompts_by_category

# For each number of clients, the rounds. In a round each client asks two prompts.
ROUNDS = {1: 6, 4: 3, 16: 1}


class Answer(NamedTuple):
    tokens: int
    wait: float


class Server(LocalServer):
    def __init__(self, command: str, model: str, max_tokens: int, stack: contextlib.ExitStack) -> None:
        super().__init__(command, stack)
        self._fields = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        self._fields["stream_options"] = {"include_usage": True}
        with self.running():
            self.ask("Count to forty.")

    def ask(self, prompt: str) -> Answer:
        body = self._fields | {"messages": [{"role": "user", "content": prompt}]}
        start, wait, tokens = time.perf_counter(), 0.0, 0
        with self.request("/v1/chat/completions", body) as response:
            for line in response:
                # The client shares the cores, so it parses only the chunks that it needs.
                if line.startswith(b"data: {") and (not wait or b"completion_tokens" in line):
                    chunk = json.loads(line[6:])
                    if not wait and any(choice["delta"].get("content") for choice in chunk["choices"]):
                        wait = time.perf_counter() - start
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        if not tokens:
            sys.exit(f"{self.command} gave no answer.")
        return Answer(tokens, wait)


def generate(model: Any, tokenizer: Any, max_tokens: int, prompt: str) -> Answer:
    start, watch = time.perf_counter(), Stopwatch(time.perf_counter)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, streamer=watch, prefix_cache=False)
    return Answer(ids.shape[1] - inputs["input_ids"].shape[1], watch.readings[0] - start)


def prompts_of(name: str | None) -> Iterator[str]:
    """Yields from each category in turn. When all are used, it goes through them again with a number in front."""
    mixed = list(filter(None, itertools.chain(*itertools.zip_longest(*prompts_by_category(name).values()))))
    return (f"{lap}. " * bool(lap) + prompt for lap in itertools.count() for prompt in mixed)


def run_round(ask: Callable[[str], Answer], prompts: list[str], clients: int) -> tuple[float, list[Answer]]:
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        answers = list((pool.map if clients > 1 else map)(ask, prompts))
        return time.perf_counter() - start, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="bundled")
    parser.add_argument("--prompts", help='a file, or "public"; default: our own')
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--clients", type=int, nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="it listens on {port}")
    args = parser.parse_args()
    ours = [sys.executable, "-m", "modeling_tidar", "serve", "--model", args.model, "--drafter", args.drafter]
    commands = {"tidar serve": shlex.join(ours) + " --port {port}"} | dict(peer.split("=", 1) for peer in args.peer)
    model, prompts = TiDARForCausalLM.from_backbone(args.model, drafter=args.drafter), prompts_of(args.prompts)
    alone = functools.partial(generate, model, AutoTokenizer.from_pretrained(args.model), args.max_tokens)
    alone("Count to forty.")
    print(describe_machine(), "\n\n| clients | | tokens a second | ours over it | median first token, ms |")
    print("| --- " * 5 + "|")
    with contextlib.ExitStack() as stack:
        servers = {name: Server(command, args.model, args.max_tokens, stack) for name, command in commands.items()}
        for clients in args.clients:
            names = [*servers, *["generate"] * (clients == 1)]
            rounds: dict[str, list[tuple[float, list[Answer]]]] = {name: [] for name in names}
            for turn in range(ROUNDS[clients]):
                asked = list(itertools.islice(prompts, 2 * clients))
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    with servers[name].running() if name in servers else contextlib.nullcontext():
                        rounds[name].append(run_round(servers[name].ask if name in servers else alone, asked, clients))
            speeds = {}
            for name, parts in rounds.items():
                answers = [answer for _, part in parts for answer in part]
                speeds[name] = speed = sum(one.tokens for one in answers) / sum(seconds for seconds, _ in parts)
                wait = 1000 * statistics.median(one.wait for one in answers)
                print(f"| {clients} | {name} | {speed:.0f} | {speeds[names[0]] / speed:.2f} | {wait:.0f} |", flush=True)


if __name__ == "__main__":
    main()
