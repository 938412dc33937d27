"""Times engines in turn on each prompt, so that a change in the machine's speed falls on all of them alike."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from .engines import DESCRIPTIONS, Answers, Engine


@dataclass(frozen=True)
class Batch:
    category: str
    prompts: list[list[int]]


@dataclass(frozen=True)
class Run:
    """One engine's answers to one batch. `seconds` include the prompt."""

    repeat: int
    category: str
    answers: Answers
    seconds: float
    first_token_seconds: float


def _timed(engine: Engine, batch: Batch, max_new_tokens: int, seed: int) -> tuple[Answers, float]:
    torch.manual_seed(seed)
    start = time.perf_counter()
    answers = engine(batch.prompts, max_new_tokens)
    return answers, time.perf_counter() - start


def measure(
    engines: dict[str, Engine], batches: list[Batch], max_new_tokens: int, repeats: int
) -> dict[str, list[Run]]:
    for engine in tqdm(engines.values(), desc="Warming up", unit="engine"):
        for batch in {len(batch.prompts): batch for batch in batches}.values():
            engine(batch.prompts, min(8, max_new_tokens))
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    names = list(engines)
    for seed, batch in enumerate(tqdm(batches * repeats, desc="Timing", unit="batch")):
        for name in names:
            _, first_token_seconds = _timed(engines[name], batch, 1, seed)
            answers, seconds = _timed(engines[name], batch, max_new_tokens, seed)
            runs[name].append(Run(seed // len(batches), batch.category, answers, seconds, first_token_seconds))
        names.append(names.pop(0))
    return runs


def _tokens(runs: list[Run]) -> int:
    return sum(len(answer) for run in runs for answer in run.answers.tokens)


def _speed(runs: list[Run]) -> float:
    return _tokens(runs) / sum(run.seconds for run in runs)


def answers_in(runs: list[Run]) -> list[list[int]]:
    return [answer for run in runs for answer in run.answers.tokens]


def share_equal(found: list[list[int]], expected: list[list[int]]) -> float:
    return statistics.mean(one == other for one, other in zip(found, expected, strict=True))


def _figures(runs: list[Run], stock: list[Run]) -> dict[str, Any]:
    forwards = sum(run.answers.forwards or 0 for run in runs)
    return {
        "tokens_per_second": _speed(runs),
        "speedup": _speed(runs) / _speed(stock),
        "tokens_per_forward": _tokens(runs) / forwards if forwards else None,
        "equal_answers": share_equal(answers_in(runs), answers_in(stock)),
        "first_token_ms": 1000 * statistics.median(run.first_token_seconds for run in runs),
    }


def summarize(runs: dict[str, list[Run]]) -> dict[str, dict[str, Any]]:
    """Returns each engine's figures, in all, by category and by repeat. Ratios are to the engine "stock"."""

    def split(name: str, field: str) -> dict[Any, dict[str, Any]]:
        return {
            value: _figures(*([run for run in runs[own] if getattr(run, field) == value] for own in (name, "stock")))
            for value in sorted({getattr(run, field) for run in runs[name]})
        }

    return {
        name: {
            "description": DESCRIPTIONS.get(name, name),
            **_figures(runs[name], runs["stock"]),
            "speedup_by_repeat": [figures["speedup"] for figures in split(name, "repeat").values()],
            "categories": {category: figures for category, figures in split(name, "category").items() if category},
        }
        for name in runs
    }
