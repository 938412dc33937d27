"""Keeps a drafter's memory of each row in step with the model's, for a drafter that reads hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from ..drafting.plan import Plan, RowOutput
from ..runners.interface import Runner

# A context takes in its tokens when it is to guess, or when this many are waiting.
MOST_WAITING = 128


class Context(ABC):
    """What a drafter remembers of one row."""

    @abstractmethod
    def add(self, tokens: list[int], taps: Tensor) -> None:
        """Notes tokens that have joined the row's KV cache, with their (tokens, width) `RowOutput.taps`."""

    @abstractmethod
    def prefix(self, length: int) -> Self:
        """Returns a copy with the first `length` tokens."""

    @abstractmethod
    def size(self) -> int:
        """Returns its bytes."""

    @abstractmethod
    def close(self) -> None:
        """Frees all that it holds."""


class FollowedRunner(Runner):
    """A runner whose rows each have a `Context`. It is copied, parked and closed with its row.

    Attributes:
        contexts: By row. That of a row which was opened with keys and values starts after those.
    """

    def __init__(self, runner: Runner, new_context: Callable[[], Context]) -> None:
        self._runner, self._new_context = runner, new_context
        self.contexts: dict[int, Any] = {}
        self._starts: dict[int, int] = {}
        self._ran: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def open(self, kv: list[Tensor] | None = None) -> int:
        row = self._runner.open(kv)
        self.contexts[row], self._starts[row] = self._new_context(), self._runner.length(row)
        return row

    def close(self, row: int) -> None:
        self._runner.close(row)
        self.contexts.pop(row).close()
        del self._starts[row]

    def length(self, row: int) -> int:
        return self._runner.length(row)

    def has_room(self, lengths: list[int]) -> bool:
        return self._runner.has_room(lengths)

    def run(self, plan: Plan) -> list[RowOutput]:
        outputs = self._runner.run(plan)
        self._ran = list(zip(plan.rows, outputs, strict=True))
        return outputs

    def keep(self, paths: list[list[int]]) -> None:
        self._runner.keep(paths)
        for (part, output), path in zip(self._ran, paths, strict=True):
            if kept := part.kept(path):
                self.contexts[part.row].add([part.tokens[index] for index in kept], output.taps[kept])
        self._ran = []

    def read_kv(self, row: int) -> list[Tensor]:
        return self._runner.read_kv(row)

    def reusable(self, row: int, length: int) -> int:
        return self._runner.reusable(row, length)

    def copy(self, row: int, length: int) -> int:
        twin, start = self._runner.copy(row, length), min(length, self._starts[row])
        self.contexts[twin], self._starts[twin] = self.contexts[row].prefix(length - start), start
        return twin

    def park(self, row: int) -> int:
        return self._runner.park(row) + self.contexts[row].size()
