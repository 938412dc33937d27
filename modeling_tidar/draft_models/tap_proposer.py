"""The proposer for a drafter that reads the model's hidden states into a KV cache of its own."""

from abc import abstractmethod
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..drafting.proposer import Prefix, RowStart
from ..runners.interface import Parked
from .line_proposer import LineProposer, LineRow

# It takes the states in when it is to guess, or when this many are waiting.
_MOST_WAITING = 128


class TapRow(LineRow):
    """The drafter's view of a row.

    Attributes:
        skipped: How many of the row's first tokens it has no hidden states of.
        number: The row of its runner, once it has one.
        length: The entries in that.
        tokens: The tokens that have no entries yet.
        taps: Their hidden states.
    """

    def __init__(self, skipped: int) -> None:
        super().__init__()
        self.skipped = skipped
        self.number: int | None = None
        self.length = 0
        self.tokens: list[int] = []
        self.taps: list[Tensor] = []


class _ParkedTaps(NamedTuple):
    skipped: int
    kv: Parked | None
    tokens: list[int]
    taps: list[Tensor]

    def bytes(self) -> int:
        return 0 if self.kv is None else self.kv.bytes()


Row = TypeVar("Row", bound=TapRow)


class TapProposer(LineProposer[Row]):
    @abstractmethod
    def new_row(self, skipped: int) -> Row:
        """Returns the state of a row whose first `skipped` tokens will never pass through the model."""

    @abstractmethod
    def catch_up(self, state: Row) -> None:
        """Makes entries of as many of the waiting tokens as it can."""

    def open(self, row: int, start: RowStart) -> None:
        self.states[row] = self.new_row(start.given)

    def copy(self, row: int, start: RowStart, prefix: Prefix) -> None:
        """The last entry may rest on a token that the copy does not go on with. It only guesses."""
        original: _ParkedTaps | None = prefix.state
        if original is None or (original.kv is not None and not self.target.network.runner.can_copy(original.kv)):
            self.states[row] = self.new_row(prefix.length)
            return
        state = self.states[row] = self.new_row(min(prefix.length, original.skipped))
        length = prefix.length - state.skipped
        if original.kv is not None:
            state.length = min(length, original.kv.length)
            state.number = self.target.network.runner.copy(original.kv, state.length)
        state.tokens = original.tokens[: length - state.length]
        state.taps = original.taps[: length - state.length]

    def park(self, row: int) -> _ParkedTaps:
        state = self.states[row]
        self.catch_up(state)
        kv = None if state.number is None else self.target.network.runner.park(state.number)
        return _ParkedTaps(state.skipped, kv, list(state.tokens), list(state.taps))

    def close(self, row: int) -> None:
        state = self.states.pop(row)
        if state.number is not None:
            self.target.network.runner.close(state.number)

    def read_taps(self, row: int, tokens: list[int], taps: Tensor) -> None:
        state = self.states[row]
        state.tokens += tokens
        state.taps += taps
        if len(state.tokens) >= _MOST_WAITING:
            self.catch_up(state)
