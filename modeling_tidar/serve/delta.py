"""A piece of an answer."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


class Call(NamedTuple):
    """A tool call. `number` counts the calls of its answer, and `arguments` is JSON."""

    number: int
    name: str
    arguments: str


class Logprob(NamedTuple):
    """A token, where its text starts, and its log-probability. `top` has those of the likeliest tokens there."""

    token: int
    offset: int
    value: float
    top: list[tuple[int, float]]


@dataclass
class Delta:
    """What an answer has gained since its last delta. The last one has `finish` or `error`."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.reasoning or self.calls or self.logprobs or self.is_last)
