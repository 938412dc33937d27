"""Tries a backbone out, since no list of names can say which ones honour our mask."""

from typing import Any

import torch
from torch import Tensor

from .backbone import position_limit
from .step import Step
from .tree import Guess, Tree


def differ(found: Tensor, expected: Tensor) -> bool:
    """Whether two results of a forward are further apart than rounding explains."""
    tolerance = 1e-4 if expected.dtype.itemsize >= 4 and expected.device.type == "cpu" else 0.1
    return bool((found.float() - expected.float()).norm() > tolerance * expected.float().norm())


@torch.no_grad()
def check_backbone(model: Any) -> None:
    """Raises `ValueError` unless two steps, over a late branch of a tree and the cache, equal a causal pass."""
    backbone, config = model.backbone, model.backbone.config
    if position_limit(config) < 4:
        raise ValueError(f"A backbone needs at least 4 positions, got {position_limit(config)}.")
    siblings = 8 + (getattr(config, "window_size", None) or 0)
    parents, path = [-1, *[0] * siblings, siblings], [0, siblings, siblings + 1]
    guesses = [Guess((7 * index + 3) % config.vocab_size) for index in range(len(parents))]
    ids = torch.tensor([[guesses[index].token for index in [*path, 1]]], device=model.device)
    refusal = f"{type(backbone).__name__} cannot be a TiDAR backbone: "
    was_training = model.training
    model.eval()
    try:
        expected = backbone(input_ids=ids, use_cache=False).logits[0]
        step = Step(model, 1)
        first = step([Tree(guesses, parents, [0])]).logits[0, path]
        step.keep([path])
        found = torch.cat([first, step([Tree([guesses[1]], [-1], [0])]).logits[0, :1]])
    except Exception as error:
        raise ValueError(f"{refusal}it fails when given masks, positions and a cache ({error!r}).") from error
    finally:
        model.train(was_training)
    if differ(found, expected):
        raise ValueError(
            f"{refusal}under a tree-shaped attention mask its logits are not those of a causal pass. ALiBi, local "
            "attention, and recurrent or convolutional layers ignore part of the mask or of the positions."
        )
