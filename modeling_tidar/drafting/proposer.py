"""`Proposer`, the interface of a source of guesses, and the data that it is given."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from .hints import SamplingHints
from .plan import RowOutput
from .tree import Guess, Tree

# Tokens that may follow a guess, with their probabilities.
Offer = dict[int, float]
State = TypeVar("State")


@dataclass(frozen=True)
class RowStart:
    """What is known of a row when it is opened.

    Attributes:
        text: Its tokens so far, as far as they are known. Those of embeddings are not.
        prediction: More text that lookup may guess from.
        uses_lookup: Whether the sources that `draft_lookup` switches are on.
        given: How many of its first tokens came as keys and values, and so never pass through the model.
        left_out: The indices in the row of the placeholders, which `text` lacks.
        shift: The rotary position of each token after its prompt, less the token's index.
    """

    text: list[int]
    prediction: Sequence[int] = ()
    uses_lookup: bool = True
    given: int = 0
    left_out: Sequence[int] = ()
    shift: int = 0

    def text_within(self, length: int) -> int:
        """Returns how many tokens of `text` lie among the row's first `length`."""
        return length - bisect.bisect_left(self.left_out, length)


class ParkedState(Protocol):
    """What a proposer sets aside of a row, for copies of it. It never changes, and may outlive the engine."""

    def bytes(self) -> int: ...


class Prefix(NamedTuple):
    """The first `length` tokens of a parked row, from which another row starts.

    Attributes:
        state: What a proposer with the same `key` has parked of that row, if anything.
        is_trusted: Whether guesses may also come from the rest of that row's text. Their speed would show that text.
    """

    length: int
    state: Any = None
    is_trusted: bool = False


@dataclass(frozen=True)
class Search:
    """How far to grow guesses: `depth` levels, each of the `width` likeliest with a chance of `floor` or more.

    Attributes:
        uses_head: Whether the previous-token head is worth its time where it has no mask to go by.
        recycles: Whether recycling is worth its time.
        slot_cost: From a depth to the tokens that a slot there costs. Without it, draft models get no turn.
        tokens_per_second: The tokens that a second of a draft model's time costs. 0 if time is free.
    """

    depth: int
    width: int = 1
    floor: float = 0.0
    uses_head: bool = True
    recycles: bool = True
    slot_cost: Callable[[int], float] | None = None
    tokens_per_second: float = 0.0


class Claim(NamedTuple):
    """The probability that a token follows a guess, by its proposers' own word. `proposer` believes in it most."""

    token: int
    probability: float
    proposer: "Proposer"


@dataclass(eq=False)
class Draft:
    """One row's guesses in one step, while they grow.

    Attributes:
        row: The runner's number for the row.
        root: The token that they follow.
        search: How far they are to grow.
        hints: What is known of the next tokens.
        context: The number of tokens before the root.
        is_prefilled: Whether the KV cache holds all of those, and the first new token is out.
        tokens_left: The most tokens that the row may still write.
        depth: The depth of `level`. The root's is 0.
        level: The newest guesses, likeliest first. Each level holds children of the one before.
        offers: For each guess in `level`, what the proposers so far expect after it. Those that revise read this.
        forced: The tokens that a grammar forces after the root.
        guesses: All guesses so far.
        claims: For each guess, the claims by which the proposers are scored if the walk gets there.
        seconds: The time of draft models, by their tables of costs.
    """

    row: int
    root: Guess
    search: Search
    hints: SamplingHints
    context: int = 0
    is_prefilled: bool = True
    tokens_left: int = 1
    depth: int = 0
    level: list[Guess] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    claims: dict[Guess, list[Claim]] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def nothing(self) -> list[Offer]:
        """What a proposer without guesses returns for `level`."""
        return [{}] * len(self.level)


@dataclass(frozen=True)
class Outcome:
    """What a step did for one row.

    Attributes:
        tree: The tree that was run.
        output: What the forward gave it.
        path: The indices in `tree` of the root and of the guesses that were accepted.
        new_tokens: The accepted guesses, then the next root.
    """

    tree: Tree
    output: RowOutput
    path: list[int]
    new_tokens: list[int]

    @property
    def walked(self) -> list[tuple[Guess, int]]:
        """Each guess of the path, with the token that truly followed it."""
        return [(self.tree.guesses[index], token) for index, token in zip(self.path, self.new_tokens, strict=True)]


class Proposer(ABC, Generic[State]):
    """One source of guesses, for all rows of an engine. It keeps a `State` for each row of the runner.

    Attributes:
        name: What `draft_stats.sources` calls its guesses.
        revises: Whether its offers take the place of `Draft.offers`, which it has weighed in. Otherwise they share out
            the probability that the proposers before it have left.
        states: By row.
    """

    name: str
    revises = False

    def __init__(self) -> None:
        self.states: dict[int, State] = {}

    @property
    def key(self) -> Hashable:
        """It is the same for the proposers, in any engine, that can use each other's parked states."""
        return type(self)

    @abstractmethod
    def open(self, row: int, start: RowStart) -> None:
        """Starts to follow a row."""

    def copy(self, row: int, start: RowStart, prefix: Prefix) -> None:
        """Starts to follow a row that begins with a part of another."""
        self.open(row, start)

    def park(self, row: int) -> ParkedState | None:
        """Returns what a copy of a row could use of its state. The row stays open."""
        return None

    def close(self, row: int) -> None:
        """Frees all that it holds of a row."""
        self.states.pop(row, None)

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        """Returns an offer for each guess in the `level` of each draft. It is called once for each depth, from 0 on."""

    def likely_needed(self, draft: Draft) -> int:
        """Returns how many of the likeliest tokens after each token it wants from the step that checks `draft`."""
        return 0

    def read_taps(self, row: int, tokens: list[int], taps: Tensor) -> None:
        """Learns of tokens that have joined a row's KV cache, with their (tokens, width) `RowOutput.taps`."""

    @abstractmethod
    def observe(self, row: int, outcome: Outcome) -> None:
        """Learns what a row has written."""
