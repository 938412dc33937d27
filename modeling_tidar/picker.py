"""Picks tokens exactly as stock `generate` does, for rows that advance together."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

# Stock processors and criteria that treat each row by itself and remember nothing.
_ROW_BY_ROW = {
    *(f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")),
    *(f"{name}LogitsProcessor" for name in ("RepetitionPenalty", "NoRepeatNGram", "NoBadWords", "SequenceBias")),
    *(f"{name}LogitsProcessor" for name in ("MinLength", "MinNewTokensLength", "ForcedBOSToken", "ForcedEOSToken")),
    *(f"{name}LogitsProcessor" for name in ("InfNanRemove", "SuppressTokens", "SuppressTokensAtBegin")),
    *("ExponentialDecayLengthPenalty", "LogitNormalization", "MaxLengthCriteria", "EosTokenCriteria"),
}


def likeliest(logits: Tensor) -> Tensor:
    """`argmax` over the vocabulary. On a CPU, NumPy's is several times faster."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


@dataclass
class Picker:
    """Holds `ids`, (rows, length), and appends one token to each row at a time."""

    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: Any
    streamer: Any = None
    generator: torch.Generator | None = None
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.open = [True] * len(self.ids)
        # Without an end-of-text token there is no padding: stock `generate` lets a finished row write on.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        keeps = self.config.return_dict_in_generate and (self.config.output_scores or self.config.output_logits)
        is_greedy = not (self.config.do_sample or self.processors or keeps)
        others = [type(criterion) for criterion in self.criteria if type(criterion) is not EosTokenCriteria]
        # Then nothing has to look at a token before the next one is picked.
        self.takes_runs = is_greedy and others == [MaxLengthCriteria] and len(self.ids) == 1
        ends = [criterion.eos_token_id for criterion in self.criteria if type(criterion) is EosTokenCriteria]
        self._ends = {token for own in ends for token in own.flatten().tolist()}

    def writes(self, row: int) -> bool:
        return self.open[row] if self.pads else any(self.open)

    def pick(self, logits: Tensor) -> list[int]:
        """Takes (rows, vocabulary) logits, which it may change, and returns a token for each row."""
        config: Any = self.config
        scores = self.processors(self.ids, logits)  # type: ignore[arg-type]
        if config.return_dict_in_generate and config.output_scores:
            self.scores.append(scores)
        if config.return_dict_in_generate and config.output_logits:
            self.logits.append(logits)
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)[:, 0]
        else:
            tokens = likeliest(scores)
        if self.pads and not all(self.open):
            tokens = tokens.where(torch.tensor(self.open, device=tokens.device), config._pad_token_tensor)
        self._append(tokens[:, None])
        return tokens.tolist()

    def take_run(self, tokens: list[int]) -> int:
        """Appends `tokens`, for which `max_length` must have room, up to the end of the text. Returns how many."""
        count = next((place + 1 for place, token in enumerate(tokens) if token in self._ends), len(tokens))
        self._append(self.ids.new_tensor([tokens[:count]]))
        return count

    def _append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens], dim=1)
        stops = self.criteria(self.ids, tuple(self.scores) or None)  # type: ignore[arg-type]
        self.open = [is_open and not stop for is_open, stop in zip(self.open, stops.tolist(), strict=True)]
        if self.streamer is not None:
            for column in tokens.cpu().T:
                self.streamer.put(column)


def make_pickers(
    ids: Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: Any,
) -> list[Picker]:
    """Returns a picker for each row or, where something may look across the batch, one for all."""
    whole = Picker(ids, processors, criteria, config, streamer)
    known = _ROW_BY_ROW | ({"StopStringCriteria"} if whole.pads else set())
    kinds = [type(part) for part in (*processors, *criteria)]
    apart = all(kind.__name__ in known and kind.__module__.startswith("transformers.") for kind in kinds)
    if len(ids) == 1 or streamer is not None or not apart:
        return [whole]
    generators: list[torch.Generator | None] = [None] * len(ids)
    if config.do_sample:
        # A stream for each row makes its text independent of how far the others have got.
        seeds = torch.randint(1 << 62, (len(ids),)).tolist()
        generators = [torch.Generator(ids.device).manual_seed(seed) for seed in seeds]
    return [
        Picker(ids[row : row + 1], _for_row(processors, row), criteria, config, None, generator)
        for row, generator in enumerate(generators)
    ]


def _for_row(processors: LogitsProcessorList, row: int) -> LogitsProcessorList:
    """The repetition penalty holds the length of each row's padding."""
    own = LogitsProcessorList(map(copy.copy, processors))
    for processor in own:
        if isinstance(paddings := getattr(processor, "prompt_ignore_length", None), Tensor):
            processor.prompt_ignore_length = paddings[row : row + 1]
    return own
