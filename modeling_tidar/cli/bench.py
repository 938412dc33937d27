"""`tidar bench`."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..bench.divergence import divergences
from ..bench.engines import STOCK_WAYS, WAYS
from ..bench.gguf_files import write_gguf_files
from ..bench.lineup import QUANTIZED, Lineup, file_types_for
from ..bench.llama import LlamaProcess, library
from ..bench.machine import describe_machine
from ..bench.measure import Batch
from ..bench.prompts import prompts_by_category, thinking_variables
from ..bench.report import as_text, draw
from ..bench.speed import time_engines, time_requests
from ..checks import check_number
from ..data.prompts import encode_prompt
from ..loading.plan import LoadPlan
from ..runners.native.weights.packed import is_packed
from . import models

_MORE_WAYS = [way for way in WAYS if way not in ("stock", "tidar", "assisted")]
_SINGLE_ROW = {"prompt-lookup", "assisted", "llama.cpp"}
_MEASURES = ("speed", "kl", "requests")
_WITH_HELP = "more to time: " + ", ".join(f"{way} ({WAYS[way][0]})" for way in _MORE_WAYS) + ", all of those, "
_WITH_HELP += "llama.cpp, assisted (stock generate, with the smaller model of --drafter as assistant_model)"


def add_to(add_command: models.AddCommand) -> None:
    parser = add_command(
        "bench",
        description="Times stock generate and TiDAR in turn on each prompt. Run nothing else meanwhile.",
        epilog="example: tidar bench --with off llama.cpp --precisions int8 int4 --stock 1",
    )
    add = parser.add_argument
    add_list = functools.partial(add, nargs="+", default=[])
    add("--prompts", metavar="FILE", help='text, JSON Lines, CSV, Parquet, or "public" for 72 from the Hub')
    add("--column", default="prompt", help="the column of prompts (default: %(default)s); `category` groups them")
    add("--limit", type=int, metavar="N", help="use the first N prompts of each category")
    add("--stock", type=int, metavar="N", help="time stock generate on only the first N of each category, or 0")
    add("--thinking", choices=("on", "off", "half"), help="half: on every second prompt; default: the chat template's")
    add("--repeats", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=1, metavar="N", help="default: %(default)s")
    add_list(
        "--with", dest="ways", choices=[*_MORE_WAYS, "all", "llama.cpp", "assisted"], metavar="ENGINE", help=_WITH_HELP
    )
    add_list("--precisions", choices=[*QUANTIZED, "bfloat16", "float32"], help="more, for TiDAR, off and llama.cpp")
    add_list("--gguf", metavar="FILE", help="time llama.cpp on these conversions of the backbone")
    add_list("--measure", choices=[*_MEASURES, "all"], help="default: speed; kl is from float32; requests: 8 at once")
    add("--tune", action=argparse.BooleanOptionalAction, default=True, help="use the fastest runner, or the plain one")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", metavar="FILE", help="draw the speeds into a .png, .svg or .pdf file; needs matplotlib")
    models.add_answer_arguments(models.add_model_arguments(parser), max_new_tokens=160, raw=True)
    parser.set_defaults(run=run)


def _check(args: argparse.Namespace, ways: list[str], measures: list[str]) -> None:
    """Refuses numbers out of range, arguments that cannot go together, and missing packages and files."""
    for name, least in (("limit", 1), ("stock", 0), ("repeats", 1), ("batch_size", 1)):
        if getattr(args, name) is not None:
            check_number(f"--{name.replace('_', '-')}", getattr(args, name), least, whole=True)
    if args.beta not in (None, 1) and (clashes := {"off", "lookup", "masks-32", "requests"} & {*ways, *measures}):
        raise ValueError(f"--beta {args.beta} needs the quadratic layout, which {min(clashes)} does not use.")
    if args.batch_size > 1 and (clashes := _SINGLE_ROW & set(ways)):
        raise ValueError(f"{min(clashes)} takes one prompt at a time, and --batch-size is {args.batch_size}.")
    if not args.tune and (clashes := set(QUANTIZED) & {args.weights, *args.precisions}):
        raise ValueError(f"--no-tune means the plain runner, and {min(clashes)} needs the native one.")
    if args.plot and "speed" not in measures:
        raise ValueError("--plot draws speeds. Add speed to --measure.")
    if args.plot and not (Path(args.plot).parent.is_dir() and args.plot.lower().endswith((".png", ".svg", ".pdf"))):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, got {args.plot!r}.")
    for is_needed, what, module, package in (
        (args.plot, "--plot", "matplotlib", "matplotlib"),
        ("llama.cpp" in ways, "Timing llama.cpp", "llama_cpp", "llama-cpp-python"),
    ):
        if is_needed and importlib.util.find_spec(module) is None:
            raise ImportError(f"{what} needs {package}, which is not installed.")
    if missing := [name for name in args.gguf if not Path(name).is_file()]:
        raise FileNotFoundError(f"No such file: {missing[0]}")


def _batches(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> list[Batch]:
    groups = prompts_by_category(args.prompts, args.column)
    batches = []
    for category, texts in groups.items():
        prompts = [
            encode_prompt(tokenizer, text, not args.raw, **thinking_variables(args.thinking, index))
            for index, text in enumerate(texts[: args.limit])
        ]
        for start in range(0, len(prompts), args.batch_size):
            skipped_by = () if args.stock is None or start < args.stock else ("stock",)
            batches.append(Batch(category, prompts[start : start + args.batch_size], skipped_by))
    return batches


def _lineup(
    args: argparse.Namespace, plan: LoadPlan, prompts: list[list[int]], folder: Path, process: LlamaProcess
) -> Lineup:
    """Loads the main model and llama.cpp's files. Those that it has to write go into `folder`."""
    sampling, drafting = models.generation_options(args)
    main = models.load_model(plan, args)
    main.parts.backbone.positions.check(max(map(len, prompts)) + args.max_new_tokens - 1, "prompt and answer")
    dtype = str(main.dtype).removeprefix("torch.")
    precisions = list(dict.fromkeys([args.weights or dtype, *args.precisions]))
    paths = args.gguf
    is_loaded_from_file = False
    if "llama.cpp" in args.ways and not paths and plan.gguf:
        paths = [plan.gguf.path]
        is_loaded_from_file = True
    elif "llama.cpp" in args.ways and not paths:
        paths = write_gguf_files(main.backbone, dict.fromkeys(file_types_for(name)[0] for name in precisions), folder)

    @functools.cache
    def model(precision: str) -> Any:
        weights = precision if precision in QUANTIZED else None
        loaded = main
        if precision != precisions[0]:
            options = plan.options | {"dtype": dtype if weights else precision}
            loaded = models.load_model(dataclasses.replace(plan, options=options), args)
        if args.tune:
            models.optimize(loaded, weights).runtime.prepare()
            models.say_what_guesses(loaded, plan, args)
        return loaded

    if not args.tune:
        drafting["runner"] = "plain"
    return Lineup(
        model=model,
        dtype=dtype,
        precisions=precisions,
        sampling=sampling,
        drafting=drafting,
        prompts=prompts,
        max_new_tokens=args.max_new_tokens,
        repeats=args.repeats,
        llama_process=process,
        files=process.load(paths),
        is_loaded_from_file=is_loaded_from_file,
    )


def _settings(args: argparse.Namespace, lineup: Lineup) -> dict[str, Any]:
    runner = lineup.main.runtime.prepare() if args.tune else "plain"
    names = ("model", "drafter", "weights", "thinking", "max_new_tokens", "temperature", "batch_size", "repeats")
    settings = {name: getattr(args, name) for name in names} | lineup.drafting
    settings |= {"prompts": len(lineup.prompts), "dtype": lineup.dtype, "tuned": runner != "plain", "runner": runner}
    settings |= {"device": lineup.main.device.type, **describe_machine()}
    if lineup.files:
        settings |= {"llama_cpp_python": library().__version__, "flash_attention": lineup.flash_attention}
    return {name: value for name, value in settings.items() if value is not None}


def _ways(args: argparse.Namespace) -> list[str]:
    """Returns the engines to time, in the order of the table."""
    ways = ["tidar"] if args.stock == 0 else ["stock", "tidar"]
    if "all" in args.ways:
        ways += [way for way in _MORE_WAYS if args.batch_size == 1 or way not in _SINGLE_ROW]
    ways += [way for way in args.ways if way != "all"]
    if args.gguf:
        ways.append("llama.cpp")
    return list(dict.fromkeys(ways))


def run(args: argparse.Namespace) -> None:
    measures = args.measure or ["speed"]
    if "all" in measures:
        measures = list(_MEASURES)
    ways = _ways(args)
    _check(args, ways, measures)
    plan, tokenizer = models.with_tokenizer(models.plan_of(args, keeps_originals=True))
    batches = _batches(args, tokenizer)
    with tempfile.TemporaryDirectory(prefix="tidar-gguf-") as folder, LlamaProcess() as process:
        lineup = _lineup(args, plan, [prompt for batch in batches for prompt in batch.prompts], Path(folder), process)
        if is_packed(lineup.main) and not {*ways}.isdisjoint(STOCK_WAYS):
            print("Leaving out stock generate, which needs the original weights.", file=sys.stderr)
            ways = [way for way in ways if way not in STOCK_WAYS]
        tables: dict[str, Any] = {}
        if "speed" in measures:
            tables["engines"] = time_engines(lineup, ways, batches)
        if "kl" in measures:
            tables["kl"] = divergences(lineup)
        if "requests" in measures:
            tables["requests"] = time_requests(lineup)
        result = {"settings": _settings(args, lineup), **tables}
    print(json.dumps(result, indent=2) if args.json else as_text(result))
    if args.plot:
        draw(result, args.plot)
