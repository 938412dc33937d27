"""Runs GSM8K in lm-evaluation-harness, on a stock model and on the same model with a drafter."""

import functools
import statistics
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.measure import share_equal

from .report import Table
from .scores import repeated_share
from .study import Study

_CHUNK = 20  # Questions in one of the stock model's batches, and between two saves.


def _evaluate(study: Study, model: Any, numbers: list[int], batch_size: int) -> dict[str, Any]:
    """Runs the harness's GSM8K task, without examples, on some rows of the local file. Counts the forwards."""
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    task = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml").read_bytes())
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": str(study.inputs["gsm8k"])}}
    task |= {"test_split": "train", "num_fewshot": 0}
    task["generation_kwargs"]["max_gen_toks"] = study.size.question_tokens
    figures: dict[str, Any] = {"tokens": 0, "forwards": 0}

    def generate(**inputs: Any) -> Any:
        output = type(model).generate(model, **inputs, return_dict_in_generate=True)
        if stats := output.get("draft_stats"):
            figures.update(tokens=figures["tokens"] + stats.tokens, forwards=figures["forwards"] + stats.forwards)
        return output.sequences

    model.generate = generate
    samples = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=study.size.backbone, batch_size=batch_size),
        tasks=[task],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        samples={"gsm8k": numbers},
        apply_chat_template=True,
        bootstrap_iters=0,
    )["samples"]["gsm8k"]
    samples = [sample for sample in samples if sample["filter"] == "flexible-extract"]
    return figures | {
        "answers": [sample["resps"][0][0] for sample in samples],
        "right": [float(sample["exact_match"]) for sample in samples],
    }


def gsm8k(study: Study) -> Table:
    size = study.size
    count = min(size.questions, len(study.inputs["gsm8k"].read_bytes().strip().splitlines()))

    @functools.cache
    def models() -> dict[str, Any]:
        model: Any = TiDARForCausalLM.from_backbone(
            size.backbone, drafter=size.drafter, dtype="float32", device_map=size.device
        )
        return {"stock": model.to_backbone(), "frozen drafter": model}

    def run(numbers: list[int]) -> dict[str, Any]:
        # Batches get the stock answers sooner. TiDAR would not draft in them, under the harness's stopping criteria.
        sizes = {"stock": len(numbers), "frozen drafter": 1}
        return {name: _evaluate(study, models()[name], numbers, sizes[name]) for name in sizes}

    chunks = [list(range(start, min(start + _CHUNK, count))) for start in range(0, count, _CHUNK)]
    parts = [study.once(f"gsm8k-{numbers[0]}", functools.partial(run, numbers)) for numbers in chunks]
    tokenizer, rows = AutoTokenizer.from_pretrained(size.backbone), {}

    def joined(name: str, key: str) -> list[Any]:
        return [value for part in parts for value in part[name][key]]

    for name in ("stock", "frozen drafter"):
        tokens, forwards = (sum(part[name][key] for part in parts) for key in ("tokens", "forwards"))
        figures = {
            "questions": len(joined(name, "right")),
            "score": statistics.mean(joined(name, "right")),
            "equal answers": share_equal(joined(name, "answers"), joined("stock", "answers")),
            "tokens a forward": tokens / forwards if forwards else 1.0,
            "repeats": repeated_share(tokenizer(joined(name, "answers"), add_special_tokens=False)["input_ids"]),
        }
        rows[name] = [figures]
    columns = dict(zip(figures, ("d", ".1%", ".1%", ".2f", ".0%"), strict=True))
    return Table("model", rows, columns, ["score", "tokens a forward"])
