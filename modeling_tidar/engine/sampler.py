"""Picks tokens exactly as stock `generate` does, for the rows of one request."""

import contextlib
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation.logits_process import PrefixConstrainedLogitsProcessor, TemperatureLogitsWarper
from transformers.generation.streamers import BaseStreamer

from ..drafting.hints import Noise, SamplingHints
from ..drafting.plan import SamplingParams, likeliest
from ..internals import with_allowed_tokens
from .grammar import Grammar
from .noise import CAPTURING, NoiseAhead, can_draw_ahead, exponentials, uniforms
from .top_p import process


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
        ends = [criterion.eos_token_id for criterion in self.criteria if type(criterion) is EosTokenCriteria]
        self._ends = {token for tokens in ends for token in tokens.flatten().tolist()}
        self._max_length = self.criteria.max_length or sys.maxsize
        self._noise: NoiseAhead | None = None
        self._padding: int | None = None  # The tokens that a repetition penalty skips, once a runner may pick.

    def offer_params(self, device: torch.device) -> None:
        """Lets a runner pick on `device`, unless the host has to see each token."""
        if self._needs_each_token or (self.samples and self.device != device):  # Stock samples where the prompt is.
            return
        self._padding = sum(int(getattr(step, "prompt_ignore_length", None) or 0) for step in self.processors)
        if self.samples:
            default = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            self._noise = NoiseAhead(self.generator or default, exponentials)

    @property
    def params(self) -> SamplingParams | None:
        """How a runner is to pick the next tokens. None unless `offer_params` has allowed it."""
        if self._padding is None:
            return None
        text = self.ids.cpu().numpy()[0, self._padding :]
        return SamplingParams(self.processors, text, self._noise.ahead if self._noise else None)

    def hints(self, vocabulary: int) -> SamplingHints:
        """Returns what a guesser may know of the next tokens. Call it once, before the first token is picked."""
        if len(self.ids) > 1:
            return SamplingHints()
        if self.samples and self.ids.is_cpu and self._noise is None and can_draw_ahead():
            self._noise = NoiseAhead(self.generator or torch.default_generator, uniforms)
        kinds = list(map(type, self.processors))
        if PrefixConstrainedLogitsProcessor in kinds:
            index, self.processors = kinds.index(PrefixConstrainedLogitsProcessor), LogitsProcessorList(self.processors)
            self.processors[index], grammar = with_allowed_tokens(self.processors[index], Grammar)
            self.forced = grammar.forced
        return _Hints(self, vocabulary)

    @property
    def tokens_left(self) -> int:
        """The most tokens that a row may still get."""
        return self._max_length - self.ids.shape[1]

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
            for row, line in by_row.items():
                logits[row] = line
        scores = process(self.processors, self.ids, logits)
        tokens = self._draw_token(scores.softmax(-1)) if self.samples else likeliest(scores)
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

    def _draw_token(self, probabilities: Tensor) -> Tensor:
        if self._noise is not None and (tokens := self._noise.sample(probabilities)) is not None:
            return tokens
        with CAPTURING if probabilities.is_cuda and self.generator is None else contextlib.nullcontext():
            return torch.multinomial(probabilities, 1, generator=self.generator)[:, 0]

    def take_run(self, tokens: list[int]) -> int:
        """Appends at most `tokens_left` tokens, and stops after an end-of-text token. Returns how many it took.

        That is none if they were sampled with numbers that someone else has drawn since.
        """
        count = next((index + 1 for index, token in enumerate(tokens) if token in self._ends), len(tokens))
        if self._noise is not None and not self._noise.take(count):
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


class _Hints(SamplingHints):
    def __init__(self, sampler: Sampler, vocabulary: int) -> None:
        self._sampler, self._vocabulary = sampler, vocabulary
        temperatures = [step.temperature for step in sampler.processors if type(step) is TemperatureLogitsWarper]
        self._weight = math.prod(temperatures)  # Dividing logits by it is the same as multiplying the noise.

    def forced(self, most: int) -> list[int]:
        sampler = self._sampler
        tokens = sampler.forced(sampler.ids[0], most, sampler._ends) if sampler.forced else []
        return tokens if all(0 <= token < self._vocabulary for token in tokens) else []

    def noise(self, depth: int) -> Noise | None:
        if (noise := self._sampler._noise) is None or not noise.is_foreseeable:
            return None
        numbers = noise.ahead(depth + 1, self._vocabulary)[depth]
        return Noise(numbers.numpy() if noise.draw is uniforms else -numbers.double().neg().expm1(), self._weight)
