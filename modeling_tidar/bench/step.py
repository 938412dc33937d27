"""Where the time of a native step goes, and how close it comes to the time of reading the weights once."""

import statistics
import time
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from ..data.batches import left_padded
from ..runners.native import diagnostics
from .engines import OVERRIDES, Stopwatch
from .lineup import Entry, Lineup, Workload
from .measure import Table


@dataclass
class _Totals:
    """Sums over the steps after the first token. `reads` holds the seconds of each pass over the weights."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0
    native_seconds: float = 0
    reads: list[float] = field(default_factory=list)


def _add_answer(totals: _Totals, lineup: Lineup, entry: Entry, prompt: list[int], max_new_tokens: int) -> None:
    model, options = lineup.model(entry.precision), lineup.sampling | lineup.options | OVERRIDES[entry.way]
    watch = Stopwatch(lambda: (time.perf_counter(), diagnostics.seconds_inside()))
    inputs = left_padded([prompt], model.device) | {"max_new_tokens": max_new_tokens, "streamer": watch}
    stats = model.generate(**inputs, **options, return_dict_in_generate=True).draft_stats
    (start, native_start), (end, native_end) = watch.readings
    totals.steps += sum(stats.accepted_histogram) - 1
    totals.tokens += stats.tokens - 1
    totals.seconds += end - start
    totals.native_seconds += native_end - native_start
    totals.reads += [diagnostics.read_seconds(model) for _ in range(3)]


def step_times(lineup: Lineup, work: Workload) -> Table:
    """Times the steps of `off` and TiDAR in each precision. A pass that only reads the weights follows each answer."""
    entries = lineup.entries(["off", "tidar"])
    for entry in entries:
        _add_answer(_Totals(), lineup, entry, work.prompts[0], min(8, work.max_new_tokens))
    sums = {entry: _Totals() for entry in entries}
    for prompt in tqdm(work.prompts * work.repeats, desc="Timing steps", unit="prompt"):
        for entry, totals in sums.items():
            _add_answer(totals, lineup, entry, prompt, work.max_new_tokens)
    if not all(totals.steps for totals in sums.values()):
        raise ValueError("--measure step needs answers of two tokens or more.")
    table = {}
    for entry, totals in sums.items():
        read, step = statistics.median(totals.reads), totals.seconds / totals.steps
        table[entry.name] = {
            "description": entry.description,
            "weights_mb": diagnostics.weight_bytes(lineup.model(entry.precision)) / 1e6,
            "read_ms": 1000 * read,
            "step_ms": 1000 * step,
            "step_over_read": step / read,
            "tokens_per_forward": totals.tokens / totals.steps,
            "python_share": 1 - totals.native_seconds / totals.seconds,
        }
    return table
