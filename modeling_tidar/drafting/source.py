"""The interface of a source of guesses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from .block import Noise
from .plan import RowOutput
from .tree import Guess, Tree


@dataclass(frozen=True)
class Outcome:
    """What a step did for one row.

    Attributes:
        tree: The tree that was run.
        output: What the forward gave it.
        path: The indices in `tree` of the root and of the guesses that were accepted.
        written: The new tokens: the accepted guesses, then the next root.
    """

    tree: Tree
    output: RowOutput
    path: list[int]
    written: list[int]


@dataclass(frozen=True)
class Search:
    """How far to grow guesses: `depth` levels, each of the `width` likeliest with a chance of `floor` or more.

    `without_masks` is whether the previous-token head is worth its time where it has no mask to go by, and
    `recycles` whether recycling is. `draft_price` takes the seconds of a draft model's step and the depth of its guess,
    and returns the tokens that the guess must be expected to earn. Without it a draft model gets no turn.
    """

    depth: int
    width: int = 1
    floor: float = 0.0
    without_masks: bool = True
    recycles: bool = True
    draft_price: Callable[[float, int], float] | None = None


class Foresight:
    """What is known of a row's next tokens before the model has seen them. Here, nothing."""

    def forced(self, most: int) -> list[int]:
        """Returns up to `most` tokens that a grammar forces after the root."""
        return []

    def noise(self, depth: int) -> Noise | None:
        """Returns the random numbers that will pick the token after a guess at this depth. The root's is 0."""
        return None


class Source(ABC):
    """Offers guesses for one row.

    Attributes:
        name: What marks its guesses.
        reported_as: Their name in `draft_stats.sources`, if that is another.
        search: How far guesses are grown in this step.
        seconds: What its offers have cost in this step, if the runner's table of costs does not hold that.
    """

    name: str
    reported_as: str | None = None
    search = Search(0)
    seconds = 0.0

    @property
    def likely_needed(self) -> int:
        """How many of the likeliest tokens after each token it wants from the step that it has just offered for."""
        return 0

    @abstractmethod
    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        """Returns, for each guess in `level`, the tokens that may follow it, with their probabilities.

        A tree grows by one call for each `depth`. At depth 0 the level is the root. After that it holds children of
        the level before.
        """

    @abstractmethod
    def advance(self, outcome: Outcome) -> None:
        """Learns what the row has written."""
