"""Has a backbone answer prompts, so that a drafter learns the text it will later have to guess."""

import contextlib
import copy
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import datasets
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig

from ..data.batches import stops_of
from ..packaged.model import TiDARForCausalLM
from .recipe import DataSettings
from .rows import Row, awaits_answer

# From this many prompts on, the compiled runner saves more time than compiling it takes.
_WORTH_TUNING = 500


def read_answers(path: Path) -> dict[tuple[int, ...], list[int]]:
    """Returns the answers written so far by prompt. A line that a crash has damaged is passed over, or cut off."""
    if not path.exists():
        return {}
    written = path.read_bytes()
    whole = written[: written.rfind(b"\n") + 1]
    with path.open("r+b") as file:
        file.truncate(len(whole))
    answers = {}
    for line in whole.splitlines():
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            answers[tuple(row["prompt_ids"])] = row["answer_ids"]
    return answers


def answer(model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int, batch_size: int) -> list[list[int]]:
    """Returns a greedy answer for each prompt."""
    config = copy.deepcopy(model.generation_config)
    # In a large batch no slot is free, so guesses would not pay.
    vars(config).update(do_sample=False, num_beams=1, num_return_sequences=1, drafting="off", draft_lookup=False)
    config.max_new_tokens, config.eos_token_id = max_new_tokens, sorted(stops_of(model)) or -1
    results = model.generate_batch(prompts, config, ContinuousBatchingConfig(max_requests_per_batch=batch_size))
    for result in results.values():
        if result.error:
            raise ValueError(f"The backbone could not answer a prompt: {result.error}")
    return [result.generated_tokens for result in results.values()]


def add_answers(path: Path, prompts: Iterable[Sequence[int]], answers: Iterable[list[int]]) -> None:
    rows = ({"prompt_ids": prompt, "answer_ids": own} for prompt, own in zip(prompts, answers, strict=True))
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))


def write_answers(
    model: TiDARForCausalLM, prompts: list[list[int]], path: Path, max_new_tokens: int, batch_size: int
) -> list[list[int]]:
    """Returns a greedy answer for each prompt. Each batch is added to `path`, where a second call resumes."""
    answers = read_answers(path)
    wanted = dict.fromkeys(map(tuple, prompts))
    missing = sorted((prompt for prompt in wanted if prompt not in answers), key=len)
    if len(missing) >= _WORTH_TUNING and model._runners.why_not_native(model._parts):
        model = copy.deepcopy(model).optimize_for_generation()
    with tqdm(desc="Writing answers", unit="prompt", total=len(wanted), initial=len(wanted) - len(missing)) as bar:
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            written = answer(model, list(map(list, batch)), max_new_tokens, batch_size)
            add_answers(path, batch, written)
            answers.update(zip(batch, written, strict=True))
            bar.update(len(batch))
    return [answers[tuple(prompt)] for prompt in prompts]


def with_answers(rows: datasets.Dataset, model: TiDARForCausalLM, path: Path, data: DataSettings) -> datasets.Dataset:
    """Returns the rows, with the backbone's answer added to each that awaits one."""
    waiting = {index: row["input_ids"] for index, row in enumerate(rows) if awaits_answer(row["labels"])}
    if not waiting:
        return rows
    written = write_answers(model, list(waiting.values()), path, data.max_new_tokens, data.answer_batch_size)
    answers = dict(zip(waiting, written, strict=True))

    def add_answer(row: Row, index: int) -> Row:
        return {name: tokens + answers.get(index, []) for name, tokens in row.items()}

    return rows.map(add_answer, with_indices=True, load_from_cache_file=False, desc="Adding answers")
