"""Keeps the cache of finished rows, for later prompts that start with the same tokens."""

from typing import NamedTuple

import numpy as np

from ..runners.interface import Runner


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """Returns how many tokens two texts start with in common."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


class _Kept(NamedTuple):
    tokens: np.ndarray
    size: int


class Prefixes:
    """Parked rows of a runner. Past `budget` bytes or `most` rows, the one that was used longest ago goes."""

    def __init__(self, runner: Runner, budget: float, most: int) -> None:
        self._runner, self._budget, self._most = runner, budget, most
        self._rows: dict[int, _Kept] = {}
        self.size = 0

    def usable(self, shared: int, held: int) -> int:
        """Returns how much can be copied of a row that holds so many tokens, given how many a prompt shares."""
        return 0 if self._runner.limits.is_recurrent and shared < held else min(shared, held)

    def find(self, tokens: np.ndarray) -> tuple[int, int]:
        """Returns the most of `tokens` that a row starts with, and that row, which then counts as used."""
        usable = (
            (self.usable(shared_length(tokens, own.tokens), len(own.tokens)), row) for row, own in self._rows.items()
        )
        length, row = max(usable, default=(0, 0))
        if length:
            self._rows[row] = self._rows.pop(row)
        return length, row

    def keep(self, row: int, text: np.ndarray) -> None:
        """Takes over an open row, whose cache holds the start of `text`."""
        tokens = text[: self._runner.length(row)].copy()
        if self.find(tokens)[0] == len(tokens) or (size := self._runner.park(row)) > self._budget:
            return self._runner.close(row)
        for other, kept in list(self._rows.items()):
            if shared_length(tokens, kept.tokens) == len(kept.tokens):
                self._drop(other)
        self._rows[row], self.size = _Kept(tokens, size), self.size + size
        while self.size > self._budget or len(self._rows) > self._most:
            self._drop(next(iter(self._rows)))

    def _drop(self, row: int) -> None:
        self.size -= self._rows.pop(row).size
        self._runner.close(row)
