"""Takes lists of tokens into `generate` and out of it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, Any]:
    """Returns the arguments of `generate` for a batch of prompts."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    return {"input_ids": ids, "attention_mask": real, "pad_token_id": 0}


def stops_of(model: PreTrainedModel) -> set[int]:
    """Returns the tokens at which a model's `generate` ends."""
    eos = model.generation_config.eos_token_id
    return set() if eos is None else {eos} if isinstance(eos, int) else set(eos)


def answers_of(sequences: Tensor, prompts: list[list[int]], model: PreTrainedModel) -> list[list[int]]:
    """Returns each row's new tokens, up to and including its end-of-text token."""
    stops, rows = stops_of(model), sequences[:, max(map(len, prompts)) :].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in stops), len(row))] for row in rows]
