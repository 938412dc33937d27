"""Times the native runner on one model: steps by their slots, prefill, and a long text. Run nothing else meanwhile.

python scripts/step_times.py HuggingFaceTB/SmolLM3-3B --weights int4 --long 12000
"""

import argparse
import statistics
import time

import torch

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.engines import Stopwatch
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Tree

SLOTS = (1, 2, 4, 6, 8, 12, 16)
PREFILL_TOKENS, DECODED_TOKENS = 512, 48


def step_seconds(model: TiDARForCausalLM, rounds: int) -> dict[int, float]:
    """Returns the median time of a step by its slots. The sizes take turns."""
    runner = model.runtime.runner("native")
    row = runner.open()
    times: dict[int, list[float]] = {slots: [] for slots in SLOTS}
    for _ in range(rounds):
        for slots in SLOTS:
            plan = Plan().add(row, Tree.chain(list(range(100, 100 + slots))))
            start = time.perf_counter()
            runner.run(plan)
            times[slots].append(time.perf_counter() - start)
    return {slots: statistics.median(seconds) for slots, seconds in times.items()}


def answer_seconds(model: TiDARForCausalLM, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Returns the time to the first token and the time from there on, without guesses, after random tokens."""
    prompt, watch = torch.randint(100, 10_000, (1, prompt_tokens)), Stopwatch()
    options = {"max_new_tokens": new_tokens, "eos_token_id": None, "do_sample": False, "drafting": "off"}
    start = time.perf_counter()
    model.generate(prompt, streamer=watch, prefix_cache=False, **options)
    first, last = watch.readings
    return first - start, last - first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a dense one")
    parser.add_argument("--weights")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--long", type=int, metavar="TOKENS", help="also time a text of this length")
    args = parser.parse_args()
    model = TiDARForCausalLM.from_backbone(args.model, weights=args.weights)
    print(describe_machine())
    for slots, seconds in step_seconds(model, args.rounds).items():
        print(f"a step of {slots} slots: {1000 * seconds:.1f} ms")
    weights = sum(weight.numel() for name, weight in model.backbone.named_parameters() if ".layers." in name)
    speed = PREFILL_TOKENS / statistics.median(answer_seconds(model, PREFILL_TOKENS, 1)[0] for _ in range(3))
    print(f"prefill of {PREFILL_TOKENS}: {speed:.1f} tokens a second, {2 * weights * speed / 1e9:.0f} GOPS in products")
    if args.long:
        prefill, decoding = answer_seconds(model, args.long, DECODED_TOKENS)
        speeds = args.long / prefill, (DECODED_TOKENS - 1) / decoding
        print(f"{args.long} tokens: prefill {speeds[0]:.1f} and decoding {speeds[1]:.1f} tokens a second")


if __name__ == "__main__":
    main()
