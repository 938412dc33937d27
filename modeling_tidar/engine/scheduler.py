"""Decides which requests run, which share the next step, and how much of their prompts it prefills."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..drafting.constants import BATCH_FAIRNESS
from ..drafting.proposer import Prefix
from .request import Request
from .row import Row
from .row_store import RowStore

# Prompts of up to this many slots in all share their forward with a first block. More are prefilled faster without one.
SHORT_PROMPTS = 384


@dataclass(frozen=True)
class Policy:
    """How an engine shares out its rows and its steps.

    Attributes:
        max_rows: The most requests that run at once. Others wait, as they do while the KV cache is full.
        max_prefill: The most prompt tokens in one step. A longer prompt is prefilled in chunks, while others decode.
        fairness: How much the planner favours rows that lag behind. See `Prices`.
        turn_tokens: If set, groups of requests share the rows evenly: the group with the fewest comes next, and one
            with two more gives way to it. One with one more does so once a request has written this many tokens.
    """

    max_rows: int | None = None
    max_prefill: int | None = None
    fairness: float = BATCH_FAIRNESS
    turn_tokens: int | None = None


class PrefixCache(Protocol):
    """Lets a request of one row start from the KV cache of another row. The server has one."""

    def find(self, request: Request, running: Sequence[Request]) -> Prefix | None:
        """Returns the prefix to copy, which may be empty and must leave the root.

        None has the request wait, as for a prefix that one of `running` is about to compute.
        """

    def keep(self, request: Request, row: int) -> None:
        """Takes over the runner's row of a request that has ended or paused. It must park or close it."""

    def evict(self) -> bool:
        """Closes one of its rows, to make room. Returns False if it has none."""


class Scheduled(NamedTuple):
    """A request's part in a step.

    Attributes:
        request: The request.
        counts: How many pending tokens each of its rows puts in. A row with none is left out.
        may_draft: Whether those end in the rows' roots, and the roots may have guesses and blocks.
    """

    request: Request
    counts: dict[Row, int]
    may_draft: bool


class Scheduler:
    """Opens and closes the runner's rows for requests. `Engine` explains its arguments.

    Attributes:
        waiting: The requests that have no rows in the runner, first come first.
        running: The others, in the order of their admission.
    """

    def __init__(self, store: RowStore, policy: Policy, prefix_cache: PrefixCache | None) -> None:
        self.store = store
        self.runner = store.runner
        self.policy = policy
        self.prefix_cache = prefix_cache
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._turns: dict[Request, None] = {}  # The running requests, starting with the one that stepped longest ago.
        self._admitted_at: dict[Request, int] = {}  # The length of each running request's text when it was admitted.

    def admit(self) -> list[Request]:
        """Starts as many requests as there is room for, and returns those that have failed on the way."""
        failed, passed_over = [], []
        while self.running and not self._has_room(self.running):
            self.preempt(self.running[-1])
        self._take_turns()
        while self.waiting and not self._is_full():
            has_room = self._has_room([*self.running, self.waiting[0]])
            if self.running and not has_room:
                break
            request = self.waiting.popleft()
            try:
                if not has_room:
                    length = max(row.length for row in request.rows)
                    raise MemoryError(f"The device has no room for the KV cache of a text of {length} tokens.")
                if not self._open(request):
                    passed_over.append(request)
            except Exception as error:
                request.error, request.rows = error, []
                failed.append(request)
        self.waiting.extendleft(reversed(passed_over))
        return failed

    def _is_full(self) -> bool:
        return self.policy.max_rows is not None and len(self.running) >= self.policy.max_rows

    def _take_turns(self) -> None:
        """Has the group with the fewest rows come next, and frees a row for it if another is over its share."""
        if self.policy.turn_tokens is None or not (self.waiting and self.running):
            return
        shares = Counter(request.group for request in self.running)
        first = min(self.waiting, key=lambda request: shares[request.group])
        self.waiting.remove(first)
        self.waiting.appendleft(first)
        tokens_in_turn = {
            request: request.rows[0].length - self._admitted_at[request]
            for request in self.running
            if self._can_pause(request)
        }
        if not (tokens_in_turn and self._is_full()):
            return
        ahead = max(tokens_in_turn, key=lambda request: (shares[request.group], tokens_in_turn[request]))
        lead = shares[ahead.group] - shares[first.group]
        if lead > 1 or (lead == 1 and tokens_in_turn[ahead] >= self.policy.turn_tokens):
            for row in reversed(ahead.rows):
                self._hand_over(ahead, row)
            self._stop(ahead)
            self.waiting.append(ahead)

    def _can_pause(self, request: Request) -> bool:
        """Past its original length, dynamic RoPE would give a text that is prefilled again other keys."""
        positions = self.runner.limits.positions
        return not (positions.rope_type == "dynamic" and positions.rescales_at(request.rows[0].length))

    def _hand_over(self, request: Request, row: Row) -> None:
        """Gives a row that its request no longer needs to the prefix cache, if there is one."""
        if self.prefix_cache is None or request.error is not None:
            self.store.close(row.number)
        else:
            self.prefix_cache.keep(request, row.number)

    def preempt(self, request: Request) -> None:
        """Frees a running request's rows. It is the next to be admitted, and then prefills its whole text again."""
        for row in reversed(request.rows):
            self.store.close(row.number)
        self._stop(request)
        self.waiting.appendleft(request)

    def release(self, request: Request, abort: bool = False) -> None:
        """Frees a running request's rows that have finished. After an error, or with `abort`, that is all of them."""
        is_cut_off = abort or request.error is not None
        for row in [row for row in reversed(request.rows) if is_cut_off or not request.sampler.writes(row.index)]:
            request.rows.remove(row)
            if request.returns_kv and not is_cut_off:
                request.kv[row.index] = self.runner.read_kv(row.number)
            self._hand_over(request, row)
        if request.is_done:
            self._stop(request)

    def schedule(self) -> tuple[list[Scheduled], list[Scheduled]]:
        """Returns the requests that decode in the next step, and those that prefill in it."""
        kind = self._kind(next(iter(self._turns)))
        requests = [request for request in self._turns if self._kind(request) == kind]
        decoding = [request for request in requests if request.pending == 1]
        prefilling = self._prefill_chunks([request for request in requests if request.pending > 1])
        for request in (*decoding, *(part.request for part in prefilling)):
            self._turns[request] = self._turns.pop(request)
        return [Scheduled(request, dict.fromkeys(request.rows, 1), True) for request in decoding], prefilling

    def _has_room(self, requests: list[Request]) -> bool:
        """Whether the KV cache can hold the texts of `requests` and a step more. Cached prefixes make way."""
        most = self.runner.limits.slots
        lengths = [row.length + min(request.options.slots, most) for request in requests for row in request.rows]
        while not self.runner.has_room(lengths):
            if self.prefix_cache is None or not self.prefix_cache.evict():
                return False
        return True

    def _open(self, request: Request) -> bool:
        """Gives a request its rows in the runner, unless the prefix cache has it wait."""
        prefix = Prefix(0, 0) if self.prefix_cache is None else self.prefix_cache.find(request, self.running)
        if prefix is None:
            return False
        request.prepare(self.runner)
        for row in request.rows:
            start = row.start(request.options, self.runner.limits)
            row.computed = prefix.length
            row.number = self.store.copy(start, prefix) if prefix.length else self.store.open(start, row.prompt.kv)
        self._admitted_at[request] = request.rows[0].length
        self.running.append(request)
        self._turns[request] = None
        return True

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        del self._turns[request], self._admitted_at[request]

    def _kind(self, request: Request) -> Hashable:
        """Only requests of one kind share a step.

        One that has overflowed must not be padded with the blocks of others. And the longest text of a forward sets
        the rotary frequencies of all: LongRoPE has two sets, and dynamic RoPE one for each length.
        """
        positions = self.runner.limits.positions
        is_rescaled = positions.rescales_at(request.rows[0].length)
        return request.has_overflowed, request if is_rescaled and positions.rope_type == "dynamic" else is_rescaled

    def _prefill_chunks(self, requests: list[Request]) -> list[Scheduled]:
        """Takes a chunk of the first request's prompt, and of each other one's that still fits into `max_prefill`."""
        counts: dict[Request, int] = {}
        rows = longest = slots = 0
        for request in requests:
            count, more_rows = self._chunk(request), rows + len(request.rows)
            padded, packed = more_rows * max(longest, count), slots + len(request.rows) * count
            needed = padded if self.runner.limits.pads else packed
            if not counts or self.policy.max_prefill is None or needed <= self.policy.max_prefill:
                counts[request], rows, longest, slots = count, more_rows, max(longest, count), needed
        return [_scheduled(request, count, slots <= SHORT_PROMPTS) for request, count in counts.items()]

    def _chunk(self, request: Request) -> int:
        """Returns how many tokens each row of a request may prefill in one step."""
        pending, length, positions = request.pending, request.rows[0].length, self.runner.limits.positions
        count = pending if self.policy.max_prefill is None else max(1, self.policy.max_prefill // len(request.rows))
        if positions.rescales_at(length):  # A chunk must reach far enough to get the frequencies of the whole prompt.
            left_over = 0 if positions.rope_type == "dynamic" else length - positions.drafting_limit - 1
            count = max(count, pending - left_over)
        return request.chunk_end(min(count, pending))


def _scheduled(request: Request, count: int, is_short: bool) -> Scheduled:
    # All rows of a request leave the same number of tokens, and so reach their roots in the same step.
    left = request.pending - count
    if not is_short and request.options.beta < 1:
        left = max(left, 1)  # The first token needs a block too, so the root waits for a step that has blocks.
    counts = {row: row.pending - left for row in request.rows if row.pending > left}
    return Scheduled(request, counts, may_draft=is_short and not left)
