"""A backbone that the caller has loaded."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoints.tokenizer_files import tokenizer_of
from ..checkpoints.wrappers import is_peft_model


@dataclass(frozen=True)
class LoadedModel:
    """Tells of a stock model or a `PeftModel` what `ModelFiles` tells of a name."""

    model: nn.Module

    def __post_init__(self) -> None:
        inner: Any = self.model
        if is_peft_model(inner):
            inner = inner.get_base_model()
        if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
            raise ValueError(f"The backbone must be a causal LM with its output layer, got {type(inner).__name__}.")

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config  # type: ignore[return-value]

    @property
    def config_dict(self) -> dict[str, Any]:
        return self.config.to_dict()

    @property
    def origin(self) -> dict[str, str] | None:
        """Where it was loaded from, if it says so. An adapter's weights are not those of the model that it names."""
        name = str(getattr(self.model, "name_or_path", ""))
        if not name or is_peft_model(self.model):
            return None
        return {"name": os.path.abspath(name) if os.path.isdir(name) else name}

    @property
    def repository(self) -> dict[str, str] | None:
        return self.origin

    def load_tokenizer(self, trust_remote_code: bool = False, **hub: Any) -> PreTrainedTokenizerBase:
        """An adapter has the tokenizer of its base model. The cache comes first, which needs no network."""
        name = str(getattr(self.model, "name_or_path", ""))
        missing = FileNotFoundError("This loaded model does not say where its tokenizer is.")
        if not name:
            raise missing
        if not hub.get("force_download"):
            with contextlib.suppress(OSError, ValueError):
                return tokenizer_of(name, hub | {"local_files_only": True}, trust_remote_code=trust_remote_code)
        try:
            return tokenizer_of(name, hub, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:  # Its files may be gone, or may have come with another token or cache.
            raise missing from error
