"""Decides which requests run, which share the next step, and how much of their prompts it prefills."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ..drafting.constants import BATCH_FAIRNESS
from ..runners.interface import UNSETTLED, Growth
from .pace import Pace
from .prefix_cache.cache import PrefixCache
from .prefix_cache.reuse import Reuse, Start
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
        max_pause: If set, a step in which rows decode takes only as much of a prompt as makes it this many times as
            long as a step without any.
        turn_tokens: If set, groups of requests share the rows evenly: the group with the fewest comes next, and one
            with two more gives way to it. One with one more does so once a request has written this many tokens.
    """

    max_rows: int | None = None
    max_prefill: int | None = None
    fairness: float = BATCH_FAIRNESS
    turn_tokens: int | None = None
    max_pause: float | None = None


class NoRoomError(MemoryError):
    """A request's texts would not fit into the KV cache even alone."""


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

    def __init__(self, store: RowStore, policy: Policy, prefix_cache: PrefixCache) -> None:
        self.runner = store.runner
        self.policy = policy
        self.prefix_cache = prefix_cache
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._reuse = Reuse(store, prefix_cache)
        self._pace = None if policy.max_pause is None else Pace(policy.max_pause)
        # The rows that are opened once another of their request has prefilled the same prompt. Until then they are
        # not among the request's `rows`.
        self._followers: dict[Request, list[Row]] = {}
        self._turns: dict[Request, None] = {}  # The running requests, starting with the one that stepped longest ago.
        self._admitted_at: dict[Request, int] = {}  # The length of each running request's text when it was admitted.

    def admit(self) -> list[Request]:
        """Starts as many requests as there is room for, and returns those that have failed on the way."""
        failed, passed_over = self._fit_running(), []
        self._take_turns()
        has_room = True
        while self.waiting and has_room and not self._is_full():
            request = self.waiting.popleft()
            try:
                starts = self._reuse.starts_of(request)
                has_room = starts is None or self._has_room_for(request, starts)
                if starts is not None and has_room:
                    self._open(request, starts)
                elif has_room or (self.running and self._could_fit(request)):
                    passed_over.append(request)
                else:
                    raise _no_room_for(request)
            except Exception as error:
                has_room = True  # It holds up no other request.
                starts = None  # The error's traceback would keep their rows in memory.
                request.error, request.rows = error, []
                failed.append(request)
        self.waiting.extendleft(reversed(passed_over))
        return failed

    def _fit_running(self) -> list[Request]:
        """Preempts requests until the rest have room for a step. One that has none alone fails, and is returned."""
        while self.running and not self._make_room([]):
            self._reuse.free_memory([])
            if self._make_room([]):
                break
            request = self.running[-1]
            if len(self.running) == 1:
                request.error = _no_room_for(request)
                self.release(request)
                return [request]
            self.preempt(request)
        return []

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
        if not self._is_full():
            return
        tokens_in_turn = {request: request.rows[0].length - self._admitted_at[request] for request in self.running}
        ahead = max(tokens_in_turn, key=lambda request: (shares[request.group], tokens_in_turn[request]))
        lead = shares[ahead.group] - shares[first.group]
        if lead > 1 or (lead == 1 and tokens_in_turn[ahead] >= self.policy.turn_tokens):
            for row in reversed(ahead.rows):
                self._reuse.close(row, keeps=True)
            self._stop(ahead)
            self.waiting.append(ahead)

    def preempt(self, request: Request) -> None:
        """Frees a running request's rows. It is the next to be admitted, and then prefills its whole text again."""
        for row in reversed(request.rows):
            self._reuse.close(row, keeps=False)
        self._stop(request)
        self.waiting.appendleft(request)

    def release(self, request: Request, abort: bool = False) -> None:
        """Frees a running request's rows that have finished. After an error, or with `abort`, that is all of them."""
        is_cut_off = abort or request.error is not None
        for row in [row for row in reversed(request.rows) if is_cut_off or not request.sampler.writes(row.index)]:
            request.rows.remove(row)
            if request.returns_kv and not is_cut_off:
                request.kv[row.index] = self.runner.read_kv(row.number)
            self._reuse.close(row, keeps=request.error is None)
        if request.is_done:
            self._stop(request)

    def schedule(self) -> tuple[list[Scheduled], list[Scheduled]]:
        """Returns the requests that decode in the next step, and those that prefill in it."""
        kind = self._kind(next(iter(self._turns)))
        requests = [request for request in self._turns if self._kind(request) == kind]
        decoding = [request for request in requests if request.pending == 1]
        most = self.policy.max_prefill
        if self._pace is not None and decoding:
            most = min(most or self._pace.chunk, self._pace.chunk)
        prefilling = [] if most == 0 else self._prefill_chunks([one for one in requests if one.pending > 1], most)
        for request in (*decoding, *(part.request for part in prefilling)):
            self._turns[request] = self._turns.pop(request)
        return [Scheduled(request, dict.fromkeys(request.rows, 1), True) for request in decoding], prefilling

    def note_step(self, decoding: list[Scheduled], prefilling: list[Scheduled], seconds: float) -> None:
        """To be called once the runner has kept a step, which took so many `seconds`."""
        for part in (*decoding, *prefilling):
            for row in part.counts:
                self._reuse.note_step(row)
            if part.request in self._followers and part.request.pending == 1:
                self._open_followers(part.request)
        if self._pace is not None:
            self._pace.note_step(len(decoding), sum([sum(part.counts.values()) for part in prefilling]), seconds)

    def _length_after_step(self, request: Request, row: Row) -> int:
        return row.length + min(request.options.slots, self.runner.limits.slots)

    def _has_room_for(self, request: Request, starts: list[Start]) -> bool:
        if not self._could_fit(request):
            return False
        spare = self.runner.open_row_slack if self.running else 0  # Or it would be preempted after its first chunk.
        rows = [
            Growth(start.length, self._length_after_step(request, row) + spare)
            for start, row in zip(starts, request.rows, strict=True)
        ]
        if not self.running and not self._make_room(rows):
            self._reuse.free_memory(starts)
        return self._make_room(rows)

    def _could_fit(self, request: Request) -> bool:
        """Whether it may have room once all other rows have gone."""
        return self.runner.could_hold(max([self._length_after_step(request, row) for row in request.rows]))

    def _make_room(self, new_rows: list[Growth]) -> bool:
        """Whether the KV cache can hold the running texts and a step more, and `new_rows`. Cached rows make way."""
        rows = new_rows + [
            Growth(row.length - row.pending, self._length_after_step(request, row))
            for request in self.running
            for row in (*request.rows, *self._followers.get(request, ()))
        ]
        while not self.runner.has_room(rows):
            if not self.prefix_cache.evict():
                return False
        return True

    def _open(self, request: Request, starts: list[Start]) -> None:
        request.prepare(self.runner)
        followers = []
        for row, start in zip(request.rows, starts, strict=True):
            if start.follows:
                row.computed = start.length
                followers.append(row)
            else:
                self._reuse.open(request, row, start)
        if followers:
            self._followers[request] = followers
            request.rows = [row for row in request.rows if row not in followers]
        self._admitted_at[request] = request.rows[0].length
        self.running.append(request)
        self._turns[request] = None

    def _open_followers(self, request: Request) -> None:
        for row in self._followers[request]:
            start = self._reuse.find(request, row)
            assert start is not None
            self._reuse.open(request, row, start)
        self._take_back_followers(request)

    def _take_back_followers(self, request: Request) -> None:
        request.rows = sorted([*request.rows, *self._followers.pop(request, ())], key=lambda row: row.index)

    def _stop(self, request: Request) -> None:
        if request.rows:
            self._take_back_followers(request)
        self._followers.pop(request, None)
        self.running.remove(request)
        del self._turns[request], self._admitted_at[request]

    def _kind(self, request: Request) -> Hashable:
        """Only requests of one kind share a step.

        One that has overflowed must not be padded with the blocks of others. And the longest text of a forward sets
        the rotary frequencies of all: LongRoPE has two sets, and dynamic RoPE one for each length.
        """
        positions = self.runner.limits.positions
        is_rescaled = positions.rescales_at(request.rows[0].rotated_for(positions))
        return request.has_overflowed, request if is_rescaled and positions.rope_type == "dynamic" else is_rescaled

    def _prefill_chunks(self, requests: list[Request], most: int | None) -> list[Scheduled]:
        """Takes a chunk of the first request's prompt, and of each other one's that still fits into `most` tokens."""
        counts: dict[Request, int] = {}
        rows = longest = slots = 0
        for request in requests:
            count, more_rows = self._chunk(request, most), rows + len(request.rows)
            padded, packed = more_rows * max(longest, count), slots + len(request.rows) * count
            needed = padded if self.runner.limits.pads else packed
            if not counts or most is None or needed <= most:
                counts[request], rows, longest, slots = count, more_rows, max(longest, count), needed
        return [_scheduled(request, count, slots <= SHORT_PROMPTS) for request, count in counts.items()]

    def _chunk(self, request: Request, most: int | None) -> int:
        """Returns how many tokens each row of a request may prefill in one step, if all together may take `most`."""
        pending = request.pending
        count = pending if most is None else min(pending, max(1, most // len(request.rows)))
        if self.runner.has_states:
            if pending - count < UNSETTLED:  # A state can go back only within the last chunk.
                count = pending
            left = [len(row.tokens) - stop for row in request.rows for stop in row.stops if stop > row.computed]
            count = min(count, pending - max(left, default=0))
        if request in self._followers:  # They need the root to run too.
            count = min(count, pending - 1)
        return request.chunk_end(self._with_its_frequencies(request.rows[0], count))

    def _with_its_frequencies(self, row: Row, count: int) -> int:
        """A chunk's end sets its rotary frequencies. Changes a count so that a pause or a chunk changes no key."""
        positions = self.runner.limits.positions
        if not positions.rescales_at(row.length):
            return count
        done, length = row.length - row.pending, row.rotated_for(positions)
        if not positions.rescales_at(length):
            return min(count, positions.drafting_limit - done)
        if positions.rope_type == "dynamic":
            return length - done
        return max(count, positions.drafting_limit + 1 - done)


def _no_room_for(request: Request) -> NoRoomError:
    texts = "a text" if len(request.rows) == 1 else f"{len(request.rows)} texts"
    longest = max(row.length for row in request.rows)
    return NoRoomError(f"The free memory has no room for the KV cache of {texts} of {longest:,} tokens.")


def _scheduled(request: Request, count: int, is_short: bool) -> Scheduled:
    # All rows of a request leave the same number of tokens, and so reach their roots in the same step.
    left = request.pending - count
    if not is_short and request.options.beta < 1:
        left = max(left, 1)  # The first token needs a block too, so the root waits for a step that has blocks.
    counts = {row: row.pending - left for row in request.rows if row.pending > left}
    return Scheduled(request, counts, may_draft=is_short and not left)
