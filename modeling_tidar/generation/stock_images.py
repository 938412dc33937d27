"""Runs the calls with images that our engine does not take on the stock vision-language model."""

import functools
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.generation.streamers import BaseStreamer

from ..internals import CACHE, is_hooked
from .attachments import attachment_of
from .options import OPTION_NAMES
from .outputs import GenerateCall

_MARK = "tidar_holds_images"


class LeftToStock(Exception):
    """Ends a call to `generate` with images, so that it can start again on the stock model."""


class _AfterPrompt(BaseStreamer):
    """Passes on all but the prompt, which its `streamer` has had."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self.streamer = streamer
        self.is_at_prompt = True

    def put(self, value: Tensor) -> None:
        if not self.is_at_prompt:
            self.streamer.put(value)
        self.is_at_prompt = False

    def end(self) -> None:
        self.streamer.end()


def generate_as_stock(model: Any, call: GenerateCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Does the `call`, whose arguments these are, with the stock model's `generate`."""
    if attachment_of(model.parts) and (is_hooked(model) or is_hooked(model.backbone)):
        raise ValueError("Images cannot go with a hook on the whole model or its backbone. Hook one of its layers.")
    is_own = getattr(model.prepare_inputs_for_generation, "__self__", None) is model
    if not is_own:
        raise ValueError("Images cannot go with a replaced prepare_inputs_for_generation, as in prompt tuning.")
    stock = model.tower.stock_model(model.parts.backbone)
    stock.generation_config = model.generation_config
    call.prompt_length = _prompt_length(args, kwargs)
    prepare = stock.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def counting(*args: Any, **kwargs: Any) -> Any:
        call.forwards += 1
        return prepare(*args, **kwargs)

    stock.prepare_inputs_for_generation = counting
    kwargs = {name: value for name, value in kwargs.items() if name not in OPTION_NAMES}
    if call.has_streamed_prompt and kwargs.get("streamer") is not None:
        kwargs["streamer"] = _AfterPrompt(kwargs["streamer"])
    output = stock.generate(*args, **kwargs)
    mark_cache(model, getattr(output, CACHE, kwargs.get(CACHE)))
    return output


def _prompt_length(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    return 0 if ids is None else ids.shape[1]


def forward_as_stock(model: Any, **inputs: Any) -> Any:
    """Returns the output of the stock model's `forward`."""
    output = model.tower.stock_model(model.parts.backbone)(**inputs)
    mark_cache(model, output.get(CACHE))
    return output


def mark_cache(model: Any, cache: Cache | None) -> None:
    """Notes that a cache holds images, where they have shifted the positions of all later tokens."""
    if cache is not None and model.parts.backbone.position_axes > 1:
        vars(cache)[_MARK] = True


def check_cache_needs_no_images(cache: object) -> None:
    """Takes the cache of a call that has neither images nor positions."""
    if getattr(cache, _MARK, False):
        raise ValueError(
            "This cache holds images, which shift the positions of later tokens. Pass position_ids, or start from "
            "the whole text with its images and without the cache."
        )
