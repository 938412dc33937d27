"""Keeps the proposers' rows in step with the runner's."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..drafting.proposer import ParkedState, Prefix, Proposer, RowStart
from ..runners.interface import Parked, Runner


class ParkedRow(NamedTuple):
    """What a runner and its proposers held of a row at one moment. `guesses` goes by each proposer's `key`."""

    kv: Parked
    guesses: Mapping[Hashable, ParkedState]

    def bytes(self) -> int:
        return self.kv.bytes() + sum(state.bytes() for state in self.guesses.values())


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

    def copy(self, start: RowStart, source: ParkedRow, length: int, is_trusted: bool) -> int:
        row = self.runner.copy(source.kv, length)
        for proposer in self._proposers:
            proposer.copy(row, start, Prefix(length, source.guesses.get(proposer.key), is_trusted))
        return row

    def park(self, row: int) -> ParkedRow:
        states = {proposer.key: proposer.park(row) for proposer in self._proposers}
        return ParkedRow(self.runner.park(row), {key: state for key, state in states.items() if state is not None})

    def close(self, row: int) -> None:
        for proposer in self._proposers:
            proposer.close(row)
        self.runner.close(row)
