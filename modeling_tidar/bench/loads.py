"""Speed under three kinds of load: a long prompt, many requests at once, and a busy core."""

import contextlib
import copy
import functools
import itertools
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ..packaged.model import TiDARForCausalLM
from .engines import OVERRIDES, Answers, Engine, make_engine
from .lineup import Lineup, Workload
from .measure import Batch, Table, measure, speed, tokens_per_forward

LONG_PROMPT = 4000
REQUESTS = 8


def long_prompt(lineup: Lineup, work: Workload) -> Table:
    """Times the first token after the prompts, joined and repeated to `LONG_PROMPT` tokens or the model's limit.

    llama.cpp runs with and without flash attention, and the faster one counts.
    """
    length = min(LONG_PROMPT, lineup.model()._parts.backbone.positions.limit - 1)
    prompt = list(itertools.islice(itertools.cycle(itertools.chain(*work.prompts)), length))
    entries = lineup.entries(["stock"] * work.with_stock + ["tidar", "llama.cpp"])
    engines: dict[str, Engine] = {}
    for entry in entries:
        if entry.way == "llama.cpp":
            for flash in (True, False):
                engines[f"{entry.name} {flash}"] = lineup.llama_engine(entry.precision, length + 1, flash)
        else:
            engines[entry.name] = lineup.engine(entry, [prompt], 1)
    runs = measure(engines, [Batch("", [prompt])], 1, work.repeats, warm_up=Batch("", [prompt[:16]]))
    seconds: dict[str, float] = {}
    for key, own in runs.items():
        name = key.split()[0]
        seconds[name] = min(seconds.get(name, math.inf), statistics.median(run.first_token_seconds for run in own))
    return {
        entry.name: {
            "description": entry.description,
            "tokens": length,
            "first_token_seconds": seconds[entry.name],
            "speedup": seconds["stock"] / seconds[entry.name] if work.with_stock else None,
            "over_llama_cpp": seconds[entry.peer] / seconds[entry.name] if entry.peer else None,
        }
        for entry in entries
    }


# These two engines give NaN as the time of the first token, which spares a call that nothing here needs.
def _at_once(
    model: TiDARForCausalLM, options: dict[str, Any], prompts: list[list[int]], max_new_tokens: int
) -> Answers:
    config = copy.deepcopy(model.generation_config)
    vars(config).update({name: value for name, value in options.items() if value is not None})
    results: list[Any] = list(model.generate_batch(prompts, config, max_new_tokens=max_new_tokens).values())
    for result in results:
        if result.error:
            raise RuntimeError(result.error)
    forwards = sum(sum(result.draft_stats.accepted_histogram) for result in results)
    return Answers([result.generated_tokens for result in results], forwards, math.nan)


def _one_at_a_time(engine: Engine, prompts: list[list[int]], max_new_tokens: int) -> Answers:
    parts = [engine([prompt], max_new_tokens) for prompt in prompts]
    return Answers([part.tokens[0] for part in parts], sum(part.forwards or 0 for part in parts), math.nan)


def many_requests(lineup: Lineup, work: Workload) -> Table:
    """Times `generate_batch` on `REQUESTS` prompts at a time, from all categories, in the main precision."""
    model, options = lineup.model(), lineup.sampling | lineup.options
    engines: dict[str, Engine] = {
        "alone": functools.partial(_one_at_a_time, make_engine("tidar", model, options)),
        "off": functools.partial(_at_once, model, options | OVERRIDES["off"]),
        "tidar": functools.partial(_at_once, model, options),
    }
    descriptions = {
        "alone": "TiDAR, one at a time",
        "off": f'TiDAR, drafting="off", {REQUESTS} at once',
        "tidar": f"TiDAR, {REQUESTS} at once",
    }
    groups = math.ceil(len(work.prompts) / REQUESTS)
    prompts = list(itertools.islice(itertools.cycle(work.prompts), groups * REQUESTS))
    runs = measure(engines, [Batch("", prompts[i::groups]) for i in range(groups)], work.max_new_tokens, work.repeats)
    return {
        name: {
            "description": descriptions[name],
            "tokens_per_second": speed(own),
            "over_one_at_a_time": speed(own) / speed(runs["alone"]),
            "over_off": speed(own) / speed(runs["off"]),
            "tokens_per_forward": tokens_per_forward(own),
        }
        for name, own in runs.items()
    }


@contextlib.contextmanager
def busy_process() -> Iterator[subprocess.Popen[bytes]]:
    """Keeps a process spinning on one of our cores. If we are killed, it ends too."""
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", code]) as process:
        try:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield process
        finally:
            process.kill()


def busy_core(lineup: Lineup, work: Workload) -> Table:
    """Times TiDAR, `off` and llama.cpp in the main precision, in turn alone and beside `busy_process`."""
    entries = [entry for entry in lineup.entries(["tidar", "off", "llama.cpp"]) if entry.name == entry.way]
    engines = {entry.name: lineup.engine(entry, work.prompts, work.max_new_tokens) for entry in entries}
    # As a decorator, the context starts a new process for each call.
    engines |= {f"{name} busy": busy_process()(engine) for name, engine in engines.items()}
    runs = measure(engines, [Batch("", [prompt]) for prompt in work.prompts], work.max_new_tokens, work.repeats)
    return {
        entry.name: {
            "description": entry.description,
            "tokens_per_second": speed(runs[entry.name]),
            "busy_tokens_per_second": speed(runs[f"{entry.name} busy"]),
            "slowdown": speed(runs[entry.name]) / speed(runs[f"{entry.name} busy"]),
        }
        for entry in entries
    }
