"""`tidar bench`."""

import argparse
import functools
import importlib.util
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from ..bench.engines import DESCRIPTIONS, SINGLE_ROW, make_engine
from ..bench.measure import Batch, answers_in, measure, share_equal, summarize
from ..bench.memory import peak_memory
from ..bench.prompts import PROMPTS
from ..bench.report import as_text, draw
from ..checks import check_number
from ..data.prompts import encode_prompt, read_prompts
from .models import Commands, add_model_arguments, generation_options, load_model, load_tokenizer, tune

_EXTRA_ENGINES = [name for name in DESCRIPTIONS if name not in ("stock", "tidar", "llama.cpp")]


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="time TiDAR against stock generate",
        description="Runs stock generate and TiDAR in turn on each prompt, and prints their speeds, the ratio, tokens "
        "a forward and the share of equal answers. Run nothing else meanwhile.",
        epilog="example: tidar bench --model runs/smollm2-drafter --prompts prompts.jsonl --with masks off",
    )
    add = parser.add_argument
    add("--prompts", metavar="FILE", help="text, JSON Lines, CSV or Parquet; default: six of our own")
    add("--column", default="prompt", help="the column of prompts (default: %(default)s); `category` groups them")
    add("--limit", type=int, metavar="N", help="use the first N prompts of each category")
    add("--repeats", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=1, metavar="N", help="default: %(default)s")
    add(
        "--with",
        dest="engines",
        nargs="+",
        default=[],
        choices=[*_EXTRA_ENGINES, "all"],
        metavar="ENGINE",
        help="more to time: all, or " + ", ".join(f"{name} ({DESCRIPTIONS[name]})" for name in _EXTRA_ENGINES),
    )
    add("--gguf", metavar="FILE", help="also time llama.cpp on this conversion of the backbone; needs llama-cpp-python")
    add("--tune", action=argparse.BooleanOptionalAction, default=True, help="use the compiled runner; default: yes")
    add("--memory", action="store_true", help="also measure peak memory on the longest prompt (Linux or CUDA)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", metavar="FILE", help="draw the speeds into a .png, .svg or .pdf file; needs matplotlib")
    add_model_arguments(parser, max_new_tokens=160)
    parser.set_defaults(run=run)


def _engine_names(args: argparse.Namespace) -> list[str]:
    """Checks the arguments, and returns the engines that they ask for."""
    for name in ("limit", "repeats", "batch_size"):
        if getattr(args, name) is not None:
            check_number(f"--{name.replace('_', '-')}", getattr(args, name), 1, whole=True)
    for flag, module, package in (("plot", "matplotlib", "matplotlib"), ("gguf", "llama_cpp", "llama-cpp-python")):
        if getattr(args, flag) and importlib.util.find_spec(module) is None:
            raise ImportError(f"--{flag} needs {package}, which is not installed.")
    if args.gguf and not Path(args.gguf).is_file():
        raise FileNotFoundError(f"No such file: {args.gguf}")
    if args.plot and not (
        Path(args.plot).parent.is_dir() and Path(args.plot).suffix.lower() in (".png", ".svg", ".pdf")
    ):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, got {args.plot!r}.")
    if args.memory and sys.platform != "linux" and (args.device == "cpu" or not torch.cuda.is_available()):
        raise ValueError("--memory needs Linux or a GPU.")
    every = [name for name in _EXTRA_ENGINES if args.batch_size == 1 or name not in SINGLE_ROW]
    names = ["stock", "tidar", *(every if "all" in args.engines else args.engines), *["llama.cpp"] * bool(args.gguf)]
    if args.beta not in (None, 1) and {"off", "lookup", "masks-32"} & set(names):
        raise ValueError(f"--beta {args.beta} needs the quadratic layout, which off, lookup and masks-32 do not use.")
    for name in SINGLE_ROW:
        if name in names and args.batch_size > 1:
            raise ValueError(f"{name} takes one prompt at a time, and --batch-size is {args.batch_size}.")
    return list(dict.fromkeys(names))


def _batches(args: argparse.Namespace) -> list[Batch]:
    rows = read_prompts(args.prompts, args.column) if args.prompts else PROMPTS
    filled = sorted((row for row in rows if row[1].strip()), key=lambda row: row[0])
    if not filled:
        raise ValueError(f"{args.prompts} holds no prompts.")
    if len(filled) < len(rows):
        print(f"Rows left out as empty: {len(rows) - len(filled)}", file=sys.stderr)
    tokenizer, batches = load_tokenizer(args), []
    for category, group in itertools.groupby(filled, key=lambda row: row[0]):
        prompts = [encode_prompt(tokenizer, prompt, not args.raw) for _, prompt in itertools.islice(group, args.limit)]
        batches += [Batch(category, prompts[i : i + args.batch_size]) for i in range(0, len(prompts), args.batch_size)]
    return batches


def run(args: argparse.Namespace) -> None:
    names = _engine_names(args)
    sampling, drafting = generation_options(args)
    batches, model = _batches(args), load_model(args)
    prompts = [prompt for batch in batches for prompt in batch.prompts]
    longest = max(prompts, key=len)
    length = len(longest) + args.max_new_tokens
    model._parts.backbone.positions.check(length - 1, "prompt and answer")
    tuned = args.tune and tune(model)
    engines = {name: make_engine(name, model, sampling, drafting, length, args.gguf) for name in names}
    runs = measure(engines, batches, args.max_new_tokens, args.repeats)
    settings = {
        name: getattr(args, name) for name in ("model", "max_new_tokens", "temperature", "batch_size", "repeats")
    }
    settings |= {name: value for name, value in drafting.items() if value is not None}
    settings |= {"prompts": len(prompts), "dtype": str(model.dtype).removeprefix("torch."), "tuned": tuned}
    settings |= {"device": model.device.type, "threads": torch.get_num_threads()}
    settings |= {"torch": torch.__version__, "transformers": transformers.__version__}
    result: dict[str, Any] = {"settings": settings, "engines": summarize(runs)}
    if model.dtype != torch.float32 and not args.temperature and args.batch_size == 1 and len(prompts) > 1:
        # With 16 bits, a near-tie can flip between any two shapes of forward. This is how often it does without TiDAR.
        print("Comparing stock generate with itself in padded batches.", file=sys.stderr)
        padded = [engines["stock"](prompts[i : i + 8], args.max_new_tokens) for i in range(0, len(prompts), 8)]
        found = [answer for answers in padded for answer in answers.tokens]
        result["stock_equal_in_padded_batches"] = share_equal(found, answers_in(runs["stock"])[: len(prompts)])
    if args.memory:
        load = functools.partial(load_model, args)
        result["peak_memory_mb"] = peak_memory(load, [longest] * args.batch_size, args.max_new_tokens, tuned)
    print(json.dumps(result, indent=2) if args.json else as_text(result))
    if args.plot:
        draw(result, args.plot)
