"""Trains a pretrained model on its own answers for a fixed time, whole or frozen."""

import functools
import itertools
import time
from collections import defaultdict
from typing import Any

import datasets
import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments, set_seed

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.measure import share_equal
from modeling_tidar.data.prompts import encode_prompt, read_prompts
from modeling_tidar.training.answers import write_answers
from modeling_tidar.training.logs import BothLosses
from modeling_tidar.training.models import model_and_tokenizer
from modeling_tidar.training.recipe import read_recipe
from modeling_tidar.training.rows import answered

from .corpus import held_out
from .report import Table
from .scores import GREEDY, draft, losses
from .study import Study

# Whether the backbone is frozen, and the learning rate. The first rate is our recipe's, and the second the paper's.
_WAYS = {"frozen": (True, 1.5e-3), "everything, at 1e-5": (False, 1e-5), "everything, at 1e-4": (False, 1e-4)}
_LONGEST_PROMPT = 128


class _Clock(TrainerCallback):
    """Ends training after `seconds`, and gives the learning rate's schedule by the time that has passed."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start = seconds, time.perf_counter()
        self.curve: list[tuple[float, float]] = []

    @property
    def passed(self) -> float:
        return time.perf_counter() - self.start

    def schedule(self, step: int) -> float:
        return max(0.0, min(20 * self.passed / self.seconds, 1 - self.passed / self.seconds))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop = self.passed >= self.seconds

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "diffusion_loss" in kwargs["logs"]:
            self.curve.append((self.passed, kwargs["logs"]["diffusion_loss"]))


def _prompts(study: Study, name: str, tokenizer: Any, count: int) -> list[list[int]]:
    """Returns the first short prompts of a file, with its categories taking turns."""
    by_category = defaultdict(list)
    for category, prompt in read_prompts(str(study.inputs[name]), "prompt"):
        if prompt.strip() and len(ids := encode_prompt(tokenizer, prompt)) <= _LONGEST_PROMPT:
            by_category[category].append(ids)
    return list(filter(None, itertools.chain(*itertools.zip_longest(*by_category.values()))))[:count]


def _train(study: Study, tokenizer: Any, frozen: bool, learning_rate: float) -> tuple[Any, dict[str, Any]]:
    """Trains with the drafter's recipe, by the clock. Returns the model and the figures of its training."""
    size, recipe = study.size, read_recipe("smollm2-drafter", [f"data.source={study.inputs['train-prompts']}"])
    set_seed(0)
    model_settings = recipe.model | {"backbone": size.backbone, "dtype": "float32", "freeze_backbone": frozen}
    model, _ = model_and_tokenizer(model_settings)
    model.to(size.device)
    prompts = _prompts(study, "train-prompts", tokenizer, size.training_prompts)
    answers = write_answers(model, prompts, study.folder / "answers.jsonl", size.answer_tokens, batch_size=64)
    settings: dict[str, Any] = recipe.training | {
        "output_dir": str(study.folder / "scratch"),
        "per_device_train_batch_size": size.backbone_batch_size,
        "train_sampling_strategy": "random",
        "max_steps": 10**7,
        "logging_steps": 10,
        "save_strategy": "no",
        "use_cpu": size.device == "cpu",
        "disable_tqdm": True,
    }
    args, clock = TrainingArguments(**settings), _Clock(size.training_seconds)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, learning_rate, (args.adam_beta1, args.adam_beta2), weight_decay=0, fused=True
    )
    trainer = Trainer(
        model,
        args,
        DataCollatorForSeq2Seq(tokenizer),
        datasets.Dataset.from_list(list(map(answered, prompts, answers))),
        callbacks=[BothLosses(model), clock],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.schedule)),
    )
    steps = trainer.train().global_step
    return model, {"steps": steps, "curve": clock.curve}


def freezing(study: Study) -> Table:
    size, tokenizer = study.size, AutoTokenizer.from_pretrained(study.size.backbone)
    prompts = _prompts(study, "eval-prompts", tokenizer, size.backbone_prompts)
    text = held_out(study, tokenizer, size.backbone_rows)

    def score(model: Any, **options: Any) -> dict[str, Any]:
        return losses(model.backbone, text) | draft(model, prompts, size.answer_tokens, **GREEDY, **options)

    def untrained() -> dict[str, Any]:
        model = TiDARForCausalLM.from_backbone(size.backbone, dtype="float32", device_map=size.device)
        return score(model, drafting="off")

    def trained(frozen: bool, learning_rate: float) -> dict[str, Any]:
        model, figures = _train(study, tokenizer, frozen, learning_rate)
        return figures | score(model)

    runs = {"not trained": study.once("not-trained", untrained)}
    for label, (frozen, rate) in _WAYS.items():
        runs[label] = study.once(f"frozen-{frozen}-{rate}", functools.partial(trained, frozen, rate))
    for run in runs.values():
        run["answers kept"] = share_equal(run["answers"], runs["not trained"]["answers"])
    columns = {"steps": "d", "perplexity": ".2f", "answers kept": ".0%", "tokens a forward": ".2f", "repeats": ".0%"}
    rows, curves = {label: [run] for label, run in runs.items()}, {label: [runs[label]["curve"]] for label in _WAYS}
    return Table("what trains", rows, columns, ["perplexity", "tokens a forward"], curves, "seconds")
