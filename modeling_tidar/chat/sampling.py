"""How an answer picks its tokens."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..engine.sampler import Sampler
from ..generation.batch import sampler_for
from ..model.parts import ModelParts

if TYPE_CHECKING:
    from .constraint import Constraint

# Below this, dividing by a temperature may overflow, and the likeliest token is all but certain.
_COLDEST = 1e-5


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters by OpenAI's names. For all others, the model's generation config holds.

    Attributes:
        settings: Take the place of the generation config's, such as `top_p`.
        logprobs: How many of the likeliest tokens to report beside each. None reports no log-probabilities.
        constraint: Given the prompt's length, returns what holds the answer to its grammars.
        ignores_end: Whether it goes on past an end token.
    """

    max_tokens: int
    temperature: float
    settings: dict[str, Any] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    constraint: "Callable[[int], Constraint] | None" = None
    ignores_end: bool = False


class _Offsets:
    """Adds `logit_bias`, and takes off the penalties for the tokens of the answer, which starts at `start`."""

    def __init__(self, sampling: Sampling, start: int) -> None:
        self._sampling, self._start = sampling, start
        self._biased = torch.tensor(list(sampling.logit_bias), dtype=torch.long)
        self._biases = torch.tensor(list(sampling.logit_bias.values()))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.index_add(1, self._biased.to(scores.device), self._biases[None].to(scores))
        output_ids, counts = ids[0, self._start :].unique(return_counts=True)
        scores[0, output_ids] -= self._sampling.presence_penalty + self._sampling.frequency_penalty * counts
        return scores


def new_sampler(model: ModelParts, defaults: GenerationConfig, prompt: list[int], sampling: Sampling) -> Sampler:
    """Returns a sampler with a random stream of its own. With `logprobs` it records the logits."""
    config, samples = copy.copy(defaults), sampling.temperature >= _COLDEST
    vars(config).update(sampling.settings)
    vars(config).update(do_sample=samples, temperature=float(sampling.temperature), num_beams=1)
    config.max_new_tokens, config.eos_token_id = (
        sampling.max_tokens,
        None if sampling.ignores_end else config.eos_token_id,
    )
    generator = torch.Generator(model.backbone.device)
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed % 2**64)
    has_offsets = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
    first: list[Any] = [_Offsets(sampling, len(prompt))] if has_offsets else []
    more: dict[str, Any] = {"logits": None if sampling.logprobs is None else []}
    if sampling.constraint is not None:
        first.append(constraint := sampling.constraint(len(prompt)))
        more["forced"] = constraint.forced
    return sampler_for(model, prompt, config, generator, first, **more)
