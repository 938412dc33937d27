"""Decides which requests share the next forward, and how much of their prompts it reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from .request import Request
from .row import Row

# Prompts of up to this many slots in all share their forward with a first block. More are read faster without one.
SHORT_PROMPTS = 384


@dataclass(frozen=True)
class Turn:
    """A request's part in a forward.

    Attributes:
        request: The request.
        counts: How many unread tokens each of its rows puts in. A row with none is left out.
        may_draft: Whether those end in the rows' roots, and the roots may have guesses and blocks.
    """

    request: Request
    counts: dict[Row, int]
    may_draft: bool


def _kind(request: Request) -> tuple[bool, bool]:
    """Returns whether a request is reading, and whether it has overflowed. Only those of one kind share a forward.

    Next to a prompt, a row that is writing would be padded to its length. And a request that has overflowed must
    not meet the blocks of others, which it would be padded with.
    """
    return request.unread > 1, request.has_overflowed


def schedule(waiting: Sequence[Request], chunk: int | None, prompt_slots: int | None) -> list[Turn]:
    """Returns the turns of the first of `waiting`, and of the others of its kind.

    A row reads at most `chunk` tokens of its prompt in a forward. Further prompts join the first one only while all
    of them, padded, fit into `prompt_slots`. None means no limit.
    """
    kind = _kind(waiting[0])
    reads: dict[Request, int] = {}
    rows = longest = 0
    for request in waiting:
        if _kind(request) == kind:
            count = min(request.unread, chunk or request.unread)
            if kind[0] and reads and prompt_slots and (rows + len(request.rows)) * max(longest, count) > prompt_slots:
                continue
            reads[request], rows, longest = count, rows + len(request.rows), max(longest, count)
    is_short = longest == 1 or rows * longest <= SHORT_PROMPTS
    return [_turn(request, count, is_short) for request, count in reads.items()]


def _turn(request: Request, count: int, is_short: bool) -> Turn:
    # All rows of a request leave the same number of tokens, and so reach their roots in the same forward.
    left = request.unread - count
    if not is_short and request.options.beta < 1:
        left = max(left, 1)  # The first token needs a block too, so the root waits for a forward that has blocks.
    counts = {row: len(row.unread) - left for row in request.rows if len(row.unread) > left}
    return Turn(request, counts, may_draft=is_short and not left)
