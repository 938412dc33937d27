"""A smaller causal LM with any tokenizer, as a draft model."""

from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..backbone.adapter import Backbone
from ..checkpoints.drafter_files import bundled_for, find_drafter
from ..drafting.constants import LOOKAHEAD_VOCABULARY, SMALL_HITS, SMALL_SHARPNESS
from ..drafting.proposer import Proposer
from ..model.parts import ModelParts
from ..runners.probe import check_backbone
from .base import DraftModel, Network, Target, without_masks
from .lm_proposer import LanguageModelProposer
from .payoff import Payoff
from .readers import Reader, TextReader, TokenReader
from .spelling import Spelling

# The model's tokenizer, and the small model's.
Tokenizers = tuple[PreTrainedTokenizerBase, PreTrainedTokenizerBase]
# Two vocabularies count as one if the smaller is this much of the other. The rest may be padding, as in GGUF files.
_SAME_SHARE = 0.99


class SmallModel(DraftModel):
    """Raises `ValueError` for a model that cannot serve. Without `tokenizers`, it is taken to have the model's tokens.

    Attributes:
        stock: The small model.
        spellings: Those of the model's tokens and of its own, which are compared as text. None if they are the same.
    """

    def __init__(
        self, stock: PreTrainedModel, tokenizers: Tokenizers | None = None, title: str = "the smaller model"
    ) -> None:
        super().__init__()
        if stock.config.is_encoder_decoder or Backbone(stock).is_recurrent:
            raise ValueError("A draft model must be a causal LM without recurrent layers, which cannot go back.")
        self.stock = stock
        self.title = title
        self._parts = _with_bundled_head(stock) or without_masks(stock)
        check_backbone(self._parts)
        self._payoff = Payoff(SMALL_HITS)
        self.spellings: tuple[Spelling, Spelling] | None = None
        if tokenizers is not None and not _have_same_tokens(tokenizers):
            self.spellings = Spelling(tokenizers[0]), Spelling(tokenizers[1], self._parts.backbone.vocabulary)

    def __reduce__(self) -> tuple[Any, ...]:
        tokenizers = self.spellings and tuple(spelling.tokenizer for spelling in self.spellings)
        return type(self), (self.stock, tokenizers, self.title)

    def prepare(self, target: Target) -> None:
        super().prepare(target)
        if self.spellings is not None:
            self.spellings[1].prepare()

    def network(self, target: Target) -> Network:
        # 8 bits hardly change a guess. 4 bits cost a few, which only pays beside a model whose own steps are short.
        return Network(self._parts, "int8" if target.weights in (None, "int8") else "int4")

    def proposer(self, target: Target) -> Proposer:
        return LanguageModelProposer(target, self._new_reader, self._payoff, SMALL_SHARPNESS, is_copy=False)

    def _new_reader(self, text: list[int]) -> Reader:
        if self.spellings is None:
            return TokenReader(text, self._parts.backbone.vocabulary)
        return TextReader(text, *self.spellings)


def _have_same_tokens(tokenizers: Tokenizers) -> bool:
    """Whether the two give their ordinary tokens the same ids. Relatives may differ in added ones."""
    fewer, more = sorted(map(_ordinary_tokens, tokenizers), key=len)
    return fewer.items() <= more.items() and len(fewer) >= _SAME_SHARE * len(more)


def _ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    try:
        added = set(tokenizer.added_tokens_decoder)
    except NotImplementedError:  # Mistral's own tokenizers do not list them.
        added = set(tokenizer.all_special_ids)
    return {text: index for text, index in tokenizer.get_vocab().items() if index not in added}


def _with_bundled_head(stock: PreTrainedModel) -> ModelParts | None:
    """Returns a small model with the previous-token head of its bundled drafter, if it has one.

    That head guesses the small model's own next token, and so saves it forwards. A block of masks would guess
    further, but needs four more slots in each step, and its LoRA.
    """
    config_dict = stock.config.to_dict()
    if not bundled_for(config_dict):
        return None
    saved = find_drafter("bundled", config_dict).read()
    if not (saved.config.head_reach and saved.is_made_for(stock)):
        return None
    settings = {name: getattr(saved.config, name) for name in ("previous_token_head", "head_reach", "head_width")}
    parts = without_masks(stock, LOOKAHEAD_VOCABULARY, **settings)
    head = parts.drafter.head
    assert head is not None
    head.load_state_dict({name: saved.weights[f"head.{name}"] for name in head.state_dict()})
    return parts
