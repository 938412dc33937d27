"""Times engines in turn on each prompt, so that a change in the machine's speed falls on all of them alike."""

import statistics
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from .engines import Answers, Engine

# Figures by the name of their row, then by the name of their column.
Table = dict[str, dict[str, Any]]
_WARM_UP_TOKENS = 8
# After an answer, an engine's threads spin for a while. This many seconds keep them out of the next engine's time.
_PAUSE = 0.02


@dataclass(frozen=True)
class Batch:
    """Prompts that are answered in one call. The engines named in `skipped_by` leave them out."""

    category: str
    prompts: list[list[int]]
    skipped_by: Collection[str] = ()


@dataclass(frozen=True)
class Run:
    """One engine's answers to one batch. Runs with the same `turn` had the same batch. `seconds` include prefill."""

    turn: int
    repeat: int
    category: str
    answers: Answers
    start: float
    seconds: float


def measure(engines: dict[str, Engine], batches: list[Batch], new_tokens: int, repeats: int) -> dict[str, list[Run]]:
    """Returns each engine's runs. The engines warm up on the shortest batch of each size, and their order rotates."""
    longest_first = sorted(batches, key=lambda batch: -max(map(len, batch.prompts)))
    for engine in tqdm(engines.values(), desc="Warming up", unit="engine"):
        for batch in {len(batch.prompts): batch for batch in longest_first}.values():
            engine(batch.prompts, min(_WARM_UP_TOKENS, new_tokens))
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    names = list(engines)
    for turn, batch in enumerate(tqdm(batches * repeats, desc="Timing", unit="batch")):
        for name in names:
            if name not in batch.skipped_by:
                torch.manual_seed(turn)
                time.sleep(_PAUSE)
                start = time.perf_counter()
                answers = engines[name](batch.prompts, new_tokens)
                seconds = time.perf_counter() - start
                runs[name].append(Run(turn, turn // len(batches), batch.category, answers, start, seconds))
        names.append(names.pop(0))
    return runs


def _answers(runs: list[Run]) -> list[list[int]]:
    return [answer for run in runs for answer in run.answers.tokens]


def speed(runs: list[Run]) -> float:
    """Returns the new tokens a second."""
    return sum(map(len, _answers(runs))) / sum(run.seconds for run in runs)


def _decoding_speed(runs: list[Run]) -> float | None:
    """Returns the tokens a second from the first token on, if each run has told its time."""
    seconds = [run.start + run.seconds - run.answers.first_token_at for run in runs if run.answers.first_token_at]
    return sum(len(answer) - 1 for answer in _answers(runs)) / sum(seconds) if 0 < len(seconds) == len(runs) else None


def tokens_per_forward(runs: list[Run]) -> float | None:
    forwards = sum(run.answers.forwards or 0 for run in runs)
    return sum(map(len, _answers(runs))) / forwards if forwards else None


def share_equal(found: list[list[int]], expected: list[list[int]]) -> float:
    return statistics.mean(one == other for one, other in zip(found, expected, strict=True))


def _compare(runs: list[Run], baseline: list[Run]) -> tuple[float | None, float | None]:
    """Returns the ratio of the speeds and the share of equal answers, over the batches that both engines answered."""
    turns = {run.turn for run in runs} & {run.turn for run in baseline}
    ours, theirs = ([run for run in side if run.turn in turns] for side in (runs, baseline))
    return (speed(ours) / speed(theirs), share_equal(_answers(ours), _answers(theirs))) if turns else (None, None)


def summarize(runs: dict[str, list[Run]], name: str, baselines: Mapping[str, str]) -> dict[str, Any]:
    """Returns one engine's figures: in all, by repeat and by category.

    `baselines` names the engines that stand for "stock", "off" and "llama.cpp". A figure without its baseline is None.
    """
    stock, off, llama = (runs.get(baselines.get(way, ""), []) for way in ("stock", "off", "llama.cpp"))

    def figures(part: list[Run]) -> dict[str, Any]:
        (over_stock, equal_to_stock), (over_off, equal_to_off) = _compare(part, stock), _compare(part, off)
        waits = [run.answers.first_token_at - run.start for run in part if run.answers.first_token_at]
        is_streamed = len(waits) == len(part)  # A call with several prompts does not tell its first token's time.
        steps = sum((run.answers.forwards or 1) - 1 for run in part) if is_streamed else 0
        turns = {run.turn for run in part}
        decoding, decoding_off = _decoding_speed(part), _decoding_speed([run for run in off if run.turn in turns])
        return {
            "tokens_per_second": speed(part),
            "speedup": over_stock,
            "over_off": over_off,
            "decoding_over_off": decoding / decoding_off if decoding and decoding_off else None,
            "over_llama_cpp": _compare(part, llama)[0],
            "tokens_per_forward": tokens_per_forward(part),
            "equal_answers": equal_to_stock,
            "equal_to_off": equal_to_off,
            "first_token_ms": 1000 * statistics.median(waits) if is_streamed else None,
            "step_ms": 1000 * (sum(run.seconds for run in part) - sum(waits)) / steps if steps else None,
        }

    repeats = [[run for run in runs[name] if run.repeat == repeat] for repeat in range(runs[name][-1].repeat + 1)]
    categories = sorted({run.category for run in runs[name]} - {""})
    return figures(runs[name]) | {
        "prompts": len(_answers(repeats[0])),
        "speedup_by_repeat": [_compare(part, stock)[0] for part in repeats if stock],
        "categories": {key: figures([run for run in runs[name] if run.category == key]) for key in categories},
    }
