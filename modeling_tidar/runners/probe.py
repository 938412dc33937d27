"""Tries a backbone out, since no list of names can say which ones honour our attention mask."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone.obstacles import local_window, obstacle_in, short_sliding_window
from ..drafting.plan import Plan
from ..drafting.tree import Guess, Tree
from ..model.parts import ModelParts
from .chain import plain_runner
from .eval_mode import in_eval_mode

_FAR = 40  # At this distance ALiBi all but hides a key from some heads.


def differ(found: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
    """Whether two results of a forward are further apart than rounding explains, or than `tolerance` allows."""
    tolerance = tolerance or (1e-4 if expected.dtype.itemsize >= 4 and expected.device.type == "cpu" else 0.1)
    size = expected.float().norm()
    return bool(size.isfinite() and not (found.float() - expected.float()).norm() <= tolerance * size)


@contextlib.contextmanager
def _watching_twins(decoder: nn.Module, slots: int, twins: list[int]) -> Iterator[list[float]]:
    """Lists how far the last `twins` are from the first at the input of each layer with weights, by their own size."""
    gaps = []

    def note(_: nn.Module, inputs: tuple[object, ...]) -> None:
        given: Any = inputs[0] if inputs else None
        is_hidden_state = isinstance(given, Tensor) and given.is_floating_point() and given.ndim == 3
        if is_hidden_state and given.shape[:2].numel() == slots:
            first, *others = given.flatten(0, 1)[twins].cpu().double()  # Apple's MPS has no float64.
            gaps.append(min(float((other - first).norm() / first.norm().clamp(min=1e-300)) for other in others))

    hooks = [layer.register_forward_pre_hook(note) for layer in decoder.modules() if hasattr(layer, "weight")]
    try:
        yield gaps
    finally:
        for hook in hooks:
            hook.remove()


def _jumps(gaps: list[float]) -> bool:
    """Twins get the same arithmetic, so in any dtype they are equal, or drift apart from a rare last bit."""
    return any(gap > 0.02 + 20 * max(gaps[:index], default=0.0) for index, gap in enumerate(gaps))


def _depends_on_slots(model: ModelParts, tokens: list[int]) -> bool:
    """Whether equal blocks on one token differ, by where they lie among the slots.

    Each layer's own input is compared. In the logits, weak layers would hide the fault below their rounding.
    """
    backbone, size, runner = model.backbone, model.drafter.block_size, plain_runner(model)
    blocks = 3 + (_FAR + local_window(backbone.config)) // size
    slots, tree = 2 + blocks * size, Tree([Guess(tokens[1])], [-1], [0] * blocks)
    with _watching_twins(backbone.decoder, slots, [2, slots - 2 * size, slots - size]) as gaps:
        runner.run(Plan().add(runner.open(), tree, tokens[:1]))
    return _jumps(gaps)


def _looks_ahead(model: ModelParts, tokens: list[int]) -> bool:
    """Whether, in the stock model's own pass, the first token depends on those after it."""
    a, b, c = tokens[:3]
    ids = torch.tensor([[a, a, a], [a, b, c], [a, c, c]], device=model.backbone.device)
    with _watching_twins(model.backbone.decoder, 9, [0, 3, 6]) as gaps:
        model.backbone.stock(input_ids=ids, use_cache=False)
    return _jumps(gaps)


def _steps_differ(model: ModelParts, tokens: list[int]) -> bool:
    """Whether two steps, over some wrong guesses and the cache, differ from a causal pass."""
    backbone, runner, siblings = model.backbone, plain_runner(model), 8 + local_window(model.backbone.config)
    if backbone.is_recurrent:
        parents, path = [-1, 0, 1, 2, 3], [0, 1, 2]
    else:
        parents, path = [-1, *[0] * siblings, siblings], [0, siblings, siblings + 1]
    guesses = [Guess(tokens[index % len(tokens)]) for index in range(len(parents))]
    ids = torch.tensor([[guesses[index].token for index in [*path, 1]]], device=backbone.device)
    expected, row = backbone.stock(input_ids=ids, use_cache=False).logits[0], runner.open()
    (first,) = runner.run(Plan().add(row, Tree(guesses, parents, [0])))
    runner.keep([path])
    (second,) = runner.run(Plan().add(row, Tree([guesses[1]], [-1], [0])))
    # Logits may be wider than the weights. A quantized layer may round its inputs, by what else is in the forward.
    is_rough = backbone.stock.dtype.itemsize < 4 or getattr(backbone.config, "quantization_config", None)
    tolerance = 0.1 if is_rough else None
    return differ(torch.cat([first.logits[path], second.logits]), expected, tolerance)


@torch.no_grad()
def check_backbone(model: ModelParts) -> None:
    """Raises `ValueError` unless a slot's result follows from its position and from what the mask lets it see."""
    backbone = model.backbone
    if backbone.positions.limit < 4:
        raise ValueError(f"A backbone needs at least 4 positions, got {backbone.positions.limit}.")
    refusal = f"{type(backbone.stock).__name__} cannot be a TiDAR backbone: "
    if obstacle := obstacle_in(backbone):
        raise ValueError(f"{refusal}{obstacle}.")
    tokens = [(7 * index + 3) % backbone.config.vocab_size for index in range(16)]
    try:
        with in_eval_mode(model.whole), short_sliding_window(backbone.config):
            is_wrong = any(test(model, tokens) for test in (_steps_differ, _depends_on_slots, _looks_ahead))
    except Exception as error:
        raise ValueError(f"{refusal}it fails when given our attention mask and cache ({error!r}).") from error
    if is_wrong:
        raise ValueError(
            f"{refusal}under a tree-shaped attention mask its logits are not those of a causal pass. ALiBi, local "
            "attention, and some recurrent or convolutional layers ignore part of it or of the positions."
        )
