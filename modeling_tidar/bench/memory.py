"""Measures peak memory and the wait at the start. Each engine gets a fresh process, which has one of each."""

import functools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from .engines import generate_answers
from .lineup import QUANTIZED, Lineup, Workload
from .measure import Table


@dataclass(frozen=True)
class _Program:
    """What a fresh process does. With `optimizes`, it calls `optimize_for_generation(weights)` after `load`."""

    description: str
    load: Callable[[], Any]
    options: dict[str, Any]
    optimizes: bool = False
    weights: str | None = None
    may_compile: bool = True


def peak_megabytes(device: str) -> float:
    """Returns the most memory that this process has held on `device`."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    # Not `ru_maxrss`, which a process inherits from its parent.
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _times(program: _Program, prompts: list[list[int]], max_new_tokens: int) -> tuple[float, float]:
    """Runs the program. Returns the seconds of loading, and those from there to the end of the answers."""
    start = time.perf_counter()
    model = program.load()
    loaded = time.perf_counter()
    if not program.may_compile:
        torch.compiler.set_stance("force_eager")
    if program.optimizes:
        model.optimize_for_generation(weights=program.weights)
    generate_answers(model, program.options, prompts, max_new_tokens)
    return loaded - start, time.perf_counter() - loaded


def _peak(program: _Program, prompts: list[list[int]], max_new_tokens: int, device: str) -> float:
    _times(program, prompts, max_new_tokens)
    return peak_megabytes(device)


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,)) as pool:
        return pool.submit(function, *arguments).result()


def _programs(lineup: Lineup, load_stock: Callable[[], PreTrainedModel]) -> dict[str, _Program]:
    """Returns the programs of a user of the stock model, and of TiDAR in each precision."""
    programs = {"stock": _Program("stock generate", load_stock, lineup.sampling)}
    for entry in lineup.entries(["tidar"]):
        weights = entry.precision if entry.precision in QUANTIZED else None
        load = functools.partial(lineup.load, lineup.dtype if weights else entry.precision)
        optimizes = bool(weights) or lineup.runner == "compiled"
        programs[entry.name] = _Program(entry.description, load, lineup.sampling | lineup.options, optimizes, weights)
    return programs


def start_times(lineup: Lineup, work: Workload, load_stock: Callable[[], PreTrainedModel]) -> Table:
    """Times loading, and all that follows up to the first token of the shortest prompt. Figures are medians."""
    programs, prompt = _programs(lineup, load_stock), min(work.prompts, key=len)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in programs}
    for name in tqdm([*programs] * work.repeats, desc="Timing the start", unit="process"):
        times[name].append(_in_fresh_process(_times, programs[name], [prompt], 1))
    return {
        name: {
            "description": programs[name].description,
            "load_seconds": statistics.median(load for load, _ in own),
            "wait_seconds": statistics.median(wait for _, wait in own),
        }
        for name, own in times.items()
    }


def peak_memory(lineup: Lineup, work: Workload, load_stock: Callable[[], PreTrainedModel], rows: int) -> Table:
    """Measures what it takes to load the model and answer `rows` copies of the longest prompt."""
    programs = _programs(lineup, load_stock)
    if lineup.tunes:
        options = programs["tidar"].options | {"runner": "plain"}
        programs["plain"] = _Program("TiDAR, plain runner", functools.partial(lineup.load, lineup.dtype), options)
    if lineup.runner == "compiled":
        programs["eager"] = replace(programs["tidar"], description="TiDAR, without the compiler", may_compile=False)
    arguments = [max(work.prompts, key=len)] * rows, work.max_new_tokens, lineup.model().device.type
    peaks = {
        name: _in_fresh_process(_peak, programs[name], *arguments)
        for name in tqdm(programs, desc="Measuring memory", unit="process")
    }
    return {
        name: {"description": programs[name].description, "peak_mb": peak, "times_stock": peak / peaks["stock"]}
        for name, peak in peaks.items()
    }


def peaks_by_tuning(table: Table) -> dict[str, float]:
    """Returns the megabytes of `peak_memory`'s table under the keys of the JSON field `peak_memory_mb`."""
    names = {"stock generate": "stock", "TiDAR, not tuned": "plain" if "plain" in table else "tidar"}
    if "plain" in table:
        names["TiDAR, tuned, without the compiler"] = "eager" if "eager" in table else "tidar"
        names["TiDAR, tuned"] = "tidar"
    return {key: table[name]["peak_mb"] for key, name in names.items()}
