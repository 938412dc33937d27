"""Measures TiDAR on a GPU, with no network and no `datasets`.

First the cost of a tuned step against its slots, for random weights in the shapes of real models, beside a token of
stock `generate`. Then a small model, trained from scratch on Python's standard library, and timed end to end.
"""

import argparse
import statistics
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.bench.engines import make_engine
from modeling_tidar.bench.measure import Batch, measure, summarize
from modeling_tidar.bench.report import as_text
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen2.5-1.5B": ("qwen2", 151936, (28, 1536, 8960, 12, 2)),
    "Qwen3-8B": ("qwen3", 151936, (36, 4096, 12288, 32, 8)),
    "small": ("llama", 256, (6, 384, 1024, 6, 2)),
}
BLOCK_SIZE, CACHED, NEW_TOKENS = 8, 200, 32


def build(shape: str, device: str) -> Any:
    family, vocabulary, sizes = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | {"vocab_size": vocabulary, "eos_token_id": None}
    with torch.device(device):
        return TiDARForCausalLM(TiDARConfig(AutoConfig.for_model(family, **settings), block_size=BLOCK_SIZE))


@torch.no_grad()
def step_costs(shape: str, device: str) -> None:
    model = build(shape, device).to(torch.bfloat16).eval().optimize_for_generation()
    runner = model._runners.new(model._parts, "auto")
    row = runner.open()
    runner.run(Plan().add(row, Tree([Guess(1)], [-1], []), [1] * (CACHED - 1)))
    runner.keep([[0]])
    prompt = torch.ones(1, CACHED, dtype=torch.long, device=device)
    jobs: dict[Any, Callable[[], Any]] = {
        f"stock {tokens}": partial(model.backbone.generate, prompt, max_new_tokens=tokens, do_sample=False)
        for tokens in (1, 1 + NEW_TOKENS)
    }
    for slots in (1, 16, 32, 64, 128, 256):
        tokens = slots - slots // 2
        tree = Tree([Guess(1)] * tokens, [-1] + [0] * (tokens - 1), [0] * (slots // 2 // BLOCK_SIZE))
        jobs[slots] = partial(runner.run, Plan().add(row, tree))
    times: dict[Any, list[float]] = {name: [] for name in jobs}
    for _ in range(8):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            torch.get_device_module(device).synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    # The first rounds record the CUDA graphs.
    medians = {name: statistics.median(own[3:]) for name, own in times.items()}
    stock = (medians.pop(f"stock {1 + NEW_TOKENS}") - medians.pop("stock 1")) / NEW_TOKENS
    print(f"{shape}, {model._runners.prepare(model._parts)} runner: stock generate takes {stock:.1f} ms a token")
    print(
        *(f"  {slots:3} slots: {cost:.1f} ms, {cost / stock:.2f} tokens" for slots, cost in medians.items()), sep="\n"
    )


def end_to_end(device: str, seconds: float, rows: int) -> None:
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long()
    seen, held_out = text[:-100_000].unfold(0, 384, 1), text[-100_000:].view(8, -1)[:, :128]
    model = build("small", device).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    start = time.perf_counter()
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * min(20 * done, 1 - done)
        ids = seen[torch.randint(len(seen), (rows,))].to(device)
        with torch.autocast(device, torch.bfloat16):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model = model.to(torch.bfloat16).eval().optimize_for_generation()
    names = ("stock", "tidar", "masks", "off", "plain")
    engines = {name: make_engine(name, model, {"do_sample": False}) for name in names}
    runs = measure(engines, [Batch("", [prompt]) for prompt in held_out.tolist()], 128, 1)
    settings = {"trained_seconds": seconds, "device": device, "runner": model._runners.prepare(model._parts)}
    print(as_text({"settings": settings, "engines": summarize(runs)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES)[:2], choices=SHAPES)
    parser.add_argument("--train-seconds", type=float, default=60, help="0 leaves the small model out")
    parser.add_argument("--train-rows", type=int, default=64, help="rows in a training step")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To try the script without one: --device cpu --shapes small --train-rows 1")
    torch.manual_seed(0)
    for shape in args.shapes:
        step_costs(shape, args.device)
    if args.train_seconds:
        end_to_end(args.device, args.train_seconds, args.train_rows)


if __name__ == "__main__":
    main()
