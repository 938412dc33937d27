"""Has a backbone answer prompts, so that a drafter learns the text it will later have to guess."""

import contextlib
import copy
import json
import os
from pathlib import Path

import datasets
import torch
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig

from ..checkpoints.permissions import make_private, open_privately
from ..data.batches import stops_of
from ..modeling_tidar import TiDARForCausalLM
from .recipe import DataSettings
from .rows import Row, awaits_answer

# From this many prompts on, the compiled runner saves more time than compiling it takes.
_WORTH_TUNING = 500
NO_END = 1 << 30  # Stands for the end-of-text token of a model that has none, of which `generate_batch` would warn.
SALT = "training"  # All prompts are one user's, so they may share any common start.


class AnswerFile(dict[tuple[int, ...], list[int]]):
    """The answers that are kept in a file, by prompt. A line that a crash has damaged is passed over, or cut off.

    The prompts may be the user's, so the file is private.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = path.read_bytes() if path.exists() else b""
        if path.exists():
            make_private(path)
        if content and not content.endswith(b"\n"):
            os.truncate(path, content.rfind(b"\n") + 1)
        for line in content.split(b"\n")[:-1]:
            with contextlib.suppress(ValueError):
                row = json.loads(line)
                self[tuple(row["prompt_ids"])] = row["answer_ids"]

    def add(self, answers: dict[tuple[int, ...], list[int]], is_writer: bool = True) -> None:
        self.update(answers)
        if is_writer:
            with open(self.path, "a", encoding="utf-8", opener=open_privately) as file:
                file.writelines(json.dumps({"prompt_ids": key, "answer_ids": answers[key]}) + "\n" for key in answers)


def batch_size_on(device: torch.device) -> int:
    """Returns how many texts to write at once. On a CPU, more are no faster."""
    return 64 if device.type == "cpu" else 256


def greedy_config(model: TiDARForCausalLM, max_new_tokens: int) -> GenerationConfig:
    config = copy.deepcopy(model.generation_config)
    # In a large batch no slot is free, so guesses would not pay.
    vars(config).update(do_sample=False, num_beams=1, num_return_sequences=1, drafting="off", draft_lookup=False)
    vars(config).update(cache_salt=SALT)
    config.max_new_tokens, config.eos_token_id = max_new_tokens, sorted(stops_of(model)) or NO_END
    return config


def answer(model: TiDARForCausalLM, prompts: list[list[int]], max_new_tokens: int, batch_size: int) -> list[list[int]]:
    """Returns a greedy answer for each prompt."""
    config = greedy_config(model, max_new_tokens)
    results = model.generate_batch(prompts, config, ContinuousBatchingConfig(max_requests_per_batch=batch_size))
    model.runtime.prefixes.clear()  # Training needs the memory.
    for result in results.values():
        if result.error:
            raise ValueError(f"The backbone could not answer a prompt: {result.error}")
    return [result.generated_tokens for result in results.values()]


def write_answers(
    model: TiDARForCausalLM, prompts: list[list[int]], path: Path, max_new_tokens: int, batch_size: int
) -> list[list[int]]:
    """Returns a greedy answer for each prompt. Each batch is added to `path`, where a second call resumes."""
    answers = AnswerFile(path)
    wanted = dict.fromkeys(map(tuple, prompts))
    missing = sorted((prompt for prompt in wanted if prompt not in answers), key=len)
    if len(missing) >= _WORTH_TUNING and model.runtime.why_not_native():
        model = copy.deepcopy(model).optimize_for_generation()
    with tqdm(desc="Writing answers", unit="prompt", total=len(wanted), initial=len(wanted) - len(missing)) as bar:
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            new_answers = answer(model, list(map(list, batch)), max_new_tokens, batch_size)
            answers.add(dict(zip(batch, new_answers, strict=True)))
            bar.update(len(batch))
    return [answers[tuple(prompt)] for prompt in prompts]


def with_answers(rows: datasets.Dataset, model: TiDARForCausalLM, path: Path, data: DataSettings) -> datasets.Dataset:
    """Returns the rows, with the backbone's answer added to each that awaits one."""
    waiting = {index: row["input_ids"] for index, row in enumerate(rows) if awaits_answer(row["labels"])}
    if not waiting:
        return rows
    in_order = write_answers(model, list(waiting.values()), path, data.max_new_tokens, data.answer_batch_size)
    answers = dict(zip(waiting, in_order, strict=True))

    def add_answer(row: Row, index: int) -> Row:
        return {name: tokens + answers.get(index, []) for name, tokens in row.items()}

    return rows.map(add_answer, with_indices=True, load_from_cache_file=False, desc="Adding answers")
