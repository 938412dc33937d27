"""Loads and prepares another network that guesses: a 4-bit copy of the model, or a smaller one with the same tokens."""

import functools
import warnings
from typing import Any, Self

from transformers import PreTrainedModel

from ..backbone.adapter import Backbone
from ..checkpoints.conversion import load_backbone
from ..checkpoints.downloads import find_file, revision_and_subfolder
from ..checkpoints.tokenizer_files import tokenizer_of
from ..drafting.constants import COPY_HITS, COPY_SHARPNESS, SMALL_HITS, SMALL_SHARPNESS
from ..drafting.proposer import Proposer
from ..model.parts import ModelParts
from ..runners.memory import free_memory
from ..runners.native.obstacles import known_obstacle
from ..runners.native.weights.pages import MappedFiles
from ..runners.probe import check_backbone
from .base import DraftModel, Network, Target, without_masks
from .lm_proposer import LanguageModelProposer
from .payoff import Payoff
from .readers import TokenReader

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
        self._payoff = Payoff(COPY_HITS if stock is None else SMALL_HITS)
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

    def why_idle(self, target: Target) -> str | None:
        if self.stock is not None:
            return None
        if not target.has_originals:
            return "the model itself has only quantized weights"
        if target.weights == "int4":
            return "the model itself has 4-bit weights"
        if not target.can_quantize:
            return "it needs the native runner"
        if self.is_optional and target.weights not in self._shortages:
            has_copy = None in self._shortages.values()
            shortage = self._shortages[target.weights] = None if has_copy else _shortage(target.model, target.weights)
            if shortage:
                warnings.warn(f'drafter="auto" leaves out the 4-bit copy: {shortage}.', stacklevel=1)
        return self._shortages.get(target.weights)

    def network(self, target: Target) -> Network:
        # 8 bits halve a smaller model's time, and hardly change a guess.
        return Network(self._parts, "int8") if self._parts else Network(target.model, "int4")

    def proposer(self, target: Target) -> Proposer | None:
        if why := self.why_idle(target):
            if not self.is_optional:
                warnings.warn(f'The 4-bit copy of drafter="self" makes no guesses: {why}.', stacklevel=1)
            return None
        is_copy = self.stock is None
        new_reader = functools.partial(TokenReader, vocabulary=(self._parts or target.model).backbone.vocabulary)
        sharpness = COPY_SHARPNESS if is_copy else SMALL_SHARPNESS
        return LanguageModelProposer(target, new_reader, self._payoff, sharpness, is_copy)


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
