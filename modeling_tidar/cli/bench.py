"""`tidar bench`."""

import argparse
import functools
import importlib.util
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..bench.divergence import divergences
from ..bench.engines import DESCRIPTIONS, SINGLE_ROW
from ..bench.gguf_files import write_gguf_files
from ..bench.lineup import QUANTIZED, Lineup, Workload, file_types_for
from ..bench.llama import LlamaFile, library
from ..bench.loads import busy_core, long_prompt, many_requests
from ..bench.machine import describe_machine
from ..bench.measure import Batch, Table
from ..bench.memory import peak_memory, peaks_by_tuning, start_times
from ..bench.plot import draw
from ..bench.prompts import PROMPTS
from ..bench.public import public_prompts
from ..bench.report import TITLES, as_text
from ..bench.speed import time_engines
from ..bench.step import step_times
from ..checks import check_number
from ..data.prompts import encode_prompt, read_prompts
from .models import (
    Commands,
    add_answer_arguments,
    add_model_arguments,
    generation_options,
    load_model,
    load_stock,
    load_tokenizer,
    optimize,
)

_EXTRA_ENGINES = [name for name in DESCRIPTIONS if name not in ("stock", "tidar", "llama.cpp")]
_MEASURES = ["speed", *TITLES]


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="time TiDAR against stock generate and llama.cpp",
        description="Runs stock generate and TiDAR in turn on each prompt, and prints their speeds, the ratio, tokens "
        "a forward and the share of equal answers. Run nothing else meanwhile.",
        epilog="example: tidar bench --with off llama.cpp --precisions int8 int4 --stock 1",
    )
    add = parser.add_argument
    add(
        "--prompts",
        metavar="FILE",
        help=f'text, JSON Lines, CSV or Parquet, or "public" for 72 from the Hub; default: {len(PROMPTS)} of our own',
    )
    add("--column", default="prompt", help="the column of prompts (default: %(default)s); `category` groups them")
    add("--limit", type=int, metavar="N", help="use the first N prompts of each category")
    add("--stock", type=int, metavar="N", help="time stock generate on only the first N of each category, or 0")
    add("--repeats", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=1, metavar="N", help="default: %(default)s")
    add(
        "--with",
        dest="engines",
        nargs="+",
        default=[],
        choices=[*_EXTRA_ENGINES, "all", "llama.cpp"],
        metavar="ENGINE",
        help="more to time: "
        + ", ".join(f"{name} ({DESCRIPTIONS[name]})" for name in _EXTRA_ENGINES)
        + ", all (of those), llama.cpp (needs llama-cpp-python, and gguf or --gguf)",
    )
    add(
        "--precisions",
        nargs="+",
        default=[],
        choices=[*QUANTIZED, "bfloat16", "float32"],
        help="also run TiDAR, off and llama.cpp in these",
    )
    add("--gguf", nargs="+", default=[], metavar="FILE", help="time llama.cpp on these conversions of the backbone")
    add(
        "--measure",
        nargs="+",
        default=["speed"],
        choices=[*_MEASURES, "all"],
        metavar="NAME",
        help="speed (the default), " + ", ".join(f"{name} ({title})" for name, title in TITLES.items()) + ", or all",
    )
    add("--memory", action="store_true", help="add memory to --measure (Linux or CUDA)")
    add("--tune", action=argparse.BooleanOptionalAction, default=True, help="use the fastest runner, or the plain one")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", metavar="FILE", help="draw the speeds into a .png, .svg or .pdf file; needs matplotlib")
    add_answer_arguments(add_model_arguments(parser), max_new_tokens=160, raw=True)
    parser.set_defaults(run=run)


def _measures(args: argparse.Namespace) -> list[str]:
    asked = {*args.measure, *["memory"] * args.memory}
    return [name for name in _MEASURES if {name, "all"} & asked]


def _ways(args: argparse.Namespace) -> list[str]:
    """Returns the ways of generating whose speed is asked for."""
    every = [name for name in _EXTRA_ENGINES if args.batch_size == 1 or name not in SINGLE_ROW]
    ways = ["stock"] * (args.stock != 0) + ["tidar"] + every * ("all" in args.engines) + args.engines
    return [way for way in dict.fromkeys(ways + ["llama.cpp"] * bool(args.gguf)) if way != "all"]


def _check_needs(args: argparse.Namespace) -> None:
    """Refuses arguments that need a package, a file or a system that is not there."""
    with_llama = "llama.cpp" in _ways(args)
    for is_needed, what, module, package in (
        (args.plot, "--plot", "matplotlib", "matplotlib"),
        (with_llama, "Timing llama.cpp", "llama_cpp", "llama-cpp-python"),
        (with_llama and not args.gguf, "Without --gguf, timing llama.cpp", "gguf", "gguf"),
    ):
        if is_needed and importlib.util.find_spec(module) is None:
            raise ImportError(f"{what} needs {package}, which is not installed.")
    for name in args.gguf:
        if not Path(name).is_file():
            raise FileNotFoundError(f"No such file: {name}")
    if args.plot and not (
        Path(args.plot).parent.is_dir() and Path(args.plot).suffix.lower() in (".png", ".svg", ".pdf")
    ):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, got {args.plot!r}.")
    on_cpu = args.device == "cpu" or not torch.cuda.is_available()
    if "memory" in _measures(args) and sys.platform != "linux" and on_cpu:
        raise ValueError("Measuring memory needs Linux or a GPU.")


def _check_choices(args: argparse.Namespace) -> None:
    """Refuses numbers out of range, and arguments that cannot go together."""
    ways, measures = _ways(args), _measures(args)
    for name, least in (("limit", 1), ("stock", 0), ("repeats", 1), ("batch_size", 1)):
        if getattr(args, name) is not None:
            check_number(f"--{name.replace('_', '-')}", getattr(args, name), least, whole=True)
    if args.beta not in (None, 1) and {"off", "lookup", "masks-32", "requests", "busy", "step"} & {*ways, *measures}:
        raise ValueError(f"--beta {args.beta} needs the quadratic layout, which off, lookup and masks-32 do not use.")
    for name in SINGLE_ROW:
        if name in ways and args.batch_size > 1:
            raise ValueError(f"{name} takes one prompt at a time, and --batch-size is {args.batch_size}.")
    for name in (args.weights, *args.precisions, *measures):
        if not args.tune and name in (*QUANTIZED, "step"):
            raise ValueError(f"--no-tune means the plain runner, and {name} needs the native one.")
    if args.plot and "speed" not in measures:
        raise ValueError("--plot draws speeds. Add speed to --measure.")


def _batches(args: argparse.Namespace) -> list[Batch]:
    if args.prompts == "public":
        rows = public_prompts()
    else:
        rows = read_prompts(args.prompts, args.column) if args.prompts else PROMPTS
    filled = sorted((row for row in rows if row[1].strip()), key=lambda row: row[0])
    if not filled:
        raise ValueError(f"{args.prompts} holds no prompts.")
    if len(filled) < len(rows):
        print(f"Rows left out as empty: {len(rows) - len(filled)}", file=sys.stderr)
    tokenizer, batches = load_tokenizer(args), []
    for category, group in itertools.groupby(filled, key=lambda row: row[0]):
        prompts = [encode_prompt(tokenizer, prompt, not args.raw) for _, prompt in itertools.islice(group, args.limit)]
        for start in range(0, len(prompts), args.batch_size):
            skipped_by = () if args.stock is None or start < args.stock else ("stock",)
            batches.append(Batch(category, prompts[start : start + args.batch_size], skipped_by))
    return batches


def _lineup(args: argparse.Namespace, work: Workload, folder: Path) -> Lineup:
    """Loads the main model and llama.cpp's files. Those that it has to write go into `folder`."""
    options, model = generation_options(args), load_model(args)
    length = max(map(len, work.prompts)) + work.max_new_tokens
    model._parts.backbone.positions.check(length - 1, "prompt and answer")
    if "step" in _measures(args) and (reason := model._runners.why_not_native(model._parts)):
        raise ValueError(f"--measure step needs the native runner, but {reason}.")
    dtype = str(model.dtype).removeprefix("torch.")
    precisions = list(dict.fromkeys([args.weights or dtype, *args.precisions]))
    lineup = Lineup(functools.partial(load_model, args), dtype, precisions, args.tune, *options)
    paths = args.gguf
    if "llama.cpp" in args.engines and not paths:
        paths = write_gguf_files(model.backbone, dict.fromkeys(file_types_for(own)[0] for own in precisions), folder)
    for file in map(LlamaFile, paths):
        if lineup.files.setdefault(file.file_type, file) is not file:
            raise ValueError(f"--gguf takes one file of each type, and two are {file.file_type}.")
    lineup.models[precisions[0]] = optimize(model, args.weights) if args.tune else model
    return lineup


def _settings(args: argparse.Namespace, lineup: Lineup, work: Workload) -> dict[str, Any]:
    names = ("model", "max_new_tokens", "temperature", "batch_size", "repeats")
    settings = {name: getattr(args, name) for name in names}
    settings |= {name: own for name, own in (lineup.drafting | {"weights": args.weights}).items() if own is not None}
    settings |= {"prompts": len(work.prompts), "dtype": lineup.dtype, "tuned": lineup.runner != "plain"}
    settings |= {"runner": lineup.runner, "device": lineup.model().device.type, **describe_machine()}
    if lineup.files:
        settings |= {"llama_cpp_python": library().__version__, "flash_attention": lineup.flash_attention}
    return settings


def _result(args: argparse.Namespace, lineup: Lineup, work: Workload, batches: list[Batch]) -> dict[str, Any]:
    stock = functools.partial(load_stock, args)
    tables: dict[str, Callable[[Lineup, Workload], Table]] = {
        "kl": divergences,
        "long-prompt": long_prompt,
        "requests": many_requests,
        "busy": busy_core,
        "step": step_times,
        "start": functools.partial(start_times, load_stock=stock),
        "memory": functools.partial(peak_memory, load_stock=stock, rows=args.batch_size),
    }
    result: dict[str, Any] = {}
    for name in _measures(args):
        if name == "speed":
            result |= time_engines(lineup, work, _ways(args), batches)
        else:
            result[name] = tables[name](lineup, work)
    if "memory" in result:
        result["peak_memory_mb"] = peaks_by_tuning(result["memory"])
    return {"settings": _settings(args, lineup, work), **result}


def run(args: argparse.Namespace) -> None:
    _check_choices(args)
    _check_needs(args)
    generation_options(args)
    batches = _batches(args)
    prompts = [prompt for batch in batches for prompt in batch.prompts]
    work = Workload(prompts, args.max_new_tokens, args.repeats, with_stock=args.stock != 0)
    with tempfile.TemporaryDirectory(prefix="tidar-gguf-", ignore_cleanup_errors=True) as folder:
        result = _result(args, _lineup(args, work, Path(folder)), work, batches)
    print(json.dumps(result, indent=2) if args.json else as_text(result))
    if args.plot:
        draw(result, args.plot)
