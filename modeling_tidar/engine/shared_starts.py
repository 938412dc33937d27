"""Lets requests that run together prefill their common start, such as a system prompt, only once."""

import itertools
import operator
from collections.abc import Sequence

from ..drafting.proposer import Prefix
from .request import Request
from .row_store import RowStore

# A request waits for another to prefill their common start, if that saves it this many tokens.
WORTH_WAITING = 32


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class SharedStarts:
    """A `PrefixCache` that keeps nothing. Its requests have one row, of tokens, and one set of rotary frequencies."""

    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._runner = store.runner

    def find(self, request: Request, running: Sequence[Request]) -> Prefix | None:
        start = request.rows[0].tokens[:-1]  # The last token must run, for its logits.
        rows = [] if self._runner.limits.is_recurrent else [other.rows[0] for other in running]
        matches = [(common_length(start, row.tokens), row) for row in rows]
        usable = [(self._runner.reusable(row.number, min(match, row.computed)), row.number) for match, row in matches]
        length, number = max(usable, default=(0, 0))
        is_coming = any(row.computed < match >= length + WORTH_WAITING for match, row in matches)
        return None if is_coming else Prefix(number, length)

    def keep(self, request: Request, row: int) -> None:
        self._store.close(row)

    def evict(self) -> bool:
        return False
