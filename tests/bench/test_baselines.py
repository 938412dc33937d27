"""The benchmark's baselines: one that gives wrong answers is no baseline."""

import torch
from tiny import text

from modeling_tidar.bench.engines import make_engine


def test_compiled_stock_generate_starts_each_prompt_afresh(guesser):
    stock, compiled = (make_engine(name, guesser, {"do_sample": False}, length=32) for name in ("stock", "compiled"))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for length in (5, 12, 7, 12):
        prompts = text(1, length).tolist()
        assert compiled(prompts, 20) == stock(prompts, 20)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
