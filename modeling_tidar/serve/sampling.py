"""How an answer picks its tokens."""

import copy
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..drafter.parts import ModelParts
from ..engine.sampler import Sampler
from ..generation.batch import sampler_for

# Below this, dividing by a temperature may overflow, and the likeliest token is all but certain.
_COLDEST = 1e-5


class Constraint(Protocol):
    """A logits processor for one row, which also knows the tokens that it will force."""

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor: ...

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]: ...


# Makes the constraint of one answer, given the length of its prompt.
NewConstraint: TypeAlias = Callable[[int], Constraint]


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters by OpenAI's names. Where one is None, the model's generation config holds.

    Attributes:
        logprobs: How many of the likeliest tokens to report beside each. None reports no log-probabilities.
        constraint: Holds the answer to a grammar.
    """

    max_tokens: int
    temperature: float
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    constraint: NewConstraint | None = None


class _Offsets:
    """Adds `logit_bias`, and takes off the penalties for the tokens of the answer, which starts at `start`."""

    def __init__(self, sampling: Sampling, start: int) -> None:
        self._sampling, self._seen, self._counts = sampling, start, Counter[int]()
        self._offsets: Tensor | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        sampling = self._sampling
        if self._offsets is None:
            self._offsets = torch.zeros_like(scores[0])
            self._offsets[list(sampling.logit_bias)] = scores.new_tensor(list(sampling.logit_bias.values()))
        for token in ids[0, self._seen :].tolist():
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._offsets[token] = sampling.logit_bias.get(token, 0.0) - penalty
        self._seen = ids.shape[1]
        return scores + self._offsets


def new_sampler(model: ModelParts, defaults: GenerationConfig, prompt: list[int], sampling: Sampling) -> Sampler:
    """Returns a sampler with a random stream of its own. With `logprobs` it records the logits."""
    config, samples = copy.copy(defaults), sampling.temperature >= _COLDEST
    given = {name: getattr(sampling, name) for name in ("top_p", "top_k", "min_p", "repetition_penalty")}
    vars(config).update({name: value for name, value in given.items() if value is not None})
    vars(config).update(do_sample=samples, temperature=float(sampling.temperature), num_beams=1)
    config.max_new_tokens = sampling.max_tokens
    generator = torch.Generator(model.backbone.device)
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed % 2**64)
    has_offsets = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
    first: list[Any] = [_Offsets(sampling, len(prompt))] if has_offsets else []
    more: dict[str, Any] = {"logits": None if sampling.logprobs is None else []}
    if sampling.constraint is not None:
        first.append(constraint := sampling.constraint(len(prompt)))
        more["forced"] = constraint.forced
    return sampler_for(model, prompt, config, generator, first, **more)
