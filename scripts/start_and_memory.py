"""Measures the start and the peak memory of a fresh process that loads a stock --model and answers one prompt."""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from modeling_tidar.bench.engines import generate_answers
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.cli import models
from modeling_tidar.data.prompts import encode_prompt
from modeling_tidar.runners.native.weights.packed import is_packed


def peak_megabytes(device: str) -> float:
    """Returns the most memory that this process has held on a GPU, or under Linux on the CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    # Not `ru_maxrss`, which a process inherits from its parent.
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def answer(args: argparse.Namespace, prompt: list[int], is_stock: bool) -> tuple[float, float, float]:
    """Returns the seconds of loading, those from there to the first token, and the peak in megabytes."""
    (sampling, drafting), start = models.generation_options(args), time.perf_counter()
    if is_stock:
        model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, device_map=args.device)
    else:
        model = models.load_model(models.plan_of(args), args)
    loaded = time.perf_counter()
    if args.weights and not is_stock and not is_packed(model):
        model.optimize_for_generation(weights=args.weights)
    answers = generate_answers(model, sampling if is_stock else sampling | drafting, [prompt], args.max_new_tokens)
    return loaded - start, (answers.first_token_at or loaded) - loaded, peak_megabytes(args.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Why do we have leap years? Explain it to a ten-year-old.")
    models.add_answer_arguments(models.add_model_arguments(parser), max_new_tokens=160)
    parser.set_defaults(device="cpu")
    args = parser.parse_args()
    prompt = encode_prompt(models.plan_of(args).backbone.load_tokenizer(), args.prompt)
    print(describe_machine(), "\n\n| | loading, s | then to the first token, s | peak memory, MB |")
    print("| --- " * 4 + "|")
    for name, is_stock in (("stock `generate`", True), (f"TiDAR, {args.weights or 'original'} weights", False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loading, wait, peak = process.submit(answer, args, prompt, is_stock).result()
        print(f"| {name} | {loading:.1f} | {wait:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
