"""Runs a backbone's decoder with the drafter's low-rank updates, without changing the backbone."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from .drafter import Drafter
from .view import RECORDING_FLAGS, view_of


class MaskedDecoder:
    """Runs a decoder on tokens followed by masks, with the drafter's updates applied to the masks.

    `options` go to each of its forwards.
    """

    def __init__(self, decoder: Any, drafter: Drafter, **options: Any) -> None:
        self.decoder, self.options = decoder, options
        if any(options.get(name) or getattr(decoder.config, name, False) for name in RECORDING_FLAGS):
            # Left to itself, each view would add the recording hooks again to the layers that all views share.
            maybe_install_capturing_hooks(decoder)
        # The projections hold this list and not `self`, so that the view is freed without the garbage collector.
        self.sizes = [0, 0]
        projections = [
            functools.partial(_project, [decoder.get_submodule(name) for name in group], update, self.sizes)
            for group, update in zip(drafter.groups, drafter.updates, strict=True)
        ]
        self.view = view_of(decoder, drafter.groups, projections) if projections else decoder

    def __call__(self, embeds: Tensor, tokens: int, **kwargs: Any) -> Any:
        """`embeds` is (rows, slots, width), and its first `tokens` slots are tokens."""
        self.sizes[:] = tokens, embeds.shape[1]
        return (self.view if tokens < embeds.shape[1] else self.decoder)(inputs_embeds=embeds, **self.options, **kwargs)


def _project(layers: list[nn.Module], update: nn.Module, sizes: list[int], hidden: Tensor) -> list[Tensor]:
    tokens, slots = sizes
    changes = update(hidden.reshape(-1, slots, hidden.shape[-1])[:, tokens:])
    outputs = [layer(hidden) for layer in layers]
    if tokens:
        changes = [nn.functional.pad(change, (0, 0, tokens, 0)) for change in changes]
    return [output + change.reshape(output.shape) for output, change in zip(outputs, changes, strict=True)]
