"""The parked rows of one state of a model, which its engines share."""

import dataclasses
import threading
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...runners.interface import Parked, Runner
from ..row_store import ParkedRow
from .text import Text


class Found(NamedTuple):
    """A row from a folder, if there was one worth reading, and how far its texts have `matched`, as in `Start`."""

    row: Parked | None
    matched: int


class Folder(Protocol):
    """Keeps rows for later processes. `identity` is that of a `PrefixCache`."""

    def read(self, identity: str, text: Text, runner: Runner, known: Parked | None, length: int) -> Found:
        """Looks for a prefix of `text` that is longer than the first `length` tokens of `known`."""

    def save(self, identity: str, text: Text, row: Parked) -> None:
        """Has a row written in the background."""

    def wait(self) -> None:
        """Returns once all rows so far have been written, and no longer hold their memory."""


@dataclass(frozen=True)
class CacheSettings:
    """What a prefix cache keeps. Past a limit, the row that was used longest ago goes.

    Attributes:
        max_bytes: The memory of its rows. With 0, only rows that run at the same time share their start.
        spares_largest: Whether its largest row does not count, since one agent's conversation may take more.
        max_rows: The number of its rows.
        needs_same_bits: Whether it keeps rows only for a runner on which reuse changes no bit.
        folder: Where it also keeps them for later processes, if anywhere. That needs the native runner.
    """

    max_bytes: float = 2**30
    spares_largest: bool = False
    max_rows: int = 256
    needs_same_bits: bool = True
    folder: Folder | None = None

    def fit(self, sizes: list[int]) -> bool:
        spared = max(sizes, default=0) if self.spares_largest else 0
        return len(sizes) <= self.max_rows and sum(sizes) - spared <= self.max_bytes


@dataclass(eq=False)
class Entry:
    """A parked row and its text."""

    text: Text
    row: ParkedRow

    def covers(self, other: "Entry") -> bool:
        """Whether it can give all that `other` holds. This keeps to privacy too, since /metrics shows the size."""
        needed = min(other.row.kv.length, other.text.ends[-1])
        if needed > len(self.text.tokens) or self.text.tokens[needed - 1] != other.text.tokens[needed - 1]:
            return False  # That settles most pairs, and is quick.
        return self.row.kv.reusable(other.text.match(self.text)) >= needed

    def take_ends_of(self, covered: "Entry") -> None:
        """Lets the prompts that matched an entry which it `covers` match this one."""
        shared = covered.text.match(self.text)  # An end past this would tell whether it has guessed this text.
        ends = {*self.text.ends, *(end for end in covered.text.ends if end <= min(shared, self.text.ends[-1]))}
        self.text = dataclasses.replace(self.text, ends=tuple(sorted(ends)))


class PrefixCache:
    """Threads may share it. `identity` names the model's weights and kernels, for the files in a folder."""

    def __init__(self, settings: CacheSettings, identity: str = "") -> None:
        self.settings = settings
        self.identity = identity
        self._entries: list[Entry] = []  # The one that was used longest ago comes first.
        self._lock = threading.Lock()

    @property
    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries)

    @property
    def size(self) -> int:
        """The bytes of all parked rows. A page that several share counts once."""
        return sum(entry.row.bytes() for entry in self.entries)

    def note_use(self, entry: Entry) -> None:
        with self._lock:
            self._entries.sort(key=lambda other: other is entry)

    def add(self, entry: Entry) -> None:
        """Keeps an entry, unless another holds all that it does. Drops those that it makes needless."""
        with self._lock:
            for other in self._entries:
                if other.covers(entry):
                    other.take_ends_of(entry)
                    return
            for covered in [other for other in self._entries if entry.covers(other)]:
                entry.take_ends_of(covered)
                self._entries.remove(covered)
            self._entries.append(entry)

    def trim(self) -> None:
        """Evicts rows until the rest is within the limits. A parked row grows when one that shared its pages closes."""
        while not self.settings.fit([entry.row.bytes() for entry in self.entries]):
            self.evict()

    def evict(self) -> bool:
        """Drops the row that was used longest ago. Returns False if there is none."""
        with self._lock:
            had_any = bool(self._entries)
            del self._entries[:1]
        return had_any
