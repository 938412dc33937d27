"""The interface of a source of guesses."""

from abc import ABC, abstractmethod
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


class Foresight:
    """What is known of a row's next tokens before the model has seen them. Here, nothing."""

    def forced(self, most: int) -> list[int]:
        """Returns up to `most` tokens that a grammar forces after the root."""
        return []

    def noise(self, depth: int) -> Noise | None:
        """Returns the random numbers that will pick the token after a guess at this depth. The root's is 0."""
        return None


class Source(ABC):
    """Offers guesses for one row. `name` marks them."""

    name: str

    @abstractmethod
    def offer(self, level: list[Guess], depth: int, width: int) -> list[dict[int, float]]:
        """Returns, for each guess in `level`, up to `width` tokens that may follow it, with their probabilities.

        A tree grows by one call for each `depth`. At depth 0 the level is the root. After that it holds children of
        the level before.
        """

    @abstractmethod
    def advance(self, outcome: Outcome) -> None:
        """Learns what the row has written."""
