"""Measures TiDAR on a GPU, with no network and no `datasets`, and prints Markdown.

First the cost of a step against its slots, for random weights in the shapes of real models, beside a token of stock
`generate` with a static cache and CUDA graphs. Then a small model, trained from scratch on Python's standard library,
and timed end to end. The parts compile side by side, each in a process, and are then timed one after the other.
"""

import argparse
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import AutoConfig

from modeling_tidar import TiDARConfig, TiDARForCausalLM
from modeling_tidar.bench.engines import make_engine
from modeling_tidar.bench.measure import Batch, measure, speed, tokens_per_forward
from modeling_tidar.drafting.plan import Plan, SamplingParams
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.engine.engine import Engine
from modeling_tidar.runners.compiled.runner import CompiledRunner

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen2.5-1.5B": ("qwen2", 151936, (28, 1536, 8960, 12, 2)),
    "Qwen3-8B": ("qwen3", 151936, (36, 4096, 12288, 32, 8)),
    "small": ("llama", 256, (6, 384, 1024, 6, 2)),
    "tiny": ("llama", 256, (2, 128, 256, 4, 2)),
}
BLOCK_SIZE, CACHED, NEW_TOKENS, SLOTS = 8, 200, 32, (1, 16, 64, 256)
LONG = 4000
_prepared: list[Callable[[], Any]] = []  # In a part's own process.


def build(shape: str, args: argparse.Namespace) -> Any:
    family, vocabulary, sizes = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | {
        "vocab_size": vocabulary,
        "eos_token_id": None,
        "max_position_embeddings": 8192,
    }
    drafter: Any = {"drafter_rank": 32, "previous_token_head": True, "head_reach": 2} if args.drafter else {}
    torch.manual_seed(0)
    with torch.device(args.device):
        return TiDARForCausalLM(TiDARConfig(AutoConfig.for_model(family, **settings), block_size=BLOCK_SIZE, **drafter))


def compiled(model: Any) -> Any:
    """Compiles the model, or fails with the reason."""
    model.eval().optimize_for_generation().runtime.runner("compiled")
    return model


@torch.no_grad()
def prepare_steps(shape: str, args: argparse.Namespace) -> None:
    model = build(shape, args).to(args.dtype)
    runner = compiled(model).runtime.runner("compiled")
    row = runner.open()
    runner.run(Plan().add(row, Tree([Guess(1)], [-1], []), [1] * (CACHED - 1)))
    runner.keep([[0]])
    stock = make_engine("compiled", model, {"do_sample": False}, length=CACHED + NEW_TOKENS + 1)
    jobs: dict[Any, Callable[[], Any]] = {
        name: partial(stock, [[1] * CACHED], count) for name, count in (("all", 1 + NEW_TOKENS), ("first", 1))
    }
    for slots in SLOTS:
        tokens = slots - slots // 2
        tree = Tree([Guess(1)] * tokens, [-1] + [0] * (tokens - 1), [0] * (slots // 2 // BLOCK_SIZE))
        jobs[slots] = partial(runner.run, Plan().add(row, tree, params=SamplingParams()))
    late = model.runtime.runner("compiled")
    kv = [part[:, :1].expand(-1, LONG, -1) for part in runner.read_kv(row)]
    jobs["late"] = partial(late.run, Plan().add(late.open(kv), Tree([Guess(1)], [-1], []), params=SamplingParams()))
    time_steps(jobs, 3)
    _prepared.append(partial(time_steps, jobs, 15))


@torch.no_grad()
def time_steps(jobs: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """Returns the median milliseconds of each job, and of a stock token. Each job ends with a wait for the device."""
    times: dict[Any, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(found) for name, found in times.items()}
    return medians | {"stock": (medians["all"] - medians["first"]) / NEW_TOKENS}


def prepare_trained(shape: str, args: argparse.Namespace) -> None:
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long()
    seen, held_out = text[:-100_000].unfold(0, 384, 1), text[-100_000:].view(8, -1)[:, :128]
    model = build(shape, args).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    start = time.perf_counter()
    while (done := (time.perf_counter() - start) / args.train_seconds) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * min(20 * done, 1 - done)
        ids = seen[torch.randint(len(seen), (args.train_rows,))].to(args.device)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == torch.bfloat16):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    _prepared.append(partial(time_trained, model.to(args.dtype), held_out.tolist()))


def host_milliseconds(engine: Callable[..., Any], prompts: list[list[int]]) -> float:
    """Returns the median time of a step, less the runner's part of it. What is left has the waits for guesses."""
    waits, steps = [0.0], list[float]()

    def waiting(method: Callable[..., Any], *arguments: Any) -> Any:
        start, result = time.perf_counter(), method(*arguments)
        waits[0] += time.perf_counter() - start
        return result

    def stepping(method: Callable[..., Any], *arguments: Any) -> Any:
        waits[0], start = 0.0, time.perf_counter()
        result = method(*arguments)
        steps.append(time.perf_counter() - start - waits[0])
        return result

    def timed(owner: type, name: str, timer: Callable[..., Any]) -> Any:
        return mock.patch.object(owner, name, autospec=True, side_effect=partial(timer, getattr(owner, name)))

    with timed(CompiledRunner, "run", waiting), timed(Engine, "step", stepping):
        for prompt in prompts:
            engine([prompt], 128)
    return 1000 * statistics.median(steps)


def time_trained(model: Any, prompts: list[list[int]]) -> tuple[list[str], float]:
    """Returns the lines of its table, and the host's milliseconds in a step of 64 slots."""
    # Not before, since this measures the costs that "auto" goes by.
    make, ours = partial(make_engine, model=compiled(model), sampling={"do_sample": False}), {"runner": "compiled"}
    engines = {name: make(name, drafting=ours) for name in ("stock", "off", "tidar", "sampled")}
    engines["tree of 64"] = make("tidar", drafting=ours | {"drafting": "tree", "draft_slots": 64})
    for name, prompt in itertools.product(("sampled", "off", "tidar", "tree of 64"), prompts):
        engines[name]([prompt], 128)  # It captures its graphs.
    runs = measure(engines, [Batch("", [prompt]) for prompt in prompts], 128, 1)
    lines = [
        f"| {name} | {speed(ran):.0f} | {speed(ran) / speed(runs['off']):.2f} | {tokens_per_forward(ran) or 1:.2f} |"
        for name, ran in runs.items()
    ]
    return lines, host_milliseconds(engines["tree of 64"], prompts)


def time_prepared() -> Any:
    return _prepared[0]()


def report(args: argparse.Namespace, steps: dict[str, dict[Any, float]], lines: list[str], host: float) -> None:
    name = torch.cuda.get_device_name() if args.device == "cuda" else "a CPU"
    print(f"\n{name}, {args.dtype}, torch {torch.__version__}, Transformers {transformers.__version__}\n")
    heads = [
        "shape",
        "stock token, ms",
        *(f"{slots} slots, ms" for slots in SLOTS),
        f"1 after {LONG} tokens, ms",
        "1 over stock",
        "64 over 1",
    ]
    print(f"| {' | '.join(heads)} | host's share at 64 |\n" + "| --- " * (len(heads) + 1) + "|")
    for shape, ms in steps.items():
        figures = [ms["stock"], *(ms[slots] for slots in SLOTS), ms["late"], ms[1] / ms["stock"], ms[64] / ms[1]]
        print(f"| {shape} | {' | '.join(f'{figure:.2f}' for figure in figures)} | {host / (host + ms[64]):.0%} |")
    print(f"\n| trained for {args.train_seconds:g} s | tokens a second | over off | tokens a forward |")
    print("| --- " * 4 + "|", *lines, f"\nThe host takes {host:.2f} ms of its steps with trees of 64 slots.", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES)[:2], choices=SHAPES)
    parser.add_argument("--drafter", action="store_true", help="add LoRAs and the previous-token head")
    parser.add_argument("--trained", default="small", choices=SHAPES, help="the shape of the model that is trained")
    parser.add_argument("--train-seconds", type=float, default=60)
    parser.add_argument("--train-rows", type=int, default=64, help="rows in a training step")
    parser.add_argument("--tests", action="store_true", help="run the GPU's tests while the models compile")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            "PyTorch finds no GPU. To try it without one: --device cpu --shapes tiny --trained tiny --train-rows 1"
        )
    args.dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    parts = [*((prepare_steps, shape) for shape in args.shapes), (prepare_trained, args.trained)]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in parts]
    preparing = [pool.submit(*part, args) for pool, part in zip(pools, parts, strict=True)]
    tests = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", "tests/runners/compiled", "tests/backbone"]
    status = subprocess.run(tests, cwd=Path(__file__).parents[1], check=False).returncode if args.tests else 0
    for future in preparing:
        future.result()
    *steps, trained = (pool.submit(time_prepared).result() for pool in pools)
    report(args, dict(zip(args.shapes, steps, strict=True)), *trained)
    print(f"The tests have {'failed' if status else 'passed'}." * args.tests)
    sys.exit(status)


if __name__ == "__main__":
    main()
