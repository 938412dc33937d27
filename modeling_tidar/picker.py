"""Picks tokens exactly as stock `generate` does, for rows that advance together."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

# Stock processors and criteria that treat each row by itself and remember nothing.
_ROW_BY_ROW = {
    *(f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")),
    *(f"{name}LogitsProcessor" for name in ("RepetitionPenalty", "NoRepeatNGram", "NoBadWords", "SequenceBias")),
    *(f"{name}LogitsProcessor" for name in ("MinLength", "MinNewTokensLength", "ForcedBOSToken", "ForcedEOSToken")),
    *(f"{name}LogitsProcessor" for name in ("InfNanRemove", "SuppressTokens", "SuppressTokensAtBegin")),
    *("ExponentialDecayLengthPenalty", "LogitNormalization", "MaxLengthCriteria", "EosTokenCriteria"),
}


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

    def writes(self, row: int) -> bool:
        return self.open[row] if self.pads else any(self.open)

    def pick(self, logits: Tensor) -> list[int]:
        """Takes (rows, vocabulary) logits, which it may change, and returns a token for each row."""
        config: Any = self.config
        scores = self.processors(self.ids, logits)  # type: ignore[arg-type]
        keeps_scores = config.return_dict_in_generate and config.output_scores
        if keeps_scores:
            self.scores.append(scores)
        if config.return_dict_in_generate and config.output_logits:
            self.logits.append(logits)
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)[:, 0]
        else:
            tokens = scores.max(-1).indices
        if self.pads and not all(self.open):
            tokens = tokens.where(torch.tensor(self.open, device=tokens.device), config._pad_token_tensor)
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        stops = self.criteria(self.ids, tuple(self.scores) if keeps_scores else None)  # type: ignore[arg-type]
        self.open = [is_open and not stop for is_open, stop in zip(self.open, stops.tolist(), strict=True)]
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())
        return tokens.tolist()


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
