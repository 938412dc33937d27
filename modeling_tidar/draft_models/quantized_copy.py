"""A 4-bit copy of the model, as a draft model."""

import functools
import warnings
from typing import Any

from ..drafting.constants import COPY_HITS, COPY_SHARPNESS
from ..drafting.proposer import Proposer
from .base import DraftModel, Network, Target
from .lm_proposer import LanguageModelProposer
from .payoff import Payoff
from .readers import TokenReader

_BYTES_PER_PARAMETER = 0.54  # With its share of the scales.
_SPARE_BYTES = 10**9  # The memory that the copy must leave for everything else.


class QuantizedCopy(DraftModel):
    """A copy that `is_optional` is left out where it cannot guess, or does not fit into memory."""

    title = "a 4-bit copy of the model"

    def __init__(self, is_optional: bool = False) -> None:
        super().__init__()
        self.is_optional = is_optional
        self._payoff = Payoff(COPY_HITS)
        self._shortages: dict[str | None, str | None] = {}  # By the model's weights.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.is_optional,)

    def why_idle(self, target: Target) -> str | None:
        if not target.has_originals:
            return "the model itself has only quantized weights"
        if target.weights == "int4":
            return "the model itself has 4-bit weights"
        if not target.can_quantize:
            return "it needs the native runner"
        if self.is_optional and target.weights not in self._shortages:
            has_copy = None in self._shortages.values()
            shortage = None if has_copy else _shortage(target)
            self._shortages[target.weights] = shortage
            if shortage:
                warnings.warn(f'drafter="auto" leaves out the 4-bit copy: {shortage}.', stacklevel=1)
        return self._shortages.get(target.weights)

    def network(self, target: Target) -> Network:
        return Network(target.model, "int4")

    def proposer(self, target: Target) -> Proposer | None:
        if why := self.why_idle(target):
            if not self.is_optional:
                warnings.warn(f'The 4-bit copy of drafter="self" makes no guesses: {why}.', stacklevel=1)
            return None
        new_reader = functools.partial(TokenReader, vocabulary=target.model.backbone.vocabulary)
        return LanguageModelProposer(target, new_reader, self._payoff, COPY_SHARPNESS, is_copy=True)


def _shortage(target: Target) -> str | None:
    """Returns why the copy does not fit beside a model whose runner is ready, if it does not."""
    needed = _BYTES_PER_PARAMETER * sum(weight.numel() for weight in target.model.backbone.stock.parameters())
    free = max(0, target.free_memory() - _SPARE_BYTES)
    return f"it needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are to spare" if needed > free else None
