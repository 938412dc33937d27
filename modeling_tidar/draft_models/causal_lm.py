"""Loads and prepares another network that guesses: a 4-bit copy of the model, or a smaller one with the same tokens."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

from transformers import PreTrainedModel

from ..backbone.adapter import Backbone
from ..checkpoints.conversion import load_backbone
from ..checkpoints.downloads import find_file, revision_and_subfolder
from ..checkpoints.tokenizer_files import tokenizer_of
from ..drafting.costs import Costs
from ..drafting.source import Foresight, Source
from ..engine.row import Row
from ..model.parts import ModelParts
from ..runners.interface import Runner
from ..runners.memory import free_memory
from ..runners.native.obstacles import known_obstacle
from ..runners.native.weights.packed import is_packed
from ..runners.native.weights.pages import MappedFiles
from ..runners.probe import check_backbone
from .base import DraftModel, without_masks
from .lm_source import DraftSource

# As `config.draft_model`, these stand for the 4-bit copy, and for that copy wherever it can serve.
SELF, AUTO = {"name": "self"}, {"name": "auto"}
# The bytes of a parameter in the copy, with its scales, and those that the copy must leave for everything else.
_BYTES, _SPARE_BYTES = 0.54, 10**9


class CausalDraft(DraftModel):
    """The smaller model `stock` or, without one, the copy. Raises `ValueError` for a model that cannot serve.

    A copy that `is_optional` is left out where it cannot guess, or does not fit into memory.
    """

    def __init__(self, stock: PreTrainedModel | None = None, is_optional: bool = False) -> None:
        super().__init__()
        self.stock, self.is_optional, self._parts = stock, is_optional, None
        self.title = "a 4-bit copy of the model" if stock is None else "the smaller model"
        self._shortages: dict[str | None, str | None] = {}
        if stock is not None:
            if stock.config.is_encoder_decoder or Backbone(stock).is_recurrent:
                raise ValueError("A draft model must be a causal LM without recurrent layers, which cannot go back.")
            self._parts = without_masks(stock)
            check_backbone(self._parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stock, self.is_optional)

    @classmethod
    def load(cls, source: dict[str, str], model: ModelParts, **hub: Any) -> Self:
        options = {
            "dtype": model.backbone.stock.dtype,
            "trust_remote_code": False,
            **revision_and_subfolder(source),
            **hub,
        }
        return cls(None if source in (SELF, AUTO) else load_backbone(source["name"], options).eval(), source == AUTO)

    def check_fits(
        self, model: ModelParts, its_source: dict[str, str] | None, source: dict[str, str], **hub: Any
    ) -> None:
        """Raises `ValueError` unless it can guess for `model`. A source is where either was loaded from."""
        if self.stock is None:
            if not self.is_optional and (reason := known_obstacle(model)):
                raise ValueError(f'drafter="self" needs the native runner, but {reason}.')
            return
        smaller, larger = sorted((_vocabulary_of(place, hub) for place in (source, its_source)), key=len)
        sizes = self.stock.config.vocab_size, model.backbone.config.vocab_size
        if not smaller.items() <= larger.items() or not (smaller or sizes[0] == sizes[1]):
            how = "their tokenizers give other ids" if smaller else f"they have {sizes[0]} and {sizes[1]}"
            raise ValueError(f"The draft model {source['name']!r} must have the model's tokens, but {how}.")

    def why_idle(self, model: ModelParts, runner_name: str, weights: str | None) -> str | None:
        if self.stock is not None:
            return None
        if is_packed(model.backbone.stock):
            return "the model itself has only quantized weights"
        if runner_name != "native" or weights == "int4":
            return "the model itself has 4-bit weights" if weights == "int4" else "it needs the native runner"
        if self.is_optional and weights not in self._shortages:
            self._shortages[weights] = shortage = None if self._costs else _shortage(model, weights)
            if shortage:
                warnings.warn(f'drafter="auto" leaves out the 4-bit copy: {shortage}.', stacklevel=1)
        return self._shortages.get(weights)

    def attach(self, model: ModelParts, runner: Runner, weights: str | None, costs: Callable[[], Costs]) -> Runner:
        if not (why := self.why_idle(model, runner.name, weights)):
            runner.new_source = functools.partial(self._new_source, model, weights)
        elif not self.is_optional:
            warnings.warn(f'The 4-bit copy of drafter="self" makes no guesses: {why}.', stacklevel=1)
        return runner

    def prepare(self, model: ModelParts, runner: Runner, weights: str | None) -> tuple[Runner, Costs]:
        # 8 bits halve a smaller model's time, and hardly change a guess.
        return self._runner_with_costs(self._parts or model, "int8" if self._parts else "int4")

    def _runner(self, own: ModelParts, weights: str | None, may_be_native: bool = True) -> Runner:
        return super()._runner(own, weights) if self._parts else self.native.new(own, weights)

    def _new_source(
        self, model: ModelParts, weights: str | None, verifier: Runner, row: Row, foresight: Foresight
    ) -> Source:
        return DraftSource(*self.prepare(model, verifier, weights), verifier, self.stock is None, row, foresight)


def _shortage(model: ModelParts, weights: str | None) -> str | None:
    """Returns why the copy does not fit beside a model whose runner is ready, if it does not."""
    parameters, files = list(model.backbone.stock.parameters()), MappedFiles()
    needed = _BYTES * sum(weight.numel() for weight in parameters)
    # Weights that are mapped from a file count as free memory, though each step reads them.
    mapped = 0 if weights else sum(weight.nbytes for weight in parameters if files.holds(weight))
    free = max(0, free_memory(model.backbone.device) - mapped - _SPARE_BYTES)
    return f"it needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are to spare" if needed > free else None


def _vocabulary_of(source: dict[str, str] | None, hub: dict[str, Any]) -> dict[str, int]:
    """Returns the ids of a model's ordinary tokens, or none if it has no tokenizer. Relatives differ in added ones."""
    if source is None or not find_file(
        source["name"], "tokenizer_config.json", **revision_and_subfolder(source), **hub
    ):
        return {}
    tokenizer = tokenizer_of(source["name"], revision_and_subfolder(source) | hub)
    added = tokenizer.added_tokens_decoder
    return {text: index for text, index in tokenizer.get_vocab().items() if index not in added}
