"""Compares a native step with a pass that only reads the weights once, and gives Python's share of the step."""

import argparse
import statistics
import time
from typing import Any, NamedTuple

from modeling_tidar.bench.engines import COLD, WAYS, Stopwatch
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.prompts import default_prompts
from modeling_tidar.cli import models
from modeling_tidar.data.batches import left_padded
from modeling_tidar.data.prompts import encode_prompt, read_prompts
from modeling_tidar.runners.native import diagnostics


class Decode(NamedTuple):
    """What follows the first token of an answer."""

    steps: int
    tokens: int
    seconds: float
    native_seconds: float


def time_decode(model: Any, options: dict[str, Any], prompt: list[int]) -> Decode:
    watch = Stopwatch(lambda: (time.perf_counter(), diagnostics.seconds_inside()))
    inputs = left_padded([prompt], model.device)
    stats = model.generate(**inputs, **options, **COLD, streamer=watch, return_dict_in_generate=True).draft_stats
    (start, native_start), (end, native_end) = watch.readings
    return Decode(sum(stats.accepted_histogram) - 1, stats.tokens - 1, end - start, native_end - native_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", metavar="FILE", help="default: those of `tidar bench`")
    parser.add_argument("--count", type=int, default=9, help="of prompts, spread over the file (default: %(default)s)")
    models.add_answer_arguments(models.add_model_arguments(parser), max_new_tokens=160)
    args = parser.parse_args()
    sampling, drafting = models.generation_options(args)
    options = sampling | drafting | {"max_new_tokens": args.max_new_tokens, "runner": "native"}
    plan = models.plan_of(args, keeps_originals=True)
    model = models.optimize(models.load_model(plan, args), args.weights)
    tokenizer = plan.backbone.load_tokenizer()
    rows = read_prompts(args.prompts, "prompt") if args.prompts else default_prompts()
    prompts = [encode_prompt(tokenizer, text) for _, text in rows[:: max(1, len(rows) // args.count)][: args.count]]
    decodes: dict[str, list[Decode]] = {"off": [], "tidar": []}
    reads = []
    for prompt in [prompts[0], *prompts]:  # The first warms up.
        for way in decodes:
            decodes[way].append(time_decode(model, options | WAYS[way][1], prompt))
            reads += [diagnostics.read_seconds(model) for _ in range(3)]
    read = statistics.median(reads)
    print(describe_machine())
    print(f"Reading {diagnostics.weight_bytes(model) / 1e6:.0f} MB of weights takes {1000 * read:.2f} ms.")
    for way, parts in decodes.items():
        steps, tokens, seconds, native_seconds = map(sum, zip(*parts[1:], strict=True))
        if not steps:
            parser.error("The answers must have two tokens or more.")
        print(
            f"{way}: a step takes {seconds / steps / read:.2f}x that, gives {tokens / steps:.2f} tokens, "
            f"and spends {1 - native_seconds / seconds:.1%} of its time in Python."
        )


if __name__ == "__main__":
    main()
