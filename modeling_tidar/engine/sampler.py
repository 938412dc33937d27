"""Picks tokens exactly as stock `generate` does, for the rows of one request."""

import contextlib
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinPLogitsWarper,
    PrefixConstrainedLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.streamers import BaseStreamer

from ..drafting.block import Noise
from ..drafting.plan import DRAWS_AHEAD, SamplingParams, likeliest
from ..drafting.source import Foresight
from ..internals import with_allowed_tokens
from .grammar import Grammar
from .noise import CAPTURING, NoiseAhead, NoiseRing, can_draw_ahead, default_generator

# The processors that `SamplingParams` stand for, in their order, with the name of the setting of each.
_ON_DEVICE = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


def _settings_of(processors: LogitsProcessorList) -> dict[str, Any] | None:
    """Returns the settings of the `SamplingParams` that does what `processors` do, if there is one."""
    kinds = list(map(type, processors))
    ends = {(getattr(own, "min_tokens_to_keep", 1), getattr(own, "filter_value", -math.inf)) for own in processors}
    if kinds != [kind for kind in _ON_DEVICE if kind in kinds] or ends - {(1, -math.inf)}:
        return None
    return {_ON_DEVICE[type(own)]: getattr(own, _ON_DEVICE[type(own)]) for own in processors}


@dataclass
class Sampler:
    """Appends one token to each row at a time.

    Attributes:
        ids: (rows, length) The text so far, as processors and criteria see it. It may have left `device`.
        processors: Turn logits into scores.
        criteria: Say when a row has finished.
        samples: Whether to sample from the scores, or take the likeliest token.
        generator: The random stream. None is PyTorch's global one, which stock `generate` uses.
        pad_token: Fills a row that has finished while others write on.
        streamer: Gets each token as it is picked.
        scores: If a list, gets the (rows, vocabulary) scores of each token. A finished row's are zero.
        logits: The same for the logits.
        logprobs: If a list, gets the log-probability of each of the first row's tokens, under its scores.
        forced: Knows which tokens the processors will force. See `Grammar.forced`.
    """

    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    samples: bool = False
    generator: torch.Generator | None = None
    pad_token: int | None = None
    streamer: BaseStreamer | None = None
    scores: list[Tensor] | None = None
    logits: list[Tensor] | None = None
    logprobs: list[float] | None = None
    forced: Callable[[Tensor, int, Collection[int]], list[int]] | None = None

    def __post_init__(self) -> None:
        self._open = [True] * len(self.ids)
        # Without an end-of-text token there is no padding: stock `generate` lets a finished row write on.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        records = any(record is not None for record in (self.scores, self.logits, self.logprobs))
        others = [type(criterion) for criterion in self.criteria if type(criterion) is not EosTokenCriteria]
        self._needs_each_token = records or others != [MaxLengthCriteria] or len(self.ids) > 1
        self.takes_runs = not (self._needs_each_token or self.samples or self.processors)
        self.device = self.ids.device
        self.params: SamplingParams | None = None
        self._draws: NoiseRing | None = None
        ends = [criterion.eos_token_id for criterion in self.criteria if type(criterion) is EosTokenCriteria]
        self._ends = {token for own in ends for token in own.flatten().tolist()}
        self._max_length = self.criteria.max_length or sys.maxsize
        self._noise: NoiseAhead | None = None

    def offer_params(self, device: torch.device) -> None:
        """Sets `params`, for a runner to pick by on `device`, unless the host has to see each token."""
        samples_there = self.samples and self.device == device  # Stock `generate` samples where the prompt is.
        if self.takes_runs:
            self.params = SamplingParams()
        elif samples_there and not self._needs_each_token and (settings := _settings_of(self.processors)) is not None:
            self._draws = NoiseRing(self.generator or default_generator(self.device))
            self.params = SamplingParams(self._draws, **settings)

    def foresight(self, vocabulary: int) -> Foresight:
        """Returns what a guesser may know of the next tokens. Call it once, before the first token is picked."""
        if len(self.ids) > 1:
            return Foresight()
        if self.samples and self.ids.is_cpu and self.params is None and can_draw_ahead():
            self._noise = NoiseAhead(self.generator or torch.default_generator)
        kinds = list(map(type, self.processors))
        if PrefixConstrainedLogitsProcessor in kinds:
            index, self.processors = kinds.index(PrefixConstrainedLogitsProcessor), LogitsProcessorList(self.processors)
            self.processors[index], grammar = with_allowed_tokens(self.processors[index], Grammar)
            self.forced = grammar.forced
        return _SamplersForesight(self, vocabulary)

    @property
    def tokens_left(self) -> int:
        """The most tokens that a row may still get."""
        return self._max_length - self.ids.shape[1]

    @property
    def most_at_once(self) -> int:
        """The most tokens that a row may get from one step."""
        return self.tokens_left if self._draws is None else min(self.tokens_left, DRAWS_AHEAD)

    def writes(self, row: int) -> bool:
        """Whether a row needs another token."""
        return self._open[row] if self.pads else any(self._open)

    def pick(self, by_row: dict[int, Tensor]) -> list[int]:
        """Takes the (vocabulary,) logits of each row that writes, and returns a token for every row."""
        if self.ids.device != self.device:
            self.ids = self.ids.to(self.device)
        if len(self.ids) == 1:
            logits = by_row[0].to(self.ids.device, torch.float32, copy=True)[None]
        else:
            logits = torch.zeros(len(self.ids), len(next(iter(by_row.values()))), device=self.ids.device)
            for row, own in by_row.items():
                logits[row] = own
        scores = self.processors(self.ids, logits)  # type: ignore[arg-type]
        if self._noise is not None:
            tokens = self._noise.sample(scores.softmax(-1))
        elif self.samples:
            with CAPTURING if scores.is_cuda and self.generator is None else contextlib.nullcontext():
                tokens = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)[:, 0]
        else:
            tokens = likeliest(scores)
        if self.logprobs is not None:
            self.logprobs.append(float(scores[0].log_softmax(-1)[tokens[0]]))
        if len(by_row) < len(self.ids):
            writes = torch.tensor(self._open, device=tokens.device)
            tokens = tokens.where(writes, self.pad_token or 0)
            scores, logits = scores.where(writes[:, None], 0), logits.where(writes[:, None], 0)
        for record, values in ((self.scores, scores), (self.logits, logits)):
            if record is not None:
                record.append(values)
        self._append(tokens[:, None])
        return tokens.tolist()

    def take_run(self, tokens: list[int]) -> int:
        """Appends at most `tokens_left` tokens, and stops after an end-of-text token. Returns how many it took.

        That is none if they were sampled with numbers that someone else has drawn since.
        """
        count = next((index + 1 for index, token in enumerate(tokens) if token in self._ends), len(tokens))
        if self._draws is not None and not self._draws.take(count):
            return 0
        # The text stays on the host from here on. Even there NumPy is quicker, since a step leaves the caches cold.
        run = np.array([tokens[:count]])
        self.ids = torch.from_numpy(np.concatenate([self.ids.cpu().numpy(), run], 1))
        self._open = [run[0, -1] not in self._ends and self.tokens_left > 0]
        if self.streamer is not None:
            for column in run.T:
                self.streamer.put(torch.from_numpy(column))
        return count

    def _append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens], dim=1)
        stops = self.criteria(self.ids, tuple(self.scores) if self.scores else None)  # type: ignore[arg-type]
        self._open = [is_open and not stop for is_open, stop in zip(self._open, stops.tolist(), strict=True)]
        if self.streamer is not None:
            for column in tokens.cpu().T:
                self.streamer.put(column)


class _SamplersForesight(Foresight):
    def __init__(self, sampler: Sampler, vocabulary: int) -> None:
        self._sampler, self._vocabulary = sampler, vocabulary
        temperatures = [own.temperature for own in sampler.processors if type(own) is TemperatureLogitsWarper]
        self._weight = math.prod(temperatures)  # Dividing logits by it is the same as multiplying the noise.

    def forced(self, most: int) -> list[int]:
        sampler = self._sampler
        tokens = sampler.forced(sampler.ids[0], most, sampler._ends) if sampler.forced else []
        return tokens if all(0 <= token < self._vocabulary for token in tokens) else []

    def noise(self, depth: int) -> Noise | None:
        uniforms = self._sampler._noise.peek(depth, self._vocabulary) if self._sampler._noise else None
        return None if uniforms is None else Noise(uniforms, self._weight)
