"""Times engines in turn on each prompt, so that a change in the machine's speed falls on all of them alike."""

import statistics
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from .engines import DESCRIPTIONS, Answers, Engine

# Figures by the name of their row, then by the name of their column.
Table = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Batch:
    """Prompts that are answered in one call. The engines named in `skipped_by` leave them out."""

    category: str
    prompts: list[list[int]]
    skipped_by: Collection[str] = ()


@dataclass(frozen=True)
class Run:
    """One engine's answers to one batch. Runs with the same `turn` had the same batch. `seconds` include the prompt."""

    turn: int
    repeat: int
    category: str
    answers: Answers
    seconds: float
    first_token_seconds: float


def _timed(engine: Engine, batch: Batch, max_new_tokens: int, seed: int) -> tuple[Answers, float, float]:
    """Returns the answers, their seconds, and the seconds to the first token, which may take a call of its own."""
    torch.manual_seed(seed)
    time.sleep(0.02)  # The threads of the engine before it, which may be in another process, spin for a while.
    start = time.perf_counter()
    answers = engine(batch.prompts, max_new_tokens)
    end = time.perf_counter()
    if answers.first_token_at is not None:
        return answers, end - start, answers.first_token_at - start
    engine(batch.prompts, 1)
    return answers, end - start, time.perf_counter() - end


def measure(
    engines: dict[str, Engine], batches: list[Batch], max_new_tokens: int, repeats: int, warm_up: Batch | None = None
) -> dict[str, list[Run]]:
    """Returns each engine's runs. They first warm up on `warm_up`, or else on the shortest batch of each size."""
    longest_first = sorted(batches, key=lambda batch: -max(map(len, batch.prompts)))
    warm_ups = [warm_up] if warm_up else {len(batch.prompts): batch for batch in longest_first}.values()
    for engine in tqdm(engines.values(), desc="Warming up", unit="engine"):
        for batch in warm_ups:
            engine(batch.prompts, min(8, max_new_tokens))
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    names = list(engines)
    for turn, batch in enumerate(tqdm(batches * repeats, desc="Timing", unit="batch")):
        for name in names:
            if name not in batch.skipped_by:
                timing = _timed(engines[name], batch, max_new_tokens, seed=turn)
                runs[name].append(Run(turn, turn // len(batches), batch.category, *timing))
        names.append(names.pop(0))
    return runs


def _tokens(runs: list[Run]) -> int:
    return sum(len(answer) for run in runs for answer in run.answers.tokens)


def speed(runs: list[Run]) -> float:
    """Returns the new tokens a second."""
    return _tokens(runs) / sum(run.seconds for run in runs)


def tokens_per_forward(runs: list[Run]) -> float | None:
    forwards = sum(run.answers.forwards or 0 for run in runs)
    return _tokens(runs) / forwards if forwards else None


def answers_in(runs: list[Run]) -> list[list[int]]:
    return [answer for run in runs for answer in run.answers.tokens]


def share_equal(found: list[list[int]], expected: list[list[int]]) -> float:
    return statistics.mean(one == other for one, other in zip(found, expected, strict=True))


def _shared(runs: list[Run], others: list[Run]) -> list[Run]:
    """Returns those of `runs` whose batch the other engine has answered too."""
    turns = {run.turn for run in others}
    return [run for run in runs if run.turn in turns]


def _ratio(runs: list[Run], baseline: list[Run]) -> float | None:
    shared = _shared(runs, baseline)
    return speed(shared) / speed(_shared(baseline, runs)) if shared else None


def _figures(runs: list[Run], baselines: dict[str, list[Run]]) -> dict[str, Any]:
    found, expected = _shared(runs, baselines["speedup"]), _shared(baselines["speedup"], runs)
    return {
        "tokens_per_second": speed(runs),
        **{figure: _ratio(runs, baseline) for figure, baseline in baselines.items()},
        "tokens_per_forward": tokens_per_forward(runs),
        "equal_answers": share_equal(answers_in(found), answers_in(expected)) if found else None,
        "first_token_ms": 1000 * statistics.median(run.first_token_seconds for run in runs),
    }


def summarize(runs: dict[str, list[Run]], peers: Mapping[str, str | None] | None = None) -> Table:
    """Returns each engine's figures, in all, by category and by repeat.

    `speedup` is over the engine "stock", and `over_llama_cpp` over the one that `peers` names. A ratio covers only the
    batches that both engines answered, and is None if there are none.
    """

    def summary(name: str) -> dict[str, Any]:
        own = runs[name]
        baselines = {"speedup": runs.get("stock", []), "over_llama_cpp": runs.get((peers or {}).get(name) or "", [])}
        repeats = [[run for run in own if run.repeat == repeat] for repeat in range(own[-1].repeat + 1)]
        ratios = [_ratio(part, baselines["speedup"]) for part in repeats]
        return {
            "description": DESCRIPTIONS.get(name, name),
            "prompts": len(answers_in(repeats[0])),
            **_figures(own, baselines),
            "speedup_by_repeat": [ratio for ratio in ratios if ratio is not None],
            "categories": {
                category: _figures([run for run in own if run.category == category], baselines)
                for category in sorted({run.category for run in own} - {""})
            },
        }

    return {name: summary(name) for name in runs}
