"""The interface of a runner: what the engine needs of whatever computes the model."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..drafting.head import Head
from ..drafting.plan import Limits, Plan, RowOutput


class Runner(ABC):
    """Runs plans, and holds the KV cache of each open row. It knows nothing of requests, and serves one thread.

    A row's `kv` is a list: the keys, then the values, of each layer, all (KV heads, length, head width).
    """

    name: str  # What `runner=` and `draft_stats.runner` call it.
    limits: Limits  # The layouts and sizes that it takes.
    head: Head  # The fastest way to read guesses from the hidden states that it returns.

    @abstractmethod
    def open(self, kv: list[Tensor] | None = None) -> int:
        """Opens a row and returns its number. It is empty, or starts with a copy of `kv`."""

    @abstractmethod
    def close(self, row: int) -> None:
        """Frees all that a row holds."""

    @abstractmethod
    def length(self, row: int) -> int:
        """Returns how many tokens a row's KV cache holds."""

    def has_room(self, lengths: list[int]) -> bool:
        """Whether its KV cache can hold open rows of these lengths at once, beside the parked ones."""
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

    def expect_copies(self) -> None:  # noqa: B027
        """Has rows keep, from now on, what lets `copy` go back to the ends of their prompts."""

    def reusable(self, row: int, length: int) -> int:
        """Returns how many of a row's first `length` tokens `copy` can give. A recurrent state cannot go far back."""
        return length

    @abstractmethod
    def copy(self, row: int, length: int) -> int:
        """Opens a row that starts with the first `length` tokens of another."""

    @abstractmethod
    def park(self, row: int) -> int:
        """Sets aside a row that from now on is only copied or closed. Returns the bytes that it takes."""
