"""`prefix_cache=` and `cache_salt=`: what a call in Python may reuse of other calls."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from transformers import GenerationConfig

from ...engine.prefix_cache.cache import CacheSettings
from ...engine.prefix_cache.privacy import Privacy
from ...engine.row import Prompt
from ..options import option_values


@dataclass(frozen=True)
class ReuseOptions:
    """An app may serve many people from one model, so the server's rule of privacy holds here too.

    Attributes:
        is_on: The value of `prefix_cache=`.
        salt: That of `cache_salt=`.
        end_tokens: Without a salt, a match may end after one of these, as a message does.
    """

    is_on: bool
    salt: str | None
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, config: GenerationConfig, models_config: GenerationConfig) -> Self:
        """Checks and returns those of a call's generation config."""
        values = option_values({}, config)
        is_on, salt = values["prefix_cache"], values["cache_salt"]
        if is_on is not None and not isinstance(is_on, bool):
            raise ValueError(f"prefix_cache must be True or False, got {is_on!r}.")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise ValueError("cache_salt must be a string that is not empty.")
        given = [each.eos_token_id for each in (config, models_config) if each.eos_token_id is not None]
        ends = frozenset(token for ids in given for token in torch.as_tensor(ids).flatten().tolist())
        return cls(is_on is not False, salt, ends)

    @property
    def settings(self) -> CacheSettings | None:
        return CacheSettings() if self.is_on else None

    def with_privacy(self, prompt: Prompt) -> Prompt:
        if not self.is_on:
            return prompt
        if self.salt is not None:
            return dataclasses.replace(prompt, privacy=Privacy(self.salt))
        edges = {index + 1 for index, token in enumerate(prompt.tokens) if token in self.end_tokens}
        return dataclasses.replace(prompt, privacy=Privacy(has_secret=False, message_edges=edges))
