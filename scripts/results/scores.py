"""Measures one model: its losses on held-out text, and how it drafts."""

import math
import statistics
from typing import Any

import torch

from modeling_tidar.bench.engines import Answers, make_engine

GREEDY: dict[str, Any] = {"do_sample": False}
SAMPLED: dict[str, Any] = {"do_sample": True, "temperature": 0.7, "top_k": 0}


@torch.no_grad()
def losses(model: Any, rows: list[list[int]]) -> dict[str, float]:
    """Returns the mean losses over rows of equal length. A stock model has the AR loss alone."""
    sums: dict[str, float] = {}
    for batch in torch.tensor(rows, device=model.device).split(8):
        output = model.eval()(input_ids=batch, labels=batch)
        parts = {"AR loss": output.get("ar_loss", output.loss), "diffusion loss": output.get("diffusion_loss")}
        sums |= {name: sums.get(name, 0) + float(loss) * len(batch) for name, loss in parts.items() if loss is not None}
    means = {name: total / len(rows) for name, total in sums.items()}
    return means | {"perplexity": math.exp(means["AR loss"])}


def repeated_share(answers: list[list[int]]) -> float:
    """Returns the share of 8-grams that came earlier in the same answer."""
    grams = [[tuple(answer[i : i + 8]) for i in range(len(answer) - 7)] for answer in answers]
    return sum(len(row) - len(set(row)) for row in grams) / max(1, sum(map(len, grams)))


def drafting_figures(batches: list[Answers]) -> dict[str, Any]:
    answers = [answer for batch in batches for answer in batch.tokens]
    return {
        "tokens a forward": sum(map(len, answers)) / sum(batch.forwards or 0 for batch in batches),
        "repeats": repeated_share(answers),
        "answers": answers,
    }


def draft(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> dict[str, Any]:
    """Answers the prompts in one batch, without lookup and, unless `options` say otherwise, in the paper's layout."""
    torch.manual_seed(0)
    engine = make_engine("masks", model, {"drafting": "quadratic"} | options)
    return drafting_figures([engine(prompts, new_tokens)])


@torch.no_grad()
def judged_perplexity(judge: Any, tokenizer: Any, prompts: list[str], answers: list[str]) -> float:
    """Returns the perplexity of the answers, each after its prompt, for a token of the judge."""
    token_losses = []
    for prompt, answer in zip(prompts, answers, strict=True):
        start, rest = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in (prompt, answer))
        ids = torch.tensor(start + rest, device=judge.device)
        logits = judge(ids[None], logits_to_keep=len(rest) + 1).logits[0, :-1]
        token_losses += torch.nn.functional.cross_entropy(logits, ids[len(start) :], reduction="none").tolist()
    return math.exp(statistics.mean(token_losses))
