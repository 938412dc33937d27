"""The interface of a runner: what the engine needs of whatever computes the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..drafting.head import Head
from ..drafting.plan import Limits, Plan, RowOutput

# A recurrent state can go back by this many tokens from the end of a prompt, on a runner where it can at all. A chat
# template often writes the start of an answer in one way for the next answer, and in another for past ones.
UNSETTLED = 16


class Growth(NamedTuple):
    """A row that is to reach `length` tokens. The KV cache has the first `held` already, perhaps for another row."""

    held: int
    length: int


class Parked(ABC):
    """What a row held at one moment, set aside to be copied. It never changes, and is freed with its last reference."""

    length: int

    def reusable(self, length: int) -> int:
        """Returns how many of its first `length` tokens `copy` can give. A recurrent state cannot go far back."""
        return min(length, self.length)

    @abstractmethod
    def bytes(self) -> int:
        """Returns the memory that it takes now."""


class Runner(ABC):
    """Runs plans, and holds the KV cache of each open row. It knows nothing of requests, and serves one thread.

    A row's `kv` is a list: the keys, then the values, of each layer, all (KV heads, length, head width).
    """

    name: str  # What `runner=` and `draft_stats.runner` call it.
    limits: Limits  # The layouts and sizes that it takes.
    head: Head  # The fastest way to read guesses from the hidden states that it returns.
    has_states = False  # Whether its rows have recurrent or convolutional layers, whose states cannot go far back.
    open_row_slack = 0  # For how many more tokens `has_room` may count a row once it has begun to run.

    @abstractmethod
    def open(self, kv: list[Tensor] | None = None) -> int:
        """Opens a row and returns its number. It is empty, or starts with a copy of `kv`."""

    @abstractmethod
    def close(self, row: int) -> None:
        """Frees all that a row holds."""

    @abstractmethod
    def length(self, row: int) -> int:
        """Returns how many tokens a row's KV cache holds."""

    @abstractmethod
    def has_room(self, rows: Sequence[Growth]) -> bool:
        """Whether its KV cache can hold all these rows at once, beside the parked ones."""

    def could_hold(self, length: int) -> bool:
        """Whether it may have room for a row of this length once all others have gone."""
        return True

    @abstractmethod
    def run(self, plan: Plan) -> list[RowOutput]:
        """Runs one step, and returns an output for each row of the plan. No row changes until `keep`."""

    @abstractmethod
    def keep(self, paths: list[list[int]]) -> None:
        """Adds to each row of the last plan its prompt tokens and a path, as indices in its tree from the root down.

        An empty path leaves its row as it was. No row may be opened or closed between `run` and `keep`.
        """

    @abstractmethod
    def read_kv(self, row: int) -> list[Tensor]:
        """Returns a copy of a row's `kv`."""

    @abstractmethod
    def append(self, row: int, kv: list[Tensor]) -> None:
        """Adds keys and values to the end of a row."""

    @abstractmethod
    def truncate(self, row: int, length: int) -> None:
        """Shortens a row to its first `length` tokens. That is only for a model without recurrent layers."""

    def share(self, other: "Runner", row: int) -> int:
        """Opens a row on the KV cache of a row of `other`, whose model must be this one in another precision.

        The new row may use that very memory, so it is of no use once `other` has taken a step.
        """
        return self.open(other.read_kv(row))

    def mark(self, row: int, is_fork: bool) -> None:  # noqa: B027
        """Has a row with recurrent layers keep its present state, so that a copy can later start from here.

        It keeps only a few: of those at a fork, where prompts part, and apart from them of those at a prompt's end.
        """

    @abstractmethod
    def park(self, row: int) -> Parked:
        """Returns what a row holds now. The row stays open."""

    @abstractmethod
    def can_copy(self, parked: Parked) -> bool:
        """Whether a row that another runner has parked lies in memory as its own rows do."""

    @abstractmethod
    def copy(self, parked: Parked, length: int) -> int:
        """Opens a row that starts with the first `length` tokens of a parked one, which must be `reusable`."""
