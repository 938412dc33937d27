"""Tokens a second: of every engine on the same prompts, and of several requests at once."""

import copy
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

from ..modeling_tidar import TiDARForCausalLM
from .engines import COLD, WAYS, Answers, make_engine
from .lineup import Lineup
from .measure import Batch, Table, measure, speed, summarize, tokens_per_forward

_REQUESTS = 8


def time_engines(lineup: Lineup, ways: Iterable[str], batches: list[Batch]) -> Table:
    """Times `ways` on `batches`, which hold the lineup's prompts."""
    entries = lineup.entries(ways)
    engines = {entry.name: lineup.engine(entry) for entry in entries}
    runs = measure(engines, batches, lineup.max_new_tokens, lineup.repeats)
    return {
        entry.name: {"description": entry.description, "precision": entry.precision}
        | summarize(runs, entry.name, lineup.baselines(entry))
        for entry in entries
    }


def _at_once(model: TiDARForCausalLM, options: dict[str, Any], prompts: list[list[int]], length: int) -> Answers:
    config = copy.deepcopy(model.generation_config)
    vars(config).update({name: value for name, value in options.items() if value is not None} | COLD)
    results: list[Any] = list(model.generate_batch(prompts, config, max_new_tokens=length).values())
    for result in results:
        if result.error:
            raise RuntimeError(result.error)
    forwards = sum(sum(result.draft_stats.accepted_histogram) for result in results)
    return Answers([result.generated_tokens for result in results], forwards)


def time_requests(lineup: Lineup) -> Table:
    """Times `generate_batch` on prompts of mixed categories, against "off" and against one prompt at a time."""
    model, options = lineup.main, lineup.sampling | lineup.drafting

    def one_at_a_time(prompts: list[list[int]], length: int) -> Answers:
        parts = [make_engine("tidar", model, options)([prompt], length) for prompt in prompts]
        return Answers([part.tokens[0] for part in parts], sum(part.forwards or 0 for part in parts))

    engines = {way: functools.partial(_at_once, model, options | WAYS[way][1]) for way in ("off", "tidar")}
    groups = math.ceil(len(lineup.prompts) / _REQUESTS)
    prompts = list(itertools.islice(itertools.cycle(lineup.prompts), groups * _REQUESTS))
    batches = [Batch("", prompts[group::groups]) for group in range(groups)]
    runs = measure({"alone": one_at_a_time, **engines}, batches, lineup.max_new_tokens, lineup.repeats)
    return {
        name: {
            "description": f"{WAYS[name][0]}, {_REQUESTS} at once" if name in WAYS else "TiDAR, one at a time",
            "tokens_per_second": speed(runs[name]),
            "over_one_at_a_time": speed(runs[name]) / speed(runs["alone"]),
            "over_off": speed(runs[name]) / speed(runs["off"]),
            "tokens_per_forward": tokens_per_forward(runs[name]),
        }
        for name in runs
    }
