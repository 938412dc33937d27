"""Measures what drafting costs and gains with recurrent or convolutional layers. Run nothing else meanwhile.

For each family: the cost of a drafting step over one without guesses, with random weights in a released model's shape,
and then the speed of a small model that is trained here on Python's standard library.
"""

import argparse
import statistics
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.engines import make_engine
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.measure import Batch, measure, speed, tokens_per_forward
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# The family, its other kind of layer, every how many layers attention comes, the vocabulary and the sizes.
SHAPES = {
    "LFM2, 350M": ("lfm2", "conv", 3, 65536, (16, 1024, 6656, 16, 8)),
    "Qwen3.5, 0.8B": ("qwen3_5_text", "linear_attention", 4, 248320, (24, 1024, 3584, 8, 2)),
}
SMALL_HEADS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def build(shape: str, is_small: bool) -> Any:
    family, kind, period, vocabulary, sizes = SHAPES[shape]
    settings: dict[str, Any] = dict(zip(SIZES, (period, 128, 384, 4, 2) if is_small else sizes, strict=True))
    kinds = [kind if (index + 1) % period else "full_attention" for index in range(settings["num_hidden_layers"])]
    settings |= {"layer_types": kinds, "vocab_size": 256 if is_small else vocabulary, "tie_word_embeddings": True}
    if family != "lfm2":
        settings |= SMALL_HEADS | {"head_dim": 32} if is_small else {"linear_num_value_heads": 16}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, eos_token_id=None, **settings))
    return TiDARForCausalLM.from_backbone(stock, block_size=4)


@torch.no_grad()
def step_ratio(model: Any) -> float:
    """Returns the time of a root with three guesses and a block, over that of a root alone."""
    runner = model._runners.new(model._parts, "plain")
    alone, chain = Tree([Guess(1)], [-1], []), Tree([Guess(1)] * 4, [-1, 0, 1, 2], [3])
    runner.run(Plan().add(row := runner.open(), alone, [1] * 99))
    runner.keep([[0]])
    times: list[list[float]] = [[], []]
    for _ in range(7):
        for seconds, tree in zip(times, (alone, chain), strict=True):
            start = time.perf_counter()
            runner.run(Plan().add(row, tree))
            seconds.append(time.perf_counter() - start)
    return statistics.median(times[1]) / statistics.median(times[0])


def gain(model: Any, steps: int) -> tuple[float, float]:
    """Trains the model. Returns its speed with masks alone over that without guesses, and its tokens a forward."""
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long()
    seen, held_out = text[:-100_000].unfold(0, 64, 1), text[-100_000:].view(8, -1)[:, :48]
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-3)
    for ids in seen[torch.randint(len(seen), (steps, 8))]:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    engines = {name: make_engine(name, model.eval(), {"do_sample": False}) for name in ("off", "masks")}
    runs = measure(engines, [Batch("", [prompt]) for prompt in held_out.tolist()], 48, 1)
    return speed(runs["masks"]) / speed(runs["off"]), tokens_per_forward(runs["masks"]) or 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="of the small model's training")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    print(
        describe_machine(), "\n\n| shape | a drafting step over a bare one | small model: over off | tokens a forward |"
    )
    print("| --- " * 4 + "|")
    for shape in SHAPES:
        figures = step_ratio(build(shape, is_small=False)), *gain(build(shape, is_small=True), steps)
        print(f"| {shape} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
