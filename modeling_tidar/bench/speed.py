"""The main measurement: tokens a second of every engine, on the same prompts."""

import sys
from collections.abc import Iterable
from typing import Any

from .lineup import Lineup, Workload
from .measure import Batch, answers_in, measure, share_equal, summarize


def time_engines(lineup: Lineup, work: Workload, ways: Iterable[str], batches: list[Batch]) -> dict[str, Any]:
    """Returns the figures of each engine under "engines". `batches` hold the prompts of `work`."""
    entries = lineup.entries(ways)
    engines = {entry.name: lineup.engine(entry, work.prompts, work.max_new_tokens) for entry in entries}
    runs = measure(engines, batches, work.max_new_tokens, work.repeats)
    figures = summarize(runs, {entry.name: entry.peer for entry in entries})
    for entry in entries:
        figures[entry.name] |= {"description": entry.description, "precision": entry.precision, "peer": entry.peer}
    result: dict[str, Any] = {"engines": figures}
    prompts = [batch.prompts[0] for batch in batches if "stock" in engines and "stock" not in batch.skipped_by]
    are_alone = len(batches) == len(work.prompts)
    if lineup.dtype != "float32" and not lineup.sampling["do_sample"] and are_alone and len(prompts) > 1:
        # With 16 bits, a near-tie can flip between any two shapes of forward. This is how often it does without TiDAR.
        print("Comparing stock generate with itself in padded batches.", file=sys.stderr)
        padded = [engines["stock"](prompts[i : i + 8], work.max_new_tokens) for i in range(0, len(prompts), 8)]
        found = [answer for answers in padded for answer in answers.tokens]
        result["stock_equal_in_padded_batches"] = share_equal(found, answers_in(runs["stock"])[: len(prompts)])
    return result
