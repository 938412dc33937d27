"""Loads the draft models that a config records."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..checkpoints.conversion import load_backbone, note_loaded_from
from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.tokenizer_files import read_tokenizer
from ..draft_models.base import DraftModel
from ..draft_models.dflash import DFlash
from ..draft_models.mtp import Mtp
from ..draft_models.quantized_copy import QuantizedCopy
from ..draft_models.second_pass import SecondPass
from ..draft_models.small_model import SmallModel
from ..model.parts import ModelParts
from ..runners.native.obstacles import known_obstacle
from . import default_small_model
from .guessers import OPTIONAL_COPY, SECOND_PASS, SELF, DraftModelRecord

# Returns the tokenizer of the model that is guessed for. Raises `OSError` or `ValueError` if there is none.
TokenizerLoader = Callable[[], PreTrainedTokenizerBase]


def load_draft_model(
    record: DraftModelRecord, model: ModelParts, load_tokenizer: TokenizerLoader, **hub: Any
) -> DraftModel:
    """Raises `ValueError` for one that cannot guess for this model."""
    if record == SECOND_PASS:
        return SecondPass()
    if record == OPTIONAL_COPY:
        return QuantizedCopy(is_optional=True)
    if record == SELF:
        return QuantizedCopy()
    if record.get("kind") == "dflash":
        return DFlash.load(record, model, **hub)
    if record.get("kind") == "mtp":
        return Mtp.load(record, model, **hub)
    return _small_model(record["name"], revision_and_subfolder(record) | hub, model, load_tokenizer)


def check_can_run(record: DraftModelRecord, model: ModelParts) -> None:
    """Refuses a draft model that was asked for and would make no guess."""
    if record == SELF and (reason := known_obstacle(model)):
        raise ValueError(f'drafter="self" needs the native runner, but {reason}.')


def load_default_small_model(model: ModelParts, load_tokenizer: TokenizerLoader, **hub: Any) -> SmallModel | None:
    """Warns and returns None if it cannot be had. Nothing is downloaded for a model whose tokenizer is unknown."""
    name = default_small_model.NAME
    try:
        tokenizer = _tokenizer_or_advice(load_tokenizer)
        folder = default_small_model.fetch(**hub)
        stock = load_backbone(folder, _options(model))
        note_loaded_from(stock, name, subfolder=None)  # The cache of quantized weights names its copy after this.
        return SmallModel(stock.eval(), (tokenizer, read_tokenizer(folder, {})), name)
    except (OSError, ValueError) as error:
        reason = str(error).rstrip(".")
        warnings.warn(f'drafter="auto" goes on without {name}, its small model: {reason}.', stacklevel=1)
        return None


def _tokenizer_or_advice(load_tokenizer: TokenizerLoader) -> PreTrainedTokenizerBase:
    try:
        return load_tokenizer()
    except (OSError, ValueError) as error:
        raise ValueError(
            "the model's tokenizer cannot be loaded. Give it as tokenizer=, or save it in the model's folder"
        ) from error


def _options(model: ModelParts) -> dict[str, Any]:
    return {"dtype": model.backbone.stock.dtype, "trust_remote_code": False}


def _small_model(name: str, hub: dict[str, Any], model: ModelParts, load_tokenizer: TokenizerLoader) -> SmallModel:
    """If either has no tokenizer, two models with embeddings of one size are taken to have the same tokens."""
    stock = load_backbone(name, _options(model) | hub).eval()
    tokenizers: list[PreTrainedTokenizerBase] = []
    with contextlib.suppress(FileNotFoundError):
        tokenizers.append(read_tokenizer(name, hub, trust_remote_code=False))
        tokenizers.append(load_tokenizer())
    if len(tokenizers) == 2:
        return SmallModel(stock, (tokenizers[1], tokenizers[0]))
    sizes = stock.config.vocab_size, model.backbone.config.vocab_size
    if sizes[0] != sizes[1]:
        missing = "Give the model's as tokenizer=" if tokenizers else "Save the draft model's in its folder"
        raise ValueError(
            f"The draft model {name!r} and the model have {sizes[0]} and {sizes[1]} tokens, so both need their "
            f"tokenizers. {missing}."
        )
    return SmallModel(stock)
