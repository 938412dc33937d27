"""Tries a backbone out, since no list of names can say which ones honour our mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from .positions import position_limit
from .step import Step
from .tree import Guess, Tree


def differ(found: Tensor, expected: Tensor) -> bool:
    """Whether two results of a forward are further apart than rounding explains."""
    tolerance = 1e-4 if expected.dtype.itemsize >= 4 and expected.device.type == "cpu" else 0.1
    return bool((found.float() - expected.float()).norm() > tolerance * expected.float().norm())


def other_layer_types(config: Any) -> list[str]:
    """Those that we make no mask for. Some, such as chunked attention, differ only in texts too long to probe."""
    return sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"})


@torch.no_grad()
def check_backbone(model: Any) -> None:
    """Raises `ValueError` unless two steps, over a late branch of a tree and the cache, equal a causal pass."""
    backbone, config = model.backbone, model.backbone.config
    if position_limit(config) < 4:
        raise ValueError(f"A backbone needs at least 4 positions, got {position_limit(config)}.")
    refusal = f"{type(backbone).__name__} cannot be a TiDAR backbone: "
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{refusal}AutoModelForCausalLM does not know its config, so a checkpoint would not load.")
    for kind in other_layer_types(config):
        raise ValueError(f"{refusal}its {kind} layers cannot follow a tree-shaped attention mask.")
    siblings = 8 + (getattr(config, "window_size", None) or 0)
    parents, path = [-1, *[0] * siblings, siblings], [0, siblings, siblings + 1]
    guesses = [Guess((7 * index + 3) % config.vocab_size) for index in range(len(parents))]
    ids = torch.tensor([[guesses[index].token for index in [*path, 1]]], device=model.device)
    was_training, window = model.training, vars(config).get("sliding_window")
    model.eval()
    try:
        if window:
            config.sliding_window = 2  # Short enough to show whether the backbone applies it as we do.
        expected = backbone(input_ids=ids, use_cache=False).logits[0]
        step = Step(model, 1)
        first = step([Tree(guesses, parents, [0])]).logits[0, path]
        step.keep([path])
        found = torch.cat([first, step([Tree([guesses[1]], [-1], [0])]).logits[0, :1]])
    except Exception as error:
        raise ValueError(f"{refusal}it fails when given masks, positions and a cache ({error!r}).") from error
    finally:
        model.train(was_training)
        if window:
            config.sliding_window = window
    if differ(found, expected):
        raise ValueError(
            f"{refusal}under a tree-shaped attention mask its logits are not those of a causal pass. ALiBi, local "
            "attention, and recurrent or convolutional layers ignore part of the mask or of the positions."
        )
