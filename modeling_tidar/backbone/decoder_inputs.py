"""Finds out what some code hands a backbone's decoder, without running the decoder."""

from collections.abc import Callable
from typing import Any

from .adapter import Backbone
from .view import View


class _ReachedDecoder(Exception):
    """Ends a forward where the decoder would start, and holds its arguments."""


def _stop(**arguments: Any) -> None:
    raise _ReachedDecoder(arguments)


def stopping_at_decoder(backbone: Backbone) -> Backbone:
    """Returns a view of a backbone for `decoder_inputs`."""
    decoder = backbone.decoder
    name = next(name for name, module in backbone.stock.named_modules() if module is decoder)
    view = View(backbone.stock)
    vars(view.module(name))["forward"] = _stop
    return Backbone(view.root)  # type: ignore[arg-type]


def decoder_inputs(call: Callable[[], object]) -> dict[str, Any]:
    """Returns the keyword arguments that a backbone that is `stopping_at_decoder` gets in this `call`."""
    try:
        call()
    except _ReachedDecoder as reached:
        return reached.args[0]
    raise RuntimeError("The model has not called its decoder.")
