"""Compares a whole training step, with all weights and AdamW, with the stock model's: its time and its peak memory.

The steps are timed in turn. Each model gets one process, since a process has only one peak.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from start_and_memory import peak_megabytes
from transformers import AutoModelForCausalLM

from modeling_tidar import TiDARForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def build(backbone: str, is_stock: bool) -> tuple[Any, torch.optim.Optimizer]:
    torch.set_flush_denormal(True)
    load: Any = AutoModelForCausalLM.from_pretrained if is_stock else TiDARForCausalLM.from_backbone
    model = load(backbone, dtype=torch.float32).to(DEVICE).train()
    return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def step(backbone: str, is_stock: bool, rows: int, length: int) -> tuple[float, float]:
    """Returns the seconds of one step, and the peak memory so far."""
    model, optimizer = build(backbone, is_stock)
    ids = torch.randint(model.config.vocab_size, (rows, length), device=DEVICE)
    start = time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start, peak_megabytes(DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 2560])
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {is_stock: stack.enter_context(ProcessPoolExecutor(1, spawn)) for is_stock in (True, False)}

        def in_turn(length: int) -> list[tuple[float, float]]:
            return [pools[stock].submit(step, args.backbone, stock, args.rows, length).result() for stock in pools]

        in_turn(min(args.lengths))  # Warms up, and makes the optimizer's state.
        for length in sorted(args.lengths):
            by_model = list(zip(*(in_turn(length) for _ in range(args.repeats)), strict=True))
            stock, ours = (statistics.median(seconds for seconds, _ in steps) for steps in by_model)
            stock_peak, our_peak = (steps[-1][1] for steps in by_model)
            print(
                f"length {length}: {ours:.2f} s against {stock:.2f} s, {ours / stock:.2f}x; "
                f"{our_peak:.0f} MB against {stock_peak:.0f} MB, {our_peak / stock_peak:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
