"""Trains a small AR base, and then, as the paper does, converts it. Its twin trains on without the masks."""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

from modeling_tidar.training.recipe import read_recipe
from modeling_tidar.training.resuming import last_checkpoint

from .corpus import rows_of, split_file, tokenizer_of
from .study import Study

# What each run changes in the defaults of `TiDARConfig`.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "block-4": {"block_size": 4},
    "block-16": {"block_size": 16},
    "alpha-0.25": {"alpha": 0.25},
    "alpha-4": {"alpha": 4},
    "full-context": {"training_mask": "full_context"},
}


def _schedule(steps: int, batch_size: int, learning_rate: float, seed: int) -> dict[str, Any]:
    return {
        "max_steps": steps,
        "warmup_steps": steps // 20,
        "logging_steps": max(1, steps // 20),
        "save_steps": max(1, steps // 4),
        "save_total_limit": 1,
        "per_device_train_batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
        "disable_tqdm": True,
    }


def _train_stock(study: Study, name: str, model: Any, schedule: dict[str, Any]) -> None:
    """Trains a stock model on the rows, in the order and with the optimizer that `tidar train small` would use."""
    folder, tokenizer = study.folder / name, tokenizer_of(study)
    settings = read_recipe("small", [f"data.source={split_file(study, 'train')}"]).training | schedule
    settings |= {"output_dir": str(folder), "use_cpu": study.size.device == "cpu"}
    args = TrainingArguments(**settings)
    rows = rows_of(study, "train", tokenizer)
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer)
    metrics = trainer.train(resume_from_checkpoint=last_checkpoint(folder)).metrics
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("train", metrics, combined=False)


def train_base(study: Study) -> None:
    if study.is_trained("base"):
        return
    size, tokenizer = study.size, tokenizer_of(study)
    sizes: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": size.width,
        "intermediate_size": 3 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.width // 32,
        "max_position_embeddings": 4 * size.length,
    }
    ids = {f"{name}_token_id": tokenizer.eos_token_id for name in ("bos", "eos", "pad")}
    set_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **ids, tie_word_embeddings=True))
    schedule = _schedule(size.base_steps, 2 * size.batch_size, 3 * size.learning_rate, seed=1000)
    _train_stock(study, "base", model, schedule)


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    sys.stdout = sys.stderr  # Standard output is for the tables.


def _train_one(study: Study, variant: str, seed: int) -> None:
    size, name, base = study.size, f"{variant}-seed-{seed}", study.folder / "base"
    schedule = _schedule(size.steps, size.batch_size, size.learning_rate, seed)
    if variant == "twin":
        _train_stock(study, name, AutoModelForCausalLM.from_pretrained(base), schedule)
    else:
        model = {"backbone": base, "tokenizer": base, "block_size": 8, "loss_chunk_size": None, **VARIANTS[variant]}
        data = {"source": split_file(study, "train"), "max_length": size.length}
        study.train(name, "small", model=model, data=data, training=schedule)


def trained(study: Study, *variants: str, seeds: int | None = None) -> dict[str, list[str]]:
    """Returns the names of each variant's runs, one for each seed, after training those that are missing."""
    train_base(study)
    runs = {variant: [f"{variant}-seed-{seed}" for seed in range(seeds or study.size.seeds)] for variant in variants}
    missing = [(key, seed) for key in runs for seed, name in enumerate(runs[key]) if not study.is_trained(name)]
    if (processes := min(study.size.processes, len(missing))) > 1:
        threads = max(1, torch.get_num_threads() // processes)
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker, (threads,)) as pool:
            list(pool.map(functools.partial(_train_one, study), *zip(*missing, strict=True)))
    else:
        for variant, seed in missing:
            _train_one(study, variant, seed)
    return runs
