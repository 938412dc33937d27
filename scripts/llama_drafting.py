"""Times TiDAR in turn with `llama-server` under each of its ways to draft. Run nothing else meanwhile.

    python scripts/llama_drafting.py MODEL --weights int4 --server "llama-server -m model-Q4_0.gguf" \
        --way "--spec-type none" --way "--spec-type ngram-simple"

All get the same token ids and answer greedily. Time includes prefill.
"""

import argparse
import contextlib
import functools
import json

from local_server import LocalServer
from transformers import AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.engines import Answers, make_engine
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.measure import Batch, measure, speed
from modeling_tidar.bench.prompts import prompts_by_category, thinking_variables
from modeling_tidar.data.prompts import encode_prompt


def answer(server: LocalServer, prompts: list[list[int]], new_tokens: int) -> Answers:
    body = {"prompt": prompts[0], "n_predict": new_tokens, "temperature": 0, "top_k": 1}
    with server.request("/completion", body | {"cache_prompt": False, "return_tokens": True}) as response:
        return Answers([json.load(response)["tokens"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--weights")
    parser.add_argument("--server", required=True, help="the command, with its model")
    parser.add_argument("--way", action="append", required=True, help="more options for one more server")
    parser.add_argument("--prompts", default="public", help="a file; default: the public ones")
    parser.add_argument("--limit", type=int, default=1, help="prompts of each category")
    parser.add_argument("--thinking", choices=("on", "off", "half"))
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = [
        Batch(category, [encode_prompt(tokenizer, prompt, **thinking_variables(args.thinking, index))])
        for category, prompts in prompts_by_category(args.prompts).items()
        for index, prompt in enumerate(prompts[: args.limit])
    ]
    model = TiDARForCausalLM.from_backbone(args.model, drafter=args.drafter, weights=args.weights)
    engines = {"TiDAR": make_engine("tidar", model, {"do_sample": False})}
    with contextlib.ExitStack() as stack:
        for way in args.way:
            engines[way] = functools.partial(answer, LocalServer(f"{args.server} {way} --port {{port}}", stack))
        runs = measure(engines, batches, args.max_new_tokens, 1)
    print(describe_machine(), "\n\n| | tokens a second | TiDAR over it |\n| --- | --- | --- |")
    for name, own in runs.items():
        print(f"| {name} | {speed(own):.2f} | {speed(runs['TiDAR']) / speed(own):.2f} |")


if __name__ == "__main__":
    main()
