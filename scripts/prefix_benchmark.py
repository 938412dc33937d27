"""Times the prefix cache: a later turn, a restart, many choices, and a stream beside a long prefill. It needs Linux.

    python scripts/prefix_benchmark.py HuggingFaceTB/SmolLM3-3B --weights int4

The long texts are Python's own help topics, and the questions the package's prompts. Run nothing else meanwhile.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

from local_server import LocalServer
from transformers import AutoTokenizer, pipeline

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.prompts import default_prompts

QUESTIONS = sorted((text for _, text in default_prompts()), key=len)[:12]
CHOICES, NEW_TOKENS, USUAL_STEPS = 32, 64, 40


def long_text(tokenizer: Any, tokens: int) -> str:
    return tokenizer.decode(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"][:tokens])


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def seconds_of(call: Callable[..., object], *args: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def report_later_calls(name: str, cold: float, later: list[float]) -> None:
    print(f"{name}: cold {cold:.1f} s, then a median of {statistics.median(later):.2f} s, at most {max(later):.2f} s")


def in_python(args: argparse.Namespace, tokenizer: Any) -> None:
    """Each call writes one token, so its time is that to the first token."""
    model = TiDARForCausalLM.from_backbone(args.model, drafter="auto", weights=args.weights)
    chat = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu", max_new_tokens=1, do_sample=False)
    chat([user("Hello!")])
    text = long_text(tokenizer, args.chat_tokens)
    size = len(text) // 8
    history = [
        {"role": role, "content": text[start : start + size]}
        for start, role in zip(range(0, 8 * size, size), itertools.cycle(["user", "assistant"]))
    ]
    cold = seconds_of(chat, history[:-1]) + seconds_of(chat, [*history, user("Go on.")])
    report_later_calls("a next turn", cold, [seconds_of(chat, [*history, user(text)]) for text in QUESTIONS])
    cold, *later = (seconds_of(chat, [user(f"{text}\n\n{asked}")], cache_salt="a") for asked in ["Why?", *QUESTIONS])
    report_later_calls("another question on a document", cold, later)


def events(server: LocalServer, path: str, **body: Any) -> Iterator[float]:
    """Yields the time at which each piece of a streamed answer comes."""
    with server.request(path, body | {"stream": True, "ignore_eos": True}) as response:
        if response.status != 200:
            sys.exit(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):
                choice = json.loads(line[len("data: ") :])["choices"][0]
                if choice.get("text") or any(value for key, value in choice.get("delta", {}).items() if key != "role"):
                    yield time.perf_counter()


def first_token_seconds(server: LocalServer, messages: list[dict[str, str]], **body: Any) -> float:
    start = time.perf_counter()
    times = list(events(server, "/v1/chat/completions", messages=messages, **{"max_tokens": NEW_TOKENS} | body))
    return times[0] - start


def stream_beside(server: LocalServer, prefill: Callable[[], float], end_token: int) -> tuple[float, float, float]:
    """Returns a stream's usual gap, its longest beside the prefill, and the time that the prefill took there."""
    body = {"prompt": "Once upon a time", "max_tokens": 20_000, "seed": 0, "logit_bias": {end_token: -100}}
    with contextlib.closing(events(server, "/v1/completions", **body)) as stream, ThreadPoolExecutor(1) as pool:  # type: ignore[type-var]
        alone = list(itertools.islice(stream, USUAL_STEPS))
        running = pool.submit(prefill)
        beside = [alone[-1], *itertools.takewhile(lambda _: not running.done(), stream)]
    usual, gaps = ([late - early for early, late in itertools.pairwise(times)] for times in (alone, beside))
    return statistics.median(usual), max(gaps), running.result()


def in_the_server(args: argparse.Namespace, tokenizer: Any, folder: str) -> None:
    command = f"{sys.executable} -m modeling_tidar serve --port {{port}} --model {args.model} --cache-dir {folder}"
    command += " --no-think"  # The tokens that open reasoning have no text to time.
    command += f" --weights {args.weights}" if args.weights else ""
    system = {"role": "system", "content": long_text(tokenizer, args.system_tokens)}
    with contextlib.ExitStack() as stack:
        server = LocalServer(command, stack)
        cold = first_token_seconds(server, [system, user(QUESTIONS[0])], n=CHOICES)
        many = server.peak_bytes()
        server.end()
    with contextlib.ExitStack() as stack:
        server = LocalServer(command, stack)
        warm = first_token_seconds(server, [system, user(QUESTIONS[1])])
        print(f"a long system prompt: cold {cold:.1f} s, and after a restart {warm:.2f} s")
        print(f"peak memory: {server.peak_bytes() / 1e9:.2f} GB for one choice, {many / 1e9:.2f} GB for {CHOICES}")

        def prefill() -> float:
            return first_token_seconds(server, [system, user(QUESTIONS[0])], user="another", max_tokens=4)

        usual, longest, beside = stream_beside(server, prefill, tokenizer.eos_token_id)
        print(f"a stream's gaps: usually {1000 * usual:.0f} ms, beside that prefill at most {1000 * longest:.0f} ms")
        print(f"that prefill beside the stream: {beside:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--chat-tokens", type=int, default=4000)
    parser.add_argument("--system-tokens", type=int, default=12_000)
    parser.add_argument("--only", choices=["python", "server"])
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(describe_machine())
    if args.only != "python":
        with tempfile.TemporaryDirectory() as folder:
            in_the_server(args, tokenizer, folder)
    if args.only != "server":
        in_python(args, tokenizer)


if __name__ == "__main__":
    main()
