"""Tries a backbone out, since no list of names can say which ones honour our attention mask."""

import torch
from torch import Tensor

from ..drafter.parts import ModelParts
from ..drafting.plan import Plan
from ..drafting.tree import Guess, Tree
from .plain import PlainRunner


def differ(found: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
    """Whether two results of a forward are further apart than rounding explains, or than `tolerance` allows."""
    tolerance = tolerance or (1e-4 if expected.dtype.itemsize >= 4 and expected.device.type == "cpu" else 0.1)
    size = expected.float().norm()
    return bool(size.isfinite() and not (found.float() - expected.float()).norm() <= tolerance * size)


@torch.no_grad()
def check_backbone(model: ModelParts) -> None:
    """Raises `ValueError` unless two steps, over a late branch of a tree and the cache, equal a causal pass."""
    backbone = model.backbone
    if backbone.positions.limit < 4:
        raise ValueError(f"A backbone needs at least 4 positions, got {backbone.positions.limit}.")
    refusal = f"{type(backbone.stock).__name__} cannot be a TiDAR backbone: "
    if obstacle := backbone.obstacle():
        raise ValueError(f"{refusal}{obstacle}.")
    siblings = 8 + backbone.local_window
    parents, path = [-1, *[0] * siblings, siblings], [0, siblings, siblings + 1]
    guesses = [Guess((7 * index + 3) % backbone.config.vocab_size) for index in range(len(parents))]
    ids = torch.tensor([[guesses[index].token for index in [*path, 1]]], device=backbone.device)
    try:
        with model.in_eval_mode(), backbone.short_sliding_window():
            expected = backbone.stock(input_ids=ids, use_cache=False).logits[0]
            runner = PlainRunner(model)
            row = runner.open()
            (first,) = runner.run(Plan().add(row, Tree(guesses, parents, [0])))
            runner.keep([path])
            (second,) = runner.run(Plan().add(row, Tree([guesses[1]], [-1], [0])))
    except Exception as error:
        raise ValueError(f"{refusal}it fails when given our attention mask and cache ({error!r}).") from error
    if differ(torch.stack([*map(first.logits, path), second.logits(0)]), expected):
        raise ValueError(
            f"{refusal}under a tree-shaped attention mask its logits are not those of a causal pass. ALiBi, local "
            "attention, and recurrent or convolutional layers ignore part of it or of the positions."
        )
