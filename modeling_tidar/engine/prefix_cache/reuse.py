"""One engine's use of a prefix cache: where its rows start, and what they leave behind."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ...runners.interface import UNSETTLED, Parked
from ..request import Request
from ..row import Row
from ..row_store import ParkedRow, RowStore
from .cache import Entry, PrefixCache
from .text import Text

# Saving fewer tokens than this is not worth waiting for another request, or keeping a recurrent state.
_WORTH_SHARING = 32
# A text is compared with this many running rows. With all, a large batch would take quadratic time.
_MOST_COMPARED = 32
# Of a row that is too long for the cache, it keeps a start of this share of its limit. A size is not quite linear.
_SHARE_OF_LIMIT = 0.9


@dataclass
class Start:
    """How a row is to be opened.

    Attributes:
        text: Its text, unless it can share nothing.
        source: The row whose first `length` tokens it starts with, if any.
        is_trusted: Whether guesses may also come from the rest of that row's text. See `Prefix`.
        matched: Where its text parts from the nearest one, as far as privacy lets it know.
        common: The same, whatever privacy says.
        follows: Whether it is not to be opened yet, since another row of its request will compute those tokens.
    """

    text: Text | None = None
    source: ParkedRow | None = None
    length: int = 0
    is_trusted: bool = False
    matched: int = 0
    common: int = 0
    follows: bool = False


class _Running(NamedTuple):
    """A running row's request, and the text that the row had when it was opened."""

    request: Request
    text: Text


class Reuse:
    """Finds prefixes among the parked rows, the engine's running ones and the files on disk."""

    def __init__(self, store: RowStore, cache: PrefixCache) -> None:
        self.cache = cache
        self._store = store
        self._runner = store.runner
        self._running: dict[Row, _Running] = {}
        self._by_tokens: dict[bytes, Row] = {}  # The first running row with each text.
        self._unmarked: set[Row] = set()  # The rows whose state is to be kept once their prefill ends.

    def starts_of(self, request: Request) -> list[Start] | None:
        """Returns how each of a request's rows is to start, or None if it had better wait for a prefix."""
        starts, texts = [], set[bytes]()
        for row in request.rows:
            if (start := self.find(request, row)) is None:
                return None
            if len(request.rows) > 1 and start.text is not None:
                all_but_root, tokens = start.text.usable(row.length), start.text.tokens.tobytes()
                if tokens in texts and all_but_root == row.length - 1 >= start.length + _WORTH_SHARING:
                    start = Start(length=all_but_root, follows=True)
                texts.add(tokens)
            starts.append(start)
        return starts

    def find(self, request: Request, row: Row) -> Start | None:
        """Returns the longest prefix in memory. None has the request wait for one that another row is computing."""
        text = Text.of(row, self._runner.limits.positions)
        if text is None:
            return Start()
        start = self._among_parked(text)
        matches = {other: text.usable(text.match(self._running[other].text)) for other in self._rows_near(text)}
        coming = {other: match for other, match in matches.items() if other.computed < match}
        computed = {other: text.usable(min(match, other.computed)) for other, match in matches.items()}
        if max(coming.values(), default=0) >= max([start.length, *computed.values()]) + _WORTH_SHARING:
            leader = max(coming, key=coming.__getitem__)
            if self._runner.has_states:
                leader.stops.add(coming[leader])
            return None
        start.matched = max([start.matched, *matches.values()])
        if max(computed.values(), default=0) > start.length:
            leader = max(computed, key=computed.__getitem__)
            source = self._store.park(leader.number)
            if (length := source.kv.reusable(computed[leader])) > start.length:
                start.source, start.length = source, length
                start.is_trusted = text.privacy.has_secret or self._are_twins(request, row, leader)
        return start

    def _rows_near(self, text: Text) -> list[Row]:
        """Returns the running rows to compare a text with: the newest, and one with the same tokens."""
        rows = list(itertools.islice(reversed(self._running), _MOST_COMPARED))
        twin = self._by_tokens.get(text.tokens.tobytes())
        return rows if twin is None else [twin, *rows]

    def _among_parked(self, text: Text) -> Start:
        start, best = Start(text), None
        for entry in self.cache.entries:
            common = text.common(entry.text)
            match = text.usable(text.allowed(entry.text, common))
            start.matched, start.common = max(start.matched, match), max(start.common, common)
            length = entry.row.kv.reusable(text.usable(min(match, entry.row.kv.length)))
            if length and length >= start.length:
                start.length, best = length, entry
        if best is not None:
            self.cache.note_use(best)
            start.source = best.row
            # Right guesses show what a text holds. So without a secret, the prompt must have all of that text.
            start.is_trusted = text.privacy.has_secret or start.length >= best.text.ends[-1]
        return start

    def _are_twins(self, request: Request, row: Row, other: Row) -> bool:
        """Whether two rows are choices of one call for the same prompt."""
        theirs = self._running[other].request
        is_one_call = request is theirs or (request.group is not None and request.group == theirs.group)
        return is_one_call and row.prompt.tokens == other.prompt.tokens

    def open(self, request: Request, row: Row, start: Start) -> None:
        """Opens a row with its prefix, or with a longer one from the disk."""
        text, folder = start.text, self.cache.settings.folder
        if text is not None and folder is not None:
            known = start.source.kv if start.source else None
            found, matched = folder.read(self.cache.identity, text, self._runner, known, start.length)
            start.matched = max(start.matched, matched)
            if found is not None:
                start.source, start.length = ParkedRow(found, {}), found.length
        about = row.start(request.options, self._runner.limits)
        if start.source is None:
            row.number = self._store.open(about, row.prompt.kv)
        else:
            row.number = self._store.copy(about, start.source, start.length, start.is_trusted)
        row.computed = start.length
        if not row.output_tokens:
            request.cached[row.index] = start.length
            request.withheld = max(0, start.common - start.matched)
        if text is None:
            return
        self._running[row] = _Running(request, text)
        self._by_tokens.setdefault(text.tokens.tobytes(), row)
        if self._runner.has_states and row.pending > 1:
            row.stops = _forks(text, start)
            self._unmarked.add(row)

    def note_step(self, row: Row) -> None:
        """Has a row with recurrent layers keep its state, if it has reached a place where a later prompt may part."""
        if row not in self._unmarked:
            return
        if row.computed >= len(self._running[row].text.tokens):
            self._unmarked.remove(row)
            self._runner.mark(row.number, is_fork=False)
        elif row.computed in row.stops:
            row.stops.remove(row.computed)
            self._runner.mark(row.number, is_fork=True)

    def close(self, row: Row, keeps: bool) -> None:
        """Closes a row. If it `keeps` it, later prompts can start from what it holds."""
        running, settings = self._running.pop(row, None), self.cache.settings
        if running is not None and self._by_tokens.get(tokens := running.text.tokens.tobytes()) is row:
            del self._by_tokens[tokens]
        self._unmarked.discard(row)
        row.stops = set()
        if running is None or not (keeps and row.computed and (settings.max_bytes or settings.folder)):
            self._store.close(row.number)
        else:
            text = Text.of(row, self._runner.limits.positions)
            assert text is not None
            parked = self._store.park(row.number)
            self._store.close(row.number)
            self._keep(dataclasses.replace(text, frequencies=running.text.frequencies), parked)
            del parked  # If it was not kept, it would count as one more holder of its pages.
        self.cache.trim()

    def _keep(self, text: Text, parked: ParkedRow) -> None:
        settings = self.cache.settings
        if settings.folder is not None:
            settings.folder.save(self.cache.identity, text, parked.kv)
        if settings.fit([parked.bytes()]):
            self.cache.add(Entry(text, parked))
        elif start := self._start_that_fits(parked.kv):
            self.cache.add(Entry(text, ParkedRow(start, {})))

    def _start_that_fits(self, kv: Parked) -> Parked | None:
        """Returns most of what the cache could hold of a row that is too long for it."""
        share = min(1, self.cache.settings.max_bytes / kv.bytes())
        if not (length := kv.reusable(int(_SHARE_OF_LIMIT * share * kv.length))):
            return None
        return self._first(kv, length)

    def free_memory(self, starts: list[Start]) -> None:
        """Frees the rows that outlast their eviction: those that wait to be saved, and what `starts` do not need."""
        for start in starts:
            if start.source is not None:
                start.source = ParkedRow(self._first(start.source.kv, start.length), {})
        if self.cache.settings.folder is not None:
            self.cache.settings.folder.wait()

    def _first(self, kv: Parked, length: int) -> Parked:
        row = self._runner.copy(kv, length)
        start = self._runner.park(row)
        self._runner.close(row)
        return start


def _forks(text: Text, start: Start) -> set[int]:
    """Returns where later prompts are likely to part from a text: where one has, and after its first long message."""
    edges = [edge for edge in text.privacy.message_edges or () if edge >= _WORTH_SHARING]
    places = {start.matched, text.before_spans(min(edges, default=0))}
    return {place for place in places if start.length + _WORTH_SHARING <= place <= len(text.tokens) - UNSETTLED}
