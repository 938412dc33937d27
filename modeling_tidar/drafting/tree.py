"""What one row puts into a step: its root, its guesses and the tokens that carry blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self


@dataclass(eq=False, slots=True)
class Guess:
    """A token that may come next, or the root.

    Attributes:
        chance: The estimated probability that the walk gets here.
        source: The name of the proposer that believes in it most, or "model" for the root.
        children: The guesses that follow it, by token.
    """

    token: int
    parent: "Guess | None" = None
    chance: float = 1.0
    source: str = "model"
    children: "dict[int, Guess]" = field(default_factory=dict)

    @property
    def branch(self) -> tuple[int, ...]:
        """The tokens that lead from the root to it, without the root."""
        return () if self.parent is None else (*self.parent.branch, self.token)


@dataclass(frozen=True)
class Tree:
    """The root and the chosen guesses, listed depth first."""

    guesses: list[Guess]  # The root, then the guesses.
    parents: list[int]  # The index of each one's parent, and -1 for the root.
    anchors: list[int]  # The indices of those that carry a block.

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> Self:
        """Builds a tree in which each token follows the one before."""
        return cls([Guess(token) for token in tokens], list(range(-1, len(tokens) - 1)), [])

    @classmethod
    def of(cls, root: Guess, chosen: list[Guess], anchors: list[Guess]) -> Self:
        """Builds the tree of the `chosen` guesses. The parent of each must be among them, or be the root."""
        members = set(chosen)
        index: dict[Guess | None, int] = {None: -1}
        guesses, stack = [], [root]
        while stack:
            guesses.append(guess := stack.pop())
            index[guess] = len(guesses) - 1
            stack += [child for child in guess.children.values() if child in members]
        return cls(guesses, [index[guess.parent] for guess in guesses], [index[anchor] for anchor in anchors])

    def child(self, parent: int, token: int) -> int | None:
        """Returns the index of the child of `parent` that holds `token`."""
        guess = self.guesses[parent].children.get(token)
        return self.guesses.index(guess) if guess in self.guesses else None
