"""Times the native runner's steps with random weights in the shapes of released models. Run nothing else meanwhile.

A step of one token is compared with reading its weights once, which no step can beat, and with a step of four.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.runners.native.diagnostics import read_seconds, weight_bytes

SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
GRANITE = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
GRANITE |= {"num_local_experts": 0, "shared_intermediate_size": 4096}
GEMMA = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "sliding_window": 512}
# The family, its vocabulary, its sizes, its other kind of layer, the layers with full attention, and more settings.
SHAPES: dict[str, tuple[str, int, tuple[int, ...], str, Any, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        *("qwen3_5_text", 248320, (24, 1024, 3584, 8, 2), "linear_attention", range(3, 24, 4)),
        {"linear_num_value_heads": 16},
    ),
    "LFM2-1.2B": ("lfm2", 65536, (16, 2048, 12288, 32, 8), "conv", (2, 5, 8, 10, 12, 14), {}),
    "Granite-4.0-H-1B": ("granitemoehybrid", 100352, (40, 1536, 4096, 12, 4), "mamba", range(5, 40, 10), GRANITE),
    "Gemma-4-E2B": ("gemma4_text", 262144, (35, 1536, 6144, 8, 1), "sliding_attention", range(4, 35, 5), GEMMA),
}
CONTEXT, ROUNDS = 100, 15


@torch.no_grad()
def fill(weights: Iterable[tuple[str, Tensor]]) -> None:
    numbers = (torch.randn(1_000_003) * 0.02).bfloat16()  # Drawing billions would take minutes.
    for name, weight in weights:
        # Of Gemma's table for each layer, only the rows of the tokens below are ever read.
        for part in (weight[:4096] if "embed_tokens_per_layer" in name else weight).view(-1).split(len(numbers)):
            part.copy_(numbers.roll(int(torch.randint(len(numbers), ())))[: len(part)] + (weight.ndim == 1))


def random_model(config: PreTrainedConfig) -> Any:
    with no_init_weights():
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    stock.tie_weights()
    fill(stock.named_parameters())
    return stock.eval()


def build(shape: str) -> TiDARForCausalLM:
    family, vocabulary, sizes, kind, full, more = SHAPES[shape]
    kinds = ["full_attention" if index in full else kind for index in range(sizes[0])]
    settings = dict(zip(SIZES, sizes, strict=True)) | more | {"layer_types": kinds, "vocab_size": vocabulary}
    stock = random_model(AutoConfig.for_model(family, tie_word_embeddings=True, **settings))
    return TiDARForCausalLM.from_backbone(stock, block_size=1)


@torch.no_grad()
def step_seconds(model: TiDARForCausalLM) -> list[float]:
    """Returns the median seconds of reading the weights, of a step of one token, and of a tree of four, in turn."""
    runner = model.runtime.runner("native")
    runner.run(Plan().add(row := runner.open(), Tree([Guess(1)], [-1], []), range(CONTEXT)))
    runner.keep([[0]])

    def step(parents: list[int], path: list[int]) -> float:
        start = time.perf_counter()
        runner.run(Plan().add(row, Tree([Guess(7 * at) for at in range(len(parents))], parents, [])))
        runner.keep([path])
        return time.perf_counter() - start

    ways: list[Callable[[], float]] = [lambda: read_seconds(model), lambda: step([-1], [0])]
    ways.append(lambda: step([-1, 0, 1, 0], [0, 3]))
    return list(map(statistics.median, zip(*([way() for way in ways] for _ in range(ROUNDS)), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: {', '.join(SHAPES)}")
    shapes = parser.parse_args().shapes or SHAPES
    torch.manual_seed(0)
    print(describe_machine(), "\n\n| shape | weights | MB | a step, ms | share of the limit | 4 slots over 1 |")
    print("| --- " * 6 + "|")
    for shape in shapes:
        model = build(shape)
        for weights in (None, "int8", "int4"):
            read, one, four = step_seconds(model.optimize_for_generation(weights))
            figures = f"{weight_bytes(model) / 1e6:.0f} | {one * 1e3:.1f} | {read / one:.0%} | {four / one:.2f}"
            print(f"| {shape} | {weights or 'bfloat16'} | {figures} |", flush=True)
        del model


if __name__ == "__main__":
    main()
