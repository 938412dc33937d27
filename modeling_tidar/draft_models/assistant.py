"""Has the `assistant_model` of `generate` guess in our engine."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from ..configuration_tidar import TiDARConfig
from .small_model import SmallModel


class Assistants:
    """Remembers the last assistant, since preparing one takes seconds."""

    def __init__(self) -> None:
        self._last: tuple[tuple[Any, ...], SmallModel] | None = None

    def among(self, arguments: Mapping[str, Any], vocab_size: int) -> SmallModel | None:
        """Returns the assistant in the `arguments` of a model with this `vocab_size`.

        It is None if there is none, or if it is left to Transformers, which then uses it or says what is missing.
        """
        stock = arguments.get("assistant_model")
        if isinstance(getattr(stock, "config", None), TiDARConfig):
            stock = getattr(stock, "backbone", None)
        if not isinstance(stock, PreTrainedModel) or stock.training:
            return None
        tokenizers: tuple[Any, ...] = arguments.get("tokenizer"), arguments.get("assistant_tokenizer")
        if any(tokenizer is None for tokenizer in tokenizers):
            if stock.config.get_text_config().vocab_size != vocab_size:
                return None
            tokenizers = ()
        given = stock, *tokenizers
        last = self._last
        if last is None or list(map(id, last[0])) != list(map(id, given)):
            try:
                last = given, SmallModel(stock, copy.deepcopy(tokenizers) or None)
            except ValueError:
                return None
            self._last = last
        return last[1]
