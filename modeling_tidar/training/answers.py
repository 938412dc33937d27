"""Has a backbone answer prompts, so that a drafter learns the text it will later have to guess."""

import contextlib
import copy
import json
from pathlib import Path

import datasets
from tqdm.auto import tqdm

from ..data.batches import answers_of, left_padded
from ..modeling_tidar import TiDARForCausalLM
from .recipe import DataSettings
from .rows import Row, awaits_answer

# From this many prompts on, the compiled runner saves more time than compiling it takes.
_WORTH_TUNING = 500


def _read_answers(path: Path) -> dict[tuple[int, ...], list[int]]:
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


def _answer(model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    inputs = left_padded(prompts, model.device)
    # In a large batch no slot is free, so guesses would not pay.
    sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, drafting="off")
    return answers_of(sequences, prompts, model)


def write_answers(
    model: TiDARForCausalLM, prompts: list[list[int]], path: Path, max_new_tokens: int, batch_size: int
) -> list[list[int]]:
    """Returns a greedy answer for each prompt. Each batch is added to `path`, where a second call resumes."""
    answers = _read_answers(path)
    wanted = dict.fromkeys(map(tuple, prompts))
    missing = sorted((prompt for prompt in wanted if prompt not in answers), key=len)
    if len(missing) >= _WORTH_TUNING:
        model = copy.deepcopy(model).optimize_for_generation()
    with (
        path.open("a", encoding="utf-8") as file,
        tqdm(desc="Writing answers", unit="prompt", total=len(wanted), initial=len(wanted) - len(missing)) as bar,
    ):
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            for prompt, answer in zip(batch, _answer(model, list(map(list, batch)), max_new_tokens), strict=True):
                answers[prompt] = answer
                file.write(json.dumps({"prompt_ids": prompt, "answer_ids": answer}) + "\n")
            file.flush()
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
