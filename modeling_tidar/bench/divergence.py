"""How far each precision's probabilities are from those of the stock model in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import LogitsProcessorList

from ..data.batches import left_padded
from ..packaged.model import TiDARForCausalLM
from .engines import make_engine
from .lineup import Lineup, Workload
from .measure import Table


def forced_logits(model: TiDARForCausalLM, runner: str | None, prompt: list[int], answer: list[int]) -> Tensor:
    """Makes `generate` write `answer`, and returns the (tokens, vocabulary) logits that its runner gave on the way."""

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, answer[min(ids.shape[1] - len(prompt), len(answer) - 1)]] = 0
        return forced

    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "beta": 1.0, "runner": runner}
    options |= {"max_new_tokens": len(answer), "logits_processor": LogitsProcessorList([force])}
    inputs = left_padded([prompt], model.device)
    return torch.cat(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


def compare(logits: Tensor, reference: Tensor) -> Tensor:
    """Returns (2, tokens): KL(reference || logits) in nats, and whether both have the same likeliest token."""
    own, expected = (one.cpu().double().log_softmax(-1) for one in (logits, reference))
    divergences = (expected.exp() * (expected - own)).sum(-1)
    return torch.stack([divergences, (own.argmax(-1) == expected.argmax(-1)).double()])


@torch.no_grad()
def divergences(lineup: Lineup, work: Workload) -> Table:
    """Compares every engine at each token of the float32 model's greedy answers."""
    exact, runner = lineup.model("float32"), lineup.options.get("runner")
    write = make_engine("tidar", exact, {"do_sample": False, "num_beams": 1}, {"runner": runner, "beta": 1.0})
    entries, length = lineup.entries(["tidar", "llama.cpp"]), max(map(len, work.prompts)) + work.max_new_tokens
    readers: list[Callable[[list[int], list[int]], Tensor]] = [
        lineup.llama_engine(entry.precision, length, flash_attention=True).logits
        if entry.way == "llama.cpp"
        else functools.partial(forced_logits, lineup.model(entry.precision), runner)
        for entry in entries
    ]
    parts = []
    for prompt in tqdm(work.prompts, desc="Comparing with float32", unit="prompt"):
        answer = write([prompt], work.max_new_tokens).tokens[0]
        ids = torch.tensor([prompt + answer[:-1]], device=exact.device)
        reference = exact.backbone(ids, use_cache=False).logits[0, len(prompt) - 1 :]
        parts.append(torch.stack([compare(read(prompt, answer), reference) for read in readers]))
    return {
        entry.name: {
            "description": entry.description,
            "mean_kl": float(divergence.mean()),
            "kl_99th_percentile": float(divergence.quantile(0.99)),
            "same_top_token": float(is_same.mean()),
            "tokens": len(divergence),
        }
        for entry, (divergence, is_same) in zip(entries, torch.cat(parts, dim=-1), strict=True)
    }
