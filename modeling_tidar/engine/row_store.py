"""Keeps the proposers' rows in step with the runner's."""

from collections.abc import Sequence

from torch import Tensor

from ..drafting.proposer import Prefix, Proposer, RowStart
from ..runners.interface import Runner


class RowStore:
    """Opens, copies, parks and closes a row in the runner and in each proposer at once. `Runner` explains the words."""

    def __init__(self, runner: Runner, proposers: Sequence[Proposer]) -> None:
        self.runner = runner
        self._proposers = proposers

    def open(self, start: RowStart, kv: list[Tensor] | None) -> int:
        row = self.runner.open(kv)
        for proposer in self._proposers:
            proposer.open(row, start)
        return row

    def copy(self, start: RowStart, prefix: Prefix) -> int:
        row = self.runner.copy(prefix.row, prefix.length)
        for proposer in self._proposers:
            proposer.copy(row, start, prefix)
        return row

    def park(self, row: int) -> int:
        return sum(proposer.park(row) for proposer in self._proposers) + self.runner.park(row)

    def close(self, row: int) -> None:
        for proposer in self._proposers:
            proposer.close(row)
        self.runner.close(row)
